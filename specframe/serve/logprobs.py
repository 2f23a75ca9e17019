"""Logprobs with each token as bytes, since a token may hold part of a character."""

import contextlib
import functools
from collections.abc import Callable, Sequence, Set

from specframe.engine.outputs import TokenLogprobs
from specframe.model_loader.checkpoint import Checkpoint
from specframe.serve.messages import TokenLogprob


class LogprobsDecoder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    @functools.cached_property
    def to_bytes(self) -> Callable[[list[int]], bytes]:
        from specframe.sampling.token_bytes import byte_view

        tokenizer = self._checkpoint.require_tokenizer("logprobs")
        with contextlib.suppress(ValueError):
            return byte_view(self._checkpoint).decode_bytes
        return lambda ids: tokenizer.decode(ids).encode()

    def decode(
        self,
        token_ids: Sequence[int],
        logprobs: Sequence[TokenLogprobs | None],
        *,
        num_top: int,
        hidden_ids: Set[int],
    ) -> list[TokenLogprob]:
        """The text leaves out the tokens of `hidden_ids`."""
        entries = []
        for token, by_id in zip(token_ids, logprobs, strict=True):
            entry = TokenLogprob(
                token=self.to_bytes([token]),
                logprob=None if by_id is None else by_id[token],
                top=[(self.to_bytes([other]), value) for other, value in _top(by_id, num_top)],
                is_text=token not in hidden_ids,
            )
            entries.append(entry)
        return entries

    def by_id(
        self, token: int, logprobs: TokenLogprobs, num_top: int
    ) -> dict[int, tuple[bytes, float, int | None]]:
        """The bytes, logprob and rank of the top ids and of `token`, which may have no rank."""
        ranks = {other: rank for rank, (other, _) in enumerate(_top(logprobs, num_top), 1)}
        return {
            each: (self.to_bytes([each]), logprobs[each], ranks.get(each))
            for each in (token, *ranks)
        }


def _top(logprobs: TokenLogprobs | None, count: int) -> list[tuple[int, float]]:
    return sorted((logprobs or {}).items(), key=lambda item: (-item[1], item[0]))[:count]
