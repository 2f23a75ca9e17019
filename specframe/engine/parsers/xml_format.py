"""The XML form of a call, as Qwen3-Coder and Qwen3.5 write it.

<function=NAME>
<parameter=KEY>
a string as it is, or any other value as JSON
</parameter>
</function>
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from specframe.core.tools import FunctionCall, Tool
from specframe.engine.parsers.json_text import read_value
from specframe.engine.parsers.schemas import Schema, alternatives, json_type, properties_of
from specframe.engine.parsers.tool_format import CALL_END, CALL_START, TaggedFormat
from specframe.engine.parsers.xml_grammar import xml_body_grammar

_FUNCTION = re.compile(r"<function=([^>\n]*)>(.*)</function>", re.DOTALL)
# Only the newline that the format puts on each side of a value is not a part of it.
_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]*)>\n?(.*?)\n?</parameter>\s*+(?=<parameter=|\Z)", re.DOTALL
)
# The chat templates print these as Python does, and the models have learnt that.
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


class Qwen3CoderFormat(TaggedFormat):
    body_start = "<function="

    def __init__(self, tools: Mapping[str, Tool]) -> None:
        super().__init__(tools)
        self._types = {name: _parameter_types(tool.parameters) for name, tool in tools.items()}

    @staticmethod
    def write(name: str, arguments: Mapping[str, Any]) -> str:
        lines = [CALL_START, f"<function={name}>"]
        for key, value in arguments.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            lines += [f"<parameter={key}>", text, "</parameter>"]
        return "\n".join([*lines, "</function>", CALL_END])

    def _ends_inside_value(self, body: str) -> bool:
        return "<parameter=" in body and not body.rstrip().endswith(("</parameter>", "</function>"))

    def _parse_body(self, body: str) -> FunctionCall | None:
        function = _FUNCTION.fullmatch(body)
        if function is None or function[1] not in self.tools:
            return None
        name = function[1]
        parameters = function[2].strip()
        members = {}
        index = 0
        while index < len(parameters):
            parameter = _PARAMETER.match(parameters, index)
            # A value that runs into the next parameter has lost its closing tag.
            if parameter is None or "\n<parameter=" in parameter[2]:
                return None
            key = parameter[1]
            members[key] = _as_json(parameter[2], self._types[name].get(key, []))
            index = parameter.end()
        pairs = (f"{json.dumps(key, ensure_ascii=False)}: {text}" for key, text in members.items())
        return FunctionCall(name=name, arguments="{" + ", ".join(pairs) + "}")

    def _body_grammar(self) -> str:
        return xml_body_grammar(self.tools, is_strict=self.is_strict)


def _parameter_types(root: Schema) -> dict[str, list[object]]:
    """Each parameter's JSON types. None among them stands for any."""
    types: dict[str, list[object]] = {}
    for variant in alternatives(root, root):
        for key, schema in properties_of(variant).items():
            kinds = [each.get("type") for each in alternatives(schema, root)]
            types.setdefault(key, []).extend(kinds)
    return types


def _as_json(text: str, types: list[object]) -> str:
    """Text that fits none of the other types is a string, which the tool is left to refuse."""
    source = _PYTHON_CONSTANTS.get(text.strip(), text.strip())
    found = read_value(source)
    if found is not None and found.end == len(source):
        kind = json_type(found.value)
        is_declared = kind in types or (kind == "integer" and "number" in types)
        if "string" not in types or (is_declared and kind != "string"):
            return source
    return json.dumps(text, ensure_ascii=False)
