"""All that a chat request holds beside its messages and its sampling options."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from specframe.core.tools import Tool, read_tools
from specframe.errors import SpecframeError, unknown_name


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    tools: Mapping[str, Tool] = field(default_factory=dict)  # all that the prompt lists
    callable_tools: Mapping[str, Tool] = field(default_factory=dict)  # which `tool_choice` allows
    must_call: bool = False
    parallel_calls: bool = True
    template: str | None = None  # in place of the model's
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @classmethod
    def from_arguments(
        cls,
        *,
        tools: object = None,
        tool_choice: object = None,
        parallel_tool_calls: bool = True,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
    ) -> Self:
        """Checks the arguments, which have the names of OpenAI's and vLLM's APIs."""
        if add_generation_prompt and continue_final_message:
            raise SpecframeError(
                "continue_final_message and add_generation_prompt cannot both be true",
                param="continue_final_message",
            )
        if not isinstance(chat_template, str | None) or "{" not in (chat_template or "{"):
            raise SpecframeError(
                "chat_template must be the text of a Jinja template", param="chat_template"
            )
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise SpecframeError(
                "chat_template_kwargs must be a mapping", param="chat_template_kwargs"
            )
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        all_tools = {} if tools is None else read_tools(tools)
        names, must_call = _read_tool_choice(tool_choice, all_tools)
        if must_call and not names:
            raise SpecframeError("this tool_choice needs tools", param="tool_choice")
        return cls(
            tools=all_tools,
            callable_tools={name: all_tools[name] for name in names},
            must_call=must_call,
            parallel_calls=parallel_tool_calls and not _names_one_tool(tool_choice),
            template=chat_template,
            template_kwargs=dict(chat_template_kwargs or {}),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )


def _read_tool_choice(choice: object, tools: Mapping[str, Tool]) -> tuple[list[str], bool]:
    """The names that may be called, and whether one must be."""
    match choice:
        case "none":
            return [], False
        case None | "auto" | "required":
            return list(tools), choice == "required"
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]},
        }:
            return [_chosen_name(each, tools) for each in allowed], mode == "required"
    return [_chosen_name(choice, tools)], True


def _names_one_tool(choice: object) -> bool:
    return isinstance(choice, Mapping) and "function" in choice


def _chosen_name(choice: object, tools: Mapping[str, Tool]) -> str:
    match choice:
        case {"type": "function", "function": {"name": str(name)}}:
            if name in tools:
                return name
            cause = unknown_name("tool", name[:128], tools) if tools else "there are no tools"
            raise SpecframeError(f"tool_choice: {cause}", param="tool_choice")
    raise SpecframeError(
        "tool_choice must be 'none', 'auto', 'required', a list of allowed_tools, "
        'or {"type": "function", "function": {"name": ...}}',
        param="tool_choice",
    )
