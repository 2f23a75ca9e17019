"""Bringing chat messages into the form that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from specframe.errors import PromptError
from specframe.logs import log

# Each role, and what clients and chat data sets also call it.
_ROLE_NAMES = {
    "system": (),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "ai", "bot", "model"),
    "tool": (),
}
_ROLES = {name: role for role, others in _ROLE_NAMES.items() for name in (role, *others)}


def normalize_messages(messages: object) -> list[dict[str, Any]]:
    if not isinstance(messages, Sequence) or not all(map(_is_message, messages)):
        raise PromptError("a chat must be a list of messages, each with a role and a content")
    roles = {name: _role(name) for name in {message["role"] for message in messages}}
    return [_normalize(message, roles[message["role"]]) for message in messages]


def _is_message(message: object) -> bool:
    match message:
        case {"role": str(), "content": _} | {"role": str(), "tool_calls": [_, *_]}:
            return True
    return False


def _normalize(message: Mapping[str, Any], role: str) -> dict[str, Any]:
    normal = {**message, "role": role, "content": _join_parts(message.get("content"))}
    # Templates test for the key, so an empty list must not stay.
    if calls := normal.pop("tool_calls", None):
        if role != "assistant" or not isinstance(calls, Sequence):
            raise PromptError("tool_calls must be a list, in a message of the assistant")
        normal["tool_calls"] = [_normalize_call(call) for call in calls]
        normal["content"] = normal["content"] or ""
    # Clients and templates each use one of the two names.
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        normal["reasoning"] = reasoning
        normal["reasoning_content"] = reasoning
    return normal


def _normalize_call(call: object) -> dict[str, Any]:
    """OpenAI's arguments are a JSON string, and a template would encode that a second time."""
    if not isinstance(call, Mapping):
        raise PromptError("a tool call must be a mapping")
    function = call.get("function", call)  # transformers also takes a call without the wrapper
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise PromptError("a tool call needs a function with a name")
    name = function["name"]
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, Mapping):
        raise PromptError(f"the arguments of the call to {name[:128]!r} are not a JSON object")
    function = {"name": name, "arguments": arguments}
    normal = {"type": "function", "function": function}
    if "id" in call:
        normal = {"id": call["id"], **normal}
    return normal if "function" in call else {**call, **function}


def known_role(name: str) -> str | None:
    return _ROLES.get(name.strip().lower())


def _role(name: str) -> str:
    role = known_role(name)
    if role is None:
        log.warning("an unknown role goes to the chat template as it is", role=name)
    return role or name


def _join_parts(content: object) -> str | None:
    """A template would print a list of parts as Python does. None goes with tool calls."""
    if content is None or isinstance(content, str):
        return content
    parts = content if isinstance(content, Sequence) else [content]
    texts = [part.get("text") if isinstance(part, Mapping) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise PromptError("a message's content must be a string or a list of text parts")
    return "".join(map(str, texts))
