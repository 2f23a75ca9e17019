"""Taking the tool calls out of an answer."""

from specframe.core.tools import FunctionCall
from specframe.engine.parsers.markers import split_at_marker
from specframe.engine.parsers.tool_format import ToolFormat


class ToolCallParser:
    """A call is held until it is complete, since one that is cut off or malformed is text.

    Whitespace beside a call is dropped, unless it has text on both sides. An answer without a valid
    call comes back unchanged.
    """

    def __init__(self, tool_format: ToolFormat) -> None:
        self._format = tool_format
        self._held = ""  # the start of a call, or of an opener
        self._num_searched = 0  # of the held characters, for the call's end
        self._gap = ""  # whitespace since the last text or call
        self._gap_before_calls = ""
        self._has_text = False
        self._follows_call = False

    def feed(self, text: str, *, is_last: bool) -> tuple[str, list[FunctionCall]]:
        """The new content, and the calls that have been completed."""
        self._held += text
        openers = self._format.openers
        content = ""
        calls = []
        while self._held:
            before, self._held = split_at_marker(self._held, openers)
            content += self._release(before)
            if self._has_text and not self._format.can_follow_text:
                content += self._release(self._take(len(self._held)))
            if not self._held.startswith(openers):
                break
            end = self._format.find_end(self._held, self._num_searched)
            if end is None:
                self._num_searched = len(self._held)
                break
            candidate = self._take(end)
            if call := self._format.parse(candidate):
                calls.append(call)
                self._drop_gap()
            else:
                content += self._release(candidate)
        if is_last:
            content += self._release(self._take(len(self._held)))
            content += "" if self._follows_call else self._gap
        return content, calls

    def _take(self, length: int) -> str:
        taken = self._held[:length]
        self._held = self._held[length:]
        self._num_searched = 0
        return taken

    def _drop_gap(self) -> None:
        if not self._follows_call:
            self._gap_before_calls = self._gap
        self._gap = ""
        self._follows_call = True

    def _release(self, text: str) -> str:
        """Passes on text that is no call, and holds back the whitespace that it ends with."""
        if self._follows_call:
            words = text.lstrip(" \t\r\n" + self._format.separator)
            self._gap += text[: len(text) - len(words)]
            if not words:
                return ""
            self._gap = (self._gap or self._gap_before_calls) if self._has_text else ""
            self._follows_call = False
            text = words
        words = text.rstrip()
        if not words:
            self._gap += text
            return ""
        released = self._gap + words
        self._gap = text[len(words) :]
        self._has_text = True
        return released
