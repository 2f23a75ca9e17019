"""Lookup on the GPU, inside the step's graph. It proposes what the private host pool would."""

import torch
import triton
import triton.language as tl

from specframe import DraftBatch, DraftContext, Drafter, Drafts
from specframe_ngram.config import NgramConfig

_PLACES_PER_READ = 1024
_MAX_SEARCHERS = 128  # programs that share one request's tokens


class DeviceLookup(Drafter):
    def __init__(self, context: DraftContext, config: NgramConfig) -> None:
        super().__init__(context)
        self._config = config

    def draft(self, batch: DraftBatch) -> Drafts:
        context = self.context
        return Drafts(look_up(context.tokens, context.lengths, batch.slots, batch.k, self._config))


def look_up(
    tokens: torch.Tensor, lengths: torch.Tensor, slots: torch.Tensor, k: int, config: NgramConfig
) -> torch.Tensor:
    """[B, k] drafts, all -1 for a request without a match. All places are compared at once."""
    requests, stride = len(slots), tokens.stride(0)
    searchers = min(triton.cdiv(tokens.shape[1], _PLACES_PER_READ), _MAX_SEARCHERS)
    ranks = torch.empty(requests, searchers, dtype=torch.int64, device=slots.device)
    drafts = torch.empty(requests, k, dtype=torch.int32, device=slots.device)
    shared = (tokens, stride, lengths, slots, ranks)
    _search_kernel[requests, searchers](
        *shared,
        LONGEST=config.prompt_lookup_max,
        LATEST=config.takes_latest,
        PLACES=_PLACES_PER_READ,
    )
    _continue_kernel[(requests,)](
        *(*shared, searchers, drafts, k),
        SHORTEST=config.prompt_lookup_min,
        LATEST=config.takes_latest,
        SEARCHERS=triton.next_power_of_2(searchers),
        DRAFTS=triton.next_power_of_2(config.num_speculative_tokens),
        num_warps=1,
    )
    return drafts


@triton.jit
def _search_kernel(
    tokens: tl.tensor,
    stride: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    ranks: tl.tensor,
    LONGEST: tl.constexpr,
    LATEST: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    """A place's rank has its match length in the high half, and its age in the low half."""
    slot = tl.load(slots + tl.program_id(0))
    sequence, length = tokens + slot.to(tl.int64) * stride, tl.load(lengths + slot)
    best = tl.zeros([PLACES], tl.int64)
    for first in range(tl.program_id(1) * PLACES, length, tl.num_programs(1) * PLACES):
        starts = first + tl.arange(0, PLACES)  # of the continuation
        matching = starts < length
        matched = tl.zeros([PLACES], tl.int64)
        for back in tl.static_range(1, LONGEST + 1):
            wanted = tl.load(sequence + length - back, mask=length >= back, other=-1)
            exists = (starts >= back) & (starts < length)
            matching &= tl.load(sequence + starts - back, mask=exists, other=-2) == wanted
            matched += matching.to(tl.int64)
        preference = starts if LATEST else length - starts
        best = tl.maximum(best, tl.where(matched > 0, (matched << 32) + preference, 0))
    tl.store(ranks + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.max(best))


@triton.jit(do_not_specialize=["searchers", "k"])
def _continue_kernel(
    tokens: tl.tensor,
    stride: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    ranks: tl.tensor,
    searchers: tl.tensor,
    drafts: tl.tensor,
    k: tl.tensor,
    SHORTEST: tl.constexpr,
    LATEST: tl.constexpr,
    SEARCHERS: tl.constexpr,
    DRAFTS: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    slot = tl.load(slots + request)
    sequence, length = tokens + slot.to(tl.int64) * stride, tl.load(lengths + slot)
    each = tl.arange(0, SEARCHERS)
    rank = tl.max(tl.load(ranks + request * searchers + each, mask=each < searchers, other=0))
    preference = rank.to(tl.int32)
    start = preference if LATEST else length - preference
    columns = tl.arange(0, DRAFTS)
    # A match that runs into the present is a loop: go round it again.
    places = start + columns % tl.maximum(length - start, 1)
    found = tl.where(rank >> 32 >= SHORTEST, k, 0)
    proposed = tl.load(sequence + places, mask=columns < found, other=-1)
    tl.store(drafts + request * k + columns, proposed, mask=columns < k)
