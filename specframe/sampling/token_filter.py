"""`allowed_token_ids` and `bad_words`, as a token bitmask for each draft."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from specframe.core.math_utils import cdiv

Bitmask = NDArray[np.int32]  # bit i % 32 of word i // 32 allows id i


def clear_bits(mask: Bitmask, token_ids: Iterable[int]) -> None:
    for token in token_ids:
        mask.view(np.uint32)[token // 32] &= ~np.uint32(1 << token % 32)


def allows(mask: Bitmask, token: int) -> bool:
    word, bit = divmod(token, 32)
    return 0 <= word < len(mask) and bool((mask[word] >> bit) & 1)


class TokenFilter:
    """It has no state, so a request's choices share one."""

    def __init__(
        self,
        *,
        vocab_size: int,
        allowed_ids: Collection[int] | None,
        bad_sequences: Iterable[Sequence[int]],
    ) -> None:
        is_allowed = np.full(cdiv(vocab_size, 32) * 32, allowed_ids is None)
        is_allowed[list(allowed_ids or ())] = True
        self._allowed = np.packbits(is_allowed, bitorder="little").view(np.int32)
        # A bad sequence bans its last id wherever the output ends with the others.
        self._banned_after: dict[tuple[int, ...], set[int]] = {}
        for *start, last in bad_sequences:
            self._banned_after.setdefault(tuple(start), set()).add(last)
        clear_bits(self._allowed, self._banned_after.pop((), ()))
        self._start_lengths = {len(start) for start in self._banned_after}
        self.lookback = max(self._start_lengths, default=0)

    def masks(
        self, recent: Sequence[int], drafts: Sequence[int], parents: Sequence[int]
    ) -> Bitmask:
        """As `Grammar.masks`. `recent` is the output's last `lookback` ids."""
        masks = np.tile(self._allowed, (1 + len(drafts), 1))
        paths = [tuple(recent)]
        for draft, parent in zip(drafts, parents, strict=True):
            paths.append((*paths[1 + parent], draft))
        for mask, path in zip(masks, paths, strict=True):
            for length in self._start_lengths:
                clear_bits(mask, self._banned_after.get(path[-length:], ()))
        return masks
