"""Logprobs with each token as bytes, since a token may hold part of a character."""

import contextlib
from collections.abc import Callable, Sequence, Set

from specframe.engine.logprobs import top_ids, top_ranks
from specframe.engine.outputs import TokenLogprobs
from specframe.model_loader.checkpoint import Checkpoint
from specframe.sampling.token_bytes import byte_view
from specframe.serve.messages import TokenLogprob


def _bytes_decoder(checkpoint: Checkpoint) -> Callable[[list[int]], bytes]:
    tokenizer = checkpoint.require_tokenizer("logprobs")
    with contextlib.suppress(ValueError):
        return byte_view(checkpoint).decode_bytes
    return lambda ids: tokenizer.decode(ids).encode()


class LogprobsDecoder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.to_bytes = _bytes_decoder(checkpoint)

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
            values = by_id or {}
            entry = TokenLogprob(
                token=self.to_bytes([token]),
                logprob=values.get(token),
                top=[(self.to_bytes([other]), values[other]) for other in top_ids(values, num_top)],
                is_text=token not in hidden_ids,
            )
            entries.append(entry)
        return entries

    def by_id(
        self, token: int, logprobs: TokenLogprobs, num_top: int
    ) -> dict[int, tuple[bytes, float, int | None]]:
        """The bytes, logprob and rank of the top ids and of `token`, which may have no rank."""
        ranks = top_ranks(logprobs, num_top)
        return {
            each: (self.to_bytes([each]), logprobs[each], ranks.get(each))
            for each in (token, *ranks)
        }
