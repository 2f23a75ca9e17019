"""The fields that make a chat's prompt, for `/v1/chat/completions` and `/tokenize` alike."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from specframe.core.chat import known_role, normalize_messages
from specframe.core.chat_options import ChatOptions
from specframe.serve import options as limits
from specframe.serve.errors import ApiError
from specframe.serve.strict_body import (
    Body,
    StrictModel,
    check_count,
    check_json_size,
    check_prompt_length,
)


class _Function(StrictModel):
    name: str
    arguments: str | dict[str, Any] = ""
    parsed_arguments: Any = None  # the client's reading of them


class _ToolCall(StrictModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function
    index: int | None = None  # left over from a stream's deltas


class _Message(StrictModel):
    unsupported: ClassVar = {"annotations": ([],)}
    role: str
    content: str | list[dict[str, Any]] = ""
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    # The client's own reading of `content`, which it sends back with it.
    parsed: Any = None

    def to_dict(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else known_role(self.role)
        if role is None:
            raise ApiError(
                400, f"messages with the role {self.role[:64]!r} are not supported", "messages"
            )
        if role != "assistant" and "content" not in self.model_fields_set:
            raise ApiError(400, f"a {role} message needs content", "messages")
        if isinstance(self.content, list):
            for part in self.content:
                _check_is_text(part)
        # Parts and arguments may be nested too deeply for pydantic to dump.
        message = {name: value for name, value in self if value and name != "parsed"}
        if self.tool_calls:
            message["tool_calls"] = [_call_to_dict(call) for call in self.tool_calls]
        return message | {"role": role, "content": self.content}


class ChatFields(Body):
    messages: list[_Message] = Field(min_length=1)
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: str | None = Field(default=None, max_length=64)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @classmethod
    def _prepare(cls, values: dict[str, Any]) -> None:
        super()._prepare(values)
        if values.get("chat_template") is not None:  # a program, which could hang the server
            message = (
                "a request cannot bring a chat_template; start the server with --chat-template"
            )
            raise ApiError(400, message, "chat_template")
        check_count("tools", values.get("tools"), limits.MAX_TOOLS)
        messages = values.get("messages")
        check_count("messages", messages, limits.MAX_MESSAGES)
        for each in messages if isinstance(messages, list) else ():
            if isinstance(each, dict):
                check_count("content", each.get("content"), limits.MAX_PARTS)
                check_count("tool_calls", each.get("tool_calls"), limits.MAX_TOOLS, "messages")

    def conversation(self, max_model_len: int) -> list[dict[str, Any]]:
        messages = normalize_messages([message.to_dict() for message in self.messages])
        check_prompt_length(sum(map(_num_characters, messages)), max_model_len)
        return messages

    def chat_options(self) -> ChatOptions:
        check_json_size(
            self.tools, name="tools", param="tools", max_characters=limits.MAX_TOOLS_CHARACTERS
        )
        kwargs = self.chat_template_kwargs
        check_json_size(kwargs, name="chat_template_kwargs", param="chat_template_kwargs")
        if (effort := self.reasoning_effort) is not None:
            kwargs = {"reasoning_effort": effort} | kwargs
            if kwargs["reasoning_effort"] != effort:
                message = "reasoning_effort and chat_template_kwargs disagree"
                raise ApiError(400, message, "reasoning_effort")
        return ChatOptions.from_arguments(
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


def _num_characters(message: dict[str, Any]) -> int:
    """Of all that a template may write out, so that no huge prompt reaches the tokenizer."""
    texts = [message.get(key, "") for key in ("content", "reasoning", "name", "tool_call_id")]
    count = 1 + sum(map(len, texts))
    for call in message.get("tool_calls", ()):
        function = call["function"]
        count += len(call.get("id", "")) + len(function["name"])
        count += check_json_size(
            function["arguments"],
            name="a call's arguments",
            param="messages",
            max_characters=limits.MAX_BODY_BYTES,
        )
    return count


def _call_to_dict(call: _ToolCall) -> dict[str, Any]:
    function = {"name": call.function.name, "arguments": call.function.arguments}
    return {"function": function} | ({} if call.id is None else {"id": call.id})


def _check_is_text(part: dict[str, Any]) -> None:
    if part.get("type") != "text":
        kind = str(part.get("type"))[:64]
        raise ApiError(400, f"content of type {kind!r} is not supported, only text", "messages")
    if not isinstance(part.get("text"), str):
        raise ApiError(400, "a text part needs a string under `text`", "messages")
