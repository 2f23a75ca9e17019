"""Ranking a position's logprobs, and giving them the attributes that vLLM's scripts read."""

from collections.abc import Callable

from specframe.engine.outputs import TokenLogprobs

TokenText = Callable[[int], str]


class Logprob(float):
    """A float, which also stands in for vLLM's class of this name."""

    __slots__ = ("decoded_token", "rank")
    decoded_token: str
    rank: int | None  # from 1. A token outside the top n has none

    @property
    def logprob(self) -> float:
        return float(self)


def top_ids(logprobs: TokenLogprobs, num_top: int) -> list[int]:
    """The likeliest first. `logprobs` also holds the position's own token, wherever it ranks."""
    return sorted(logprobs, key=lambda token: (-logprobs[token], token))[:num_top]


def top_ranks(logprobs: TokenLogprobs, num_top: int) -> dict[int, int]:
    return {token: rank for rank, token in enumerate(top_ids(logprobs, num_top), 1)}


def with_attributes(logprobs: TokenLogprobs, num_top: int, token_text: TokenText) -> TokenLogprobs:
    ranks = top_ranks(logprobs, num_top)
    described: TokenLogprobs = {}
    for token, value in logprobs.items():
        entry = Logprob(value)
        entry.rank = ranks.get(token)
        entry.decoded_token = token_text(token)
        described[token] = entry
    return described
