"""The interface of a model family's way to write a tool call."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from specframe.core.tools import FunctionCall, Tool

CALL_START = "<tool_call>"
CALL_END = "</tool_call>"


class ToolFormat(ABC):
    """Reads and writes calls to one request's tools. Reading runs in a step, and never raises."""

    openers: ClassVar[tuple[str, ...]]  # a call starts with one of these
    markers: ClassVar[tuple[str, ...]] = ()  # kept in the text, even if they are special tokens
    separator: ClassVar[str] = ""  # may stand between calls, beside whitespace
    can_follow_text: ClassVar[bool]

    def __init__(self, tools: Mapping[str, Tool]) -> None:
        self.tools = tools
        self.is_strict = any(tool.is_strict for tool in tools.values())  # they share one grammar

    @abstractmethod
    def find_end(self, text: str, num_searched: int) -> int | None:
        """The length of the possible call that `text` starts with, or None if it needs more text.

        An earlier search found no end in the first `num_searched` characters.
        """

    @abstractmethod
    def parse(self, text: str) -> FunctionCall | None:
        """None if the call is malformed, or names none of the tools."""

    @staticmethod
    @abstractmethod
    def write(name: str, arguments: Mapping[str, Any]) -> str: ...

    @abstractmethod
    def grammar(self, *, parallel: bool) -> str:
        """Lark rules. `calls` is a reply of calls alone, and `free_reply` may also have text."""


class TaggedFormat(ToolFormat):
    """A call between `<tool_call>` and `</tool_call>`."""

    openers = (CALL_START,)
    markers = (CALL_START, CALL_END)
    can_follow_text = True
    body_start: ClassVar[str]

    def find_end(self, text: str, num_searched: int) -> int | None:
        head = text[len(CALL_START) :].lstrip()[: len(self.body_start)]
        if not self.body_start.startswith(head):  # prose that mentions the tag
            return len(CALL_START)
        end = text.find(CALL_END, max(num_searched - len(CALL_END) + 1, 0))
        while end >= 0 and self._ends_inside_value(text[len(CALL_START) : end]):
            end = text.find(CALL_END, end + 1)
        return None if end < 0 else end + len(CALL_END)

    def parse(self, text: str) -> FunctionCall | None:
        return self._parse_body(text.removeprefix(CALL_START).removesuffix(CALL_END).strip())

    def grammar(self, *, parallel: bool) -> str:
        rules = [
            # A newline after a call must not commit the model to another one.
            r'calls: call ("\n" call)* "\n"?' if parallel else "calls: call",
            f'call: "{CALL_START}" after_tag',
            rf'after_tag: "\n" body "\n{CALL_END}"',
            # A lazy lexeme ends at its first match, and there it wins over `FREE_TEXT`.
            "free_reply: (up_to_tag after_tag)* FREE_TEXT",
            f"up_to_tag[lazy]: /(?s:.*){CALL_START}/",
            "FREE_TEXT: /(?s:.*)/",
            self._body_grammar(),
        ]
        return "\n".join(rules)

    @abstractmethod
    def _ends_inside_value(self, body: str) -> bool:
        """Whether a closing tag after `body` is only a part of an argument."""

    @abstractmethod
    def _parse_body(self, body: str) -> FunctionCall | None: ...

    @abstractmethod
    def _body_grammar(self) -> str:
        """Lark rules, of which `body` is what stands between the tags."""
