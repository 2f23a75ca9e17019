"""Reasoning between `<think>` and `</think>`, as Qwen3 and DeepSeek-R1 write it."""

from typing import Literal

from specframe.engine.parsers.markers import split_at_marker

THINK_START = "<think>"
THINK_END = "</think>"

# "open": the prompt ends inside the reasoning. "optional": the model may open it.
ReasoningStart = Literal["open", "optional"]


def find_reasoning_start(prompt: str, continued: str) -> ReasoningStart | None:
    """None if the answer comes next. `continued` is the part of the reply that the prompt holds."""
    if continued.strip():
        return "open" if continued.rfind(THINK_START) > continued.rfind(THINK_END) else None
    tail = prompt.rstrip()
    if tail.endswith(THINK_END):  # how a template turns thinking off
        return None
    return "open" if tail.endswith(THINK_START) else "optional"


class ReasoningParser:
    """Only the start of a reply can open the reasoning. Newlines beside a marker are dropped."""

    def __init__(self, start: ReasoningStart) -> None:
        self._is_open = start == "open"
        self._state: Literal["start", "reasoning", "gap", "answer"] = "start"
        self._held = ""
        self._has_reasoning = False

    def feed(self, text: str, *, is_last: bool) -> tuple[str, str]:
        """The new reasoning, and the new text of the answer."""
        self._held += text
        reasoning = ""
        if self._state == "start":
            self._read_start(is_last)
        if self._state == "reasoning":
            reasoning = self._read_reasoning(is_last)
        if self._state == "gap":
            self._held = self._held.lstrip("\n")
            if self._held:
                self._state = "answer"
        if self._state != "answer":
            return reasoning, ""
        answer = self._held
        self._held = ""
        return reasoning, answer

    def _read_start(self, is_last: bool) -> None:
        text = self._held.lstrip()
        if text.startswith(THINK_START):  # some models repeat the template's marker
            self._held = text.removeprefix(THINK_START)
            self._state = "reasoning"
        elif is_last or not THINK_START.startswith(text):
            self._state = "reasoning" if self._is_open else "answer"

    def _read_reasoning(self, is_last: bool) -> str:
        text = self._held if self._has_reasoning else self._held.lstrip("\n")
        before, rest = split_at_marker(text, [THINK_END])
        reasoning = before.rstrip("\n")
        if rest.startswith(THINK_END):
            self._held = rest.removeprefix(THINK_END)
            self._state = "gap"
        elif is_last:
            reasoning = text
        else:
            self._held = text[len(reasoning) :]
        self._has_reasoning |= bool(reasoning)
        return reasoning
