"""Text from tokens as they arrive. It does not depend on how they are grouped."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4
_MOST_PENDING_TOKENS = 32
_LONGEST_UNFINISHED = 3  # bytes of one character, and so replacement characters


class Detokenizer:
    """Decodes a short window, since a token's text can depend on its neighbours.

    It may start with a space only after another token, or hold part of a UTF-8 character.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        # The context must not start within a character, which can span four tokens.
        contexts = (list(prompt[-count:]) for count in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + 4))
        self._window = next(
            (each for each in contexts if not decode(each).endswith(_UNFINISHED)), []
        )
        self._settled = len(self._window)  # tokens of the window whose text is complete
        self._given = len(decode(self._window))  # characters of the window already returned

    def add(self, tokens: list[int]) -> str:
        if not tokens:
            return ""
        text = self._decode(self._window + tokens)
        if len(tokens) > 1 and _UNFINISHED in text:  # a broken character can spoil its neighbours
            return "".join(self.add([token]) for token in tokens)
        self._window += tokens
        finished = text.rstrip(_UNFINISHED)
        new = finished[self._given :]
        self._given += len(new)
        if new and finished == text:
            self._window = self._window[self._settled :]
            self._settled, self._given = len(self._window), len(self._decode(self._window))
        elif len(self._window) - self._settled > _MOST_PENDING_TOKENS:
            new += self._shorten(text)
        return new

    def flush(self) -> str:
        """What is left at the end: replacement characters for bytes that were never completed."""
        is_settled = self._settled == len(self._window)
        return "" if is_settled else self._decode(self._window)[self._given :]

    def _shorten(self, text: str) -> str:
        """Give up on all but the last broken bytes, or a long run of them would cost its square."""
        held = min(len(text) - self._given, _LONGEST_UNFINISHED)
        # Doubled, since a lone space can decode to nothing too.
        pending = [x for x in self._window[self._settled :] if self._decode([x, x])]
        if len(pending) > _MOST_PENDING_TOKENS // 2:
            self._window, self._settled, pending = [], 0, pending[-_MOST_PENDING_TOKENS // 2 :]
        self._window[self._settled :] = pending
        released = text[self._given : len(text) - held]
        self._given = len(self._decode(self._window)) - held
        return released
