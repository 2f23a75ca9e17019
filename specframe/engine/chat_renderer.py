"""From a conversation to its prompt, and to the format that its reply will have."""

import inspect
import re
from dataclasses import dataclass
from typing import Any

from specframe.core.chat import normalize_messages
from specframe.core.chat_options import ChatOptions
from specframe.engine.parsers.reasoning import THINK_END, find_reasoning_start
from specframe.engine.parsers.registry import TOOL_FORMATS, parser_for_template
from specframe.engine.parsers.reply import ReplyFormat
from specframe.engine.tool_prompt import Messages, with_calls_as_text, with_tool_list
from specframe.errors import PromptError, SpecframeError, first_line
from specframe.model_loader.checkpoint import Checkpoint

_DEFAULT_PARSER = "hermes"
# Beside the arguments of `apply_chat_template`, transformers passes these on by name.
_RESERVED_VARIABLES = ("messages", "conversations", "self")


@dataclass(frozen=True, kw_only=True)
class ChatRenderer:
    checkpoint: Checkpoint
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None

    def render(self, conversation: object, options: ChatOptions) -> tuple[str, ReplyFormat]:
        template = self._template(options)
        messages = normalize_messages(conversation)
        if not messages:
            raise PromptError("the prompt is empty")
        parser = self.tool_call_parser or parser_for_template(template)
        format_class = TOOL_FORMATS[parser or _DEFAULT_PARSER]
        if not re.search(r"\btools\b", template):
            if options.callable_tools:
                messages = with_tool_list(messages, options.callable_tools.values(), format_class)
            if "tool_calls" not in template and any("tool_calls" in each for each in messages):
                messages = with_calls_as_text(messages, format_class)
        elif parser is None and options.callable_tools and not options.must_call:
            raise SpecframeError(
                "the chat template writes tool calls in a format that has no parser; if one of "
                f"{', '.join(TOOL_FORMATS)} fits, name it as tool_call_parser (--tool-call-parser)",
                param="tools",
            )
        prompt = self._apply(template, messages, options)

        reasoning = None
        if self.reasoning_parser or options.tools:
            continued = messages[-1]["content"] if options.continue_final_message else None
            reasoning = find_reasoning_start(prompt, continued or "")
        return prompt, ReplyFormat(
            reasoning=reasoning,
            is_reasoning_model=bool(self.reasoning_parser) or THINK_END in template,
            tool_format=format_class(options.callable_tools) if options.callable_tools else None,
            must_call=options.must_call,
            parallel_calls=options.parallel_calls,
        )

    def _template(self, options: ChatOptions) -> str:
        tokenizer = self.checkpoint.require_tokenizer("a chat")
        if not (options.template or tokenizer.chat_template):
            raise SpecframeError(
                f"{self.checkpoint.name} has no chat template; use `generate`, or --raw"
            )
        try:
            # A model may have a second template for requests with tools.
            return tokenizer.get_chat_template(options.template or None, _definitions(options))
        except ValueError as error:
            raise PromptError(f"the chat template refused it: {first_line(error)}") from None

    def _apply(self, template: str, messages: Messages, options: ChatOptions) -> str:
        apply = self.checkpoint.tokenizer.apply_chat_template
        if options.template_kwargs:
            reserved = {*_RESERVED_VARIABLES, *inspect.signature(apply).parameters} - {"documents"}
            if taken := sorted(reserved.intersection(options.template_kwargs)):
                raise SpecframeError(
                    f"chat_template_kwargs cannot set {taken[0]}", param="chat_template_kwargs"
                )
        try:
            return apply(
                messages,
                tools=_definitions(options),
                chat_template=template,
                add_generation_prompt=options.add_generation_prompt,
                continue_final_message=options.continue_final_message,
                tokenize=False,
                **options.template_kwargs,
            )
        except Exception as error:  # a template is the model's own program, and may raise anything
            raise PromptError(f"the chat template refused it: {first_line(error)}") from None


def _definitions(options: ChatOptions) -> list[dict[str, Any]] | None:
    return [tool.definition for tool in options.tools.values()] or None
