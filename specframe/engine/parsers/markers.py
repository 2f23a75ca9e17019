"""Finding a marker, such as `</think>`, in text that arrives in pieces."""

from collections.abc import Sequence


def split_at_marker(text: str, markers: Sequence[str]) -> tuple[str, str]:
    """Cuts `text` before its first marker, or else before an end that could grow into one."""
    starts = [start for marker in markers if (start := text.find(marker)) >= 0]
    if not starts:
        longest = max(map(len, markers))
        tail = range(max(len(text) - longest + 1, 0), len(text))
        starts = [n for n in tail if any(marker.startswith(text[n:]) for marker in markers)]
    cut = min(starts, default=len(text))
    return text[:cut], text[cut:]
