"""A reply's format, its grammar, and the parser that splits it into its parts."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from specframe.core.tools import FunctionCall, ToolCall
from specframe.engine.parsers.reasoning import (
    THINK_END,
    THINK_START,
    ReasoningParser,
    ReasoningStart,
)
from specframe.engine.parsers.tool_calls import ToolCallParser
from specframe.engine.parsers.tool_format import ToolFormat
from specframe.sampling.grammar_source import ANSWER


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A reply, or the part of it that is new."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(
            content="".join(part.content for part in parts),
            reasoning="".join(part.reasoning for part in parts),
            tool_calls=[call for part in parts for call in part.tool_calls],
        )


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """What a reply may hold beside its content. By default, nothing."""

    reasoning: ReasoningStart | None = None
    is_reasoning_model: bool = False  # a grammar lets no other model open `<think>`
    tool_format: ToolFormat | None = None
    must_call: bool = False
    parallel_calls: bool = True

    @property
    def markers(self) -> tuple[str, ...]:
        """The texts that the parsers look for, which a tokenizer may have as single tokens."""
        of_reasoning = (THINK_START, THINK_END) if self.reasoning else ()
        return of_reasoning + (self.tool_format.markers if self.tool_format else ())

    def grammar(self, *, constrains_answer: bool) -> str | None:
        """The Lark grammar of the whole reply, if the answer's own grammar is not enough.

        The reasoning is inside it, so masks are right on both sides of a drafted `</think>`.
        """
        tools = self.tool_format
        if self.must_call:
            answer = "calls"
        elif constrains_answer:
            answer = f"(calls | @{ANSWER})" if tools else f"@{ANSWER}"
        elif tools and tools.is_strict:
            answer = "free_reply"
        else:
            return None
        rules = [tools.grammar(parallel=self.parallel_calls)] if tools else []
        thought = r"thought /\n{1,2}/?"
        rest_of_thought = "(?s:.*)" + THINK_END.replace("/", r"\/")
        if self.reasoning == "open":
            rules += [f"start: {thought} {answer}", f"thought[lazy]: /{rest_of_thought}/"]
        elif self.reasoning == "optional" and self.is_reasoning_model:
            rules += [
                f"start: ({thought})? {answer}",
                f"thought[lazy]: /{THINK_START}{rest_of_thought}/",
            ]
        elif tools:
            rules.append(f"start: {answer}")
        return "\n".join(rules) or None


class ReplyParser:
    def __init__(self, reply_format: ReplyFormat, *, id_key: str = "") -> None:
        """Call ids derive from `id_key`, so that equal requests have equal outputs."""
        start = reply_format.reasoning
        tool_format = reply_format.tool_format
        self._reasoning = ReasoningParser(start) if start else None
        self._tool_calls = ToolCallParser(tool_format) if tool_format else None
        self._parallel_calls = reply_format.parallel_calls
        self._id_hash = hashlib.sha256(id_key.encode() if tool_format else b"")
        self._has_called = False

    def feed(self, text: str, *, is_last: bool = False) -> Reply:
        reasoning = ""
        tool_calls = []
        if self._reasoning is not None:
            reasoning, text = self._reasoning.feed(text, is_last=is_last)
        if self._tool_calls is not None:
            text, calls = self._tool_calls.feed(text, is_last=is_last)
            for call in calls:
                if self._parallel_calls or not self._has_called:
                    tool_calls.append(self._with_id(call))
                self._has_called = True
        return Reply(content=text, reasoning=reasoning, tool_calls=tool_calls)

    def _with_id(self, call: FunctionCall) -> ToolCall:
        self._id_hash.update(ascii(call).encode())
        return ToolCall(id=f"call_{self._id_hash.hexdigest()[:24]}", type="function", function=call)
