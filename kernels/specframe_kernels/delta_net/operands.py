"""What a Gated DeltaNet layer's kernels read and keep, and the rule by which drafts roll back.

A request's state covers its committed positions only, and its inputs at later ones wait in a ring
buffer. A forward pass first replays those that lie before its first row, which are the accepted
drafts. So rolling back is a matter of lengths, as it is for KV, and a step reads and writes each
state once. Every position runs through the same loop, which makes the result batch-invariant.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from specframe_kernels.decoder.paged_rows import PagedRows, RowGroup
from specframe_kernels.launch import Pointer, Scalar


class DeltaNetWeights(NamedTuple):
    conv: torch.Tensor  # [taps, channels], over the channels of q, k and v
    decay_rate: torch.Tensor  # [value heads]: exp(A_log), in float32 or wider
    decay_bias: torch.Tensor  # [value heads]: dt_bias, likewise


class DeltaNetCache(NamedTuple):
    """One entry for each running request and each snapshot. Entry 0 takes the padding's writes."""

    states: torch.Tensor  # [entries, value heads, key dim, value dim], in float32 or wider
    inputs: torch.Tensor  # [entries, most drafts + taps - 1, width]: a ring, indexed by position
    num_committed: torch.Tensor  # [entries] int32: the positions that the state covers


def max_replayed(cache: DeltaNetCache, weights: DeltaNetWeights) -> int:
    return cache.inputs.shape[1] - weights.conv.shape[0] + 1


def request_operands(rows: PagedRows, group: RowGroup) -> dict[str, Any]:
    """The arguments from which every kernel finds its request, by `locate_request`."""
    assert rows.recurrent is not None
    return {
        "starts": group.starts,
        "slots": rows.slots,
        "positions": rows.positions,
        "entries": rows.recurrent.entries,
    }


@triton.jit
def locate_request(
    request: Scalar, starts: Pointer, slots: Pointer, positions: Pointer, entries: Pointer
) -> tuple[Scalar, Scalar, Scalar, Scalar, Scalar]:
    """Its first row, that row's position, the position after its last row, its slot and entry."""
    start = tl.load(starts + request)
    first = tl.load(positions + start)
    end = first + tl.load(starts + request + 1) - start
    slot = tl.load(slots + start)
    return start.to(tl.int64), first, end, slot.to(tl.int64), tl.load(entries + slot).to(tl.int64)


@triton.jit
def first_to_run(num_committed: Scalar, first: Scalar, MAX_REPLAYED: tl.constexpr) -> Scalar:
    """The bounds hold the count of a padding row, or of a slot's last request, within the ring."""
    return tl.minimum(tl.maximum(num_committed, tl.maximum(first - MAX_REPLAYED, 0)), first)
