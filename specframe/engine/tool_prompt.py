"""Writing tools and calls into the messages, for a chat template that would leave them out."""

import json
from collections.abc import Iterable
from typing import Any

from specframe.core.tools import Tool
from specframe.engine.parsers.tool_format import ToolFormat

Messages = list[dict[str, Any]]


def with_tool_list(
    messages: Messages, tools: Iterable[Tool], tool_format: type[ToolFormat]
) -> Messages:
    lines = [
        "You can call these tools:",
        *(json.dumps(tool.definition["function"], ensure_ascii=False) for tool in tools),
        "Write each call in this form:",
        tool_format.write("tool_name", {"parameter_name": "value"}),
    ]
    instruction = "\n".join(lines)
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": instruction}, *messages]
    return [first | {"content": f"{first['content'] or ''}\n\n{instruction}".lstrip()}, *rest]


def with_calls_as_text(messages: Messages, tool_format: type[ToolFormat]) -> Messages:
    """Results become one user turn, since many templates insist that the roles alternate."""
    rewritten: Messages = []
    follows_result = False
    for message in messages:
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content'] or ''}\n</tool_response>"
            if follows_result:
                result = f"{rewritten.pop()['content']}\n{result}"
            rewritten.append({"role": "user", "content": result})
        elif "tool_calls" in message:
            functions = [call.get("function", call) for call in message["tool_calls"]]
            calls = [tool_format.write(each["name"], each["arguments"]) for each in functions]
            content = "\n".join([message["content"], *calls]).lstrip("\n")
            rewritten.append({"role": message["role"], "content": content})
        else:
            rewritten.append(message)
        follows_result = message["role"] == "tool"
    return rewritten
