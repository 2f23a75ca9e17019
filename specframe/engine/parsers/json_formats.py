"""The formats that write a call as a JSON object: Hermes (Qwen2.5, Qwen3) and Llama 3."""

import json
import re
from collections.abc import Mapping
from typing import Any

from specframe.core.tools import FunctionCall, Tool
from specframe.engine.parsers.json_text import member_texts, read_value
from specframe.engine.parsers.schemas import json_rule, relocated, without_extra_properties
from specframe.engine.parsers.tool_format import CALL_END, CALL_START, TaggedFormat, ToolFormat

_PYTHON_TAG = "<|python_tag|>"
_CLOSED_STRINGS = re.compile(r'(?:[^"]|"(?:[^"\\]|\\.)*+")*+')


class HermesFormat(TaggedFormat):
    body_start = "{"

    @staticmethod
    def write(name: str, arguments: Mapping[str, Any]) -> str:
        body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
        return f"{CALL_START}\n{body}\n{CALL_END}"

    def _ends_inside_value(self, body: str) -> bool:
        # A JSON string cannot span lines, so a stray quote spoils no more than its own call.
        return not _CLOSED_STRINGS.fullmatch(body.rpartition("\n")[2])

    def _parse_body(self, body: str) -> FunctionCall | None:
        return _parse_call(body, self.tools)

    def _body_grammar(self) -> str:
        return f"body: {_call_rule(self, 'arguments')}"


class Llama3JsonFormat(ToolFormat):
    """Nothing marks a call, so only JSON at the start of the answer can be one."""

    openers = ("{", _PYTHON_TAG)
    separator = ";"
    can_follow_text = False

    def find_end(self, text: str, num_searched: int) -> int | None:
        body = text.removeprefix(_PYTHON_TAG).lstrip()
        if body and not body.startswith("{"):
            return len(_PYTHON_TAG)
        if "}" not in text[num_searched:]:
            return None
        found = read_value(text, len(text) - len(body))
        return None if found is None else found.end

    def parse(self, text: str) -> FunctionCall | None:
        return _parse_call(text.removeprefix(_PYTHON_TAG).strip(), self.tools)

    @staticmethod
    def write(name: str, arguments: Mapping[str, Any]) -> str:
        return json.dumps({"name": name, "parameters": arguments}, ensure_ascii=False)

    def grammar(self, *, parallel: bool) -> str:
        """Always one call, since Llama's templates refuse a message that has more."""
        rules = [
            f"calls: {_call_rule(self, 'parameters')}",
            r"free_reply: calls | /\s*[^{\s](?s:.*)/",
        ]
        return "\n".join(rules)


def _parse_call(text: str, tools: Mapping[str, Tool]) -> FunctionCall | None:
    """The arguments stay as the model wrote them, so that no number is rounded."""
    members = member_texts(text) or {}
    name = json.loads(members.get("name", "null"))
    if not isinstance(name, str) or name not in tools:
        return None
    arguments = members.get("arguments") or members.get("parameters")
    if arguments is None and len(members) == 1:
        arguments = "{}"
    if arguments is not None and arguments.startswith('"'):  # encoded twice, as in OpenAI's API
        arguments = json.loads(arguments).strip()
    if arguments is None or member_texts(arguments) is None:
        return None
    return FunctionCall(name=name, arguments=arguments)


def _call_rule(tool_format: ToolFormat, key: str) -> str:
    """`key` is the format's word for the arguments."""
    calls = []
    for index, tool in enumerate(tool_format.tools.values()):
        pointer = f"#/anyOf/{index}/properties/{key}"
        arguments = relocated(without_extra_properties(tool.parameters), pointer)
        call = {
            "type": "object",
            "properties": {"name": {"const": tool.name}, key: arguments},
            "required": ["name", key],
            "additionalProperties": False,
        }
        calls.append(call)
    return json_rule({"anyOf": calls}, is_strict=tool_format.is_strict)
