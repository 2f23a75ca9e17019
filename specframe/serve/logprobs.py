"""Logprobs with each token as bytes, since a token may hold part of a character."""

import contextlib
import functools
from collections.abc import Callable

from specframe.engine.outputs import Piece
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
        self, piece: Piece, num_top: int, *, skips_special_tokens: bool
    ) -> list[TokenLogprob] | None:
        if piece.logprobs is None:
            return None
        entries = []
        for token, logprobs in zip(piece.token_ids, piece.logprobs, strict=True):
            ranked = sorted(logprobs.items(), key=lambda item: (-item[1], item[0]))[:num_top]
            entry = TokenLogprob(
                token=self.to_bytes([token]),
                logprob=logprobs[token],
                top=[(self.to_bytes([other]), logprob) for other, logprob in ranked],
                is_text=not (skips_special_tokens and token in self._checkpoint.special_tokens),
            )
            entries.append(entry)
        return entries
