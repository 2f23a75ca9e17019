"""The tool parsers by name, and the one that a chat template calls for."""

import re

from specframe.engine.parsers.json_formats import HermesFormat, Llama3JsonFormat
from specframe.engine.parsers.tool_format import CALL_START, ToolFormat
from specframe.engine.parsers.xml_format import Qwen3CoderFormat

TOOL_FORMATS: dict[str, type[ToolFormat]] = {
    "hermes": HermesFormat,
    "qwen3_coder": Qwen3CoderFormat,
    "llama3_json": Llama3JsonFormat,
}

_LLAMA_CALL = re.compile(r'<\|python_tag\|>|"name\\?":.{0,200}"parameters\\?":', re.DOTALL)


def parser_for_template(template: str) -> str | None:
    """A template shows its format where it writes the calls of earlier turns."""
    if "<function=" in template and "<parameter=" in template:
        return "qwen3_coder" if CALL_START in template else None
    if CALL_START in template:
        return None if "<arg_key>" in template else "hermes"  # GLM has the same tags
    return "llama3_json" if _LLAMA_CALL.search(template) else None
