"""Tools and calls to them, in OpenAI's format."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from specframe.errors import SpecframeError

# Every call format writes the name bare or between quotes, and none of them escapes it.
_NAME = re.compile(r"[\w.:/-]{1,128}")


class FunctionCall(TypedDict):
    name: str
    arguments: str  # a JSON object


class ToolCall(TypedDict):
    """A plain dict, so that it can go back into a conversation as it is."""

    id: str
    type: Literal["function"]
    function: FunctionCall


@dataclass(frozen=True, kw_only=True)
class Tool:
    name: str
    parameters: dict[str, Any]  # a JSON schema
    is_strict: bool
    definition: dict[str, Any]  # as the caller wrote it, for the chat template


def read_tools(definitions: object) -> dict[str, Tool]:
    """The tools by name."""
    if isinstance(definitions, str) or not isinstance(definitions, Sequence):
        raise SpecframeError("tools must be a list", param="tools")
    tools: dict[str, Tool] = {}
    for index, definition in enumerate(definitions):
        try:
            tool = _read_tool(definition)
        except (TypeError, ValueError) as error:
            raise SpecframeError(f"tools[{index}]: {error}", param="tools") from None
        if tool.name in tools:
            raise SpecframeError(f"two tools are named {tool.name!r}", param="tools")
        tools[tool.name] = tool
    return tools


def _read_tool(definition: object) -> Tool:
    if not isinstance(definition, Mapping) or definition.get("type", "function") != "function":
        raise ValueError("only tools of the type 'function' are supported")
    copy = json.loads(json.dumps(dict(definition), allow_nan=False))
    function = copy.get("function")
    if not isinstance(function, dict):
        raise ValueError('expected {"type": "function", "function": {"name": ...}}')
    name = function.get("name")
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ValueError("the name must be 1 to 128 letters, digits or characters of _.:/-")
    parameters = function.get("parameters")
    if parameters in (None, {}):
        parameters = {"properties": {}}
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise ValueError("parameters must be the JSON schema of an object")
    if function.get("strict") not in (None, True, False):
        raise ValueError("strict must be true or false")
    return Tool(
        name=name,
        parameters={"type": "object", **parameters},
        is_strict=bool(function.get("strict")),
        definition=copy,
    )
