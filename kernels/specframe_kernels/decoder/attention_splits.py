"""The arithmetic that every attention kernel shares, and that makes them agree bit for bit.

The context is cut into splits at fixed positions. Each split is reduced on its own, a tile of keys
at a time, and the splits are merged from left to right. Running maxima are whole numbers in base 2,
so rescaling is exact, and it does not matter which program merges or when.

A state is (maximum [Q, 1], sum of weights [Q, 1], weighted sum of values [Q, d]).
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from specframe_kernels.decoder.paged_rows import PagedRows, RowGroup
from specframe_kernels.launch import (
    Pointer,
    Scalar,
    Tile,
    launch,
    only_if,
    start_next_and_await_inputs,
)

EMPTY = tl.constexpr(-1e30)  # the maximum of no scores; finite, so that differences are too

_SHORTEST_SPLIT = tl.constexpr(128)
_SPLITS_PER_DOUBLING = tl.constexpr(16)
_SPLITS_PER_LOAD = tl.constexpr(16)
# A running maximum stays until a score is this far above it, so that sums seldom need rescaling.
# Weights then reach 2 ** 8, which float16 holds.
_MAX_HEADROOM = tl.constexpr(8)


class PartialStates(NamedTuple):
    """The state of each head of a group's rows, for each split. Both are float32."""

    sums: torch.Tensor  # [rows * heads, splits, d]
    terms: torch.Tensor  # [rows * heads, splits, 2]: the maximum and the sum of weights

    @classmethod
    def empty(cls, queries: torch.Tensor, group: RowGroup, splits: int) -> "PartialStates":
        _, heads, head_dim = queries.shape
        shape = (group.num_rows * heads, splits)
        return cls(
            sums=queries.new_empty(*shape, head_dim, dtype=torch.float32),
            terms=queries.new_empty(*shape, 2, dtype=torch.float32),
        )


def attention_operands(
    out: torch.Tensor,
    queries: torch.Tensor,
    rows: PagedRows,
    group: RowGroup,
    cache: torch.Tensor,
    *,
    partial: PartialStates | None,
    scale: float,
) -> dict[str, Any]:
    """The arguments that every attention kernel takes."""
    return {
        "out": out,
        "partial_sums": partial.sums if partial else None,
        "partial_terms": partial.terms if partial else None,
        "splits": partial.sums.shape[1] if partial else 1,
        "first_row": group.first_row,
        "queries": queries,
        "key_cache": cache[0],
        "value_cache": cache[1],
        "cache_rows": cache.shape[2],
        "positions": rows.positions,
        "slots": rows.slots,
        "starts": group.starts,
        "page_table": rows.page_table,
        "table_stride": rows.page_table.stride(0),
        "scale": math.log2(math.e) * scale,
        "PAGE_SIZE": rows.page_size,
        "HEADS": queries.shape[1],
        "KV_HEADS": cache.shape[1],
        "DIM": queries.shape[2],
    }


def padded_head_dim(head_dim: int) -> int:
    return max(triton.next_power_of_2(head_dim), 16)


def reduce_splits(
    out: torch.Tensor, partial: PartialStates, rows: PagedRows, group: RowGroup
) -> None:
    """Merge the splits of each of the group's rows, and write the results to `out`."""
    entries, splits, head_dim = partial.sums.shape
    launch(
        _reduce_kernel,
        (entries,),
        out=out,
        partial_sums=partial.sums,
        partial_terms=partial.terms,
        splits=splits,
        first_row=group.first_row,
        positions=rows.positions,
        HEADS=out.shape[1],
        DIM=head_dim,
        PADDED_DIM=padded_head_dim(head_dim),
        BLOCK_ROWS=group.max_rows if group.is_bidirectional else 1,
        num_warps=1,
        maxnreg=255,  # left to save registers, the compiler would issue the loads in turns
    )


@functools.cache
def splits_to_cover(positions: int) -> int:
    each = _SPLITS_PER_DOUBLING.value
    lengths = (1 << max(split // each - 1, 0) for split in itertools.count())
    starts = itertools.accumulate(lengths, initial=0)
    return next(n for n, start in enumerate(starts) if start * _SHORTEST_SPLIT.value >= positions)


@triton.jit
def split_start(split: Scalar) -> Scalar:
    """32 splits of 128 positions, then 16 for each doubling: 112 cover 131,072 positions."""
    doublings = tl.maximum(split // _SPLITS_PER_DOUBLING - 1, 0)
    return ((split - doublings * _SPLITS_PER_DOUBLING) << doublings) * _SHORTEST_SPLIT


@triton.jit
def split_of(position: Scalar) -> Scalar:
    """The split that holds `position`."""
    ratio = tl.maximum(position // (_SHORTEST_SPLIT * _SPLITS_PER_DOUBLING), 1)
    doublings = (ratio.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127  # its exponent
    return (position // _SHORTEST_SPLIT >> doublings) + doublings * _SPLITS_PER_DOUBLING


@triton.jit
def share_of_splits(part: Scalar, parts: Scalar, end: Scalar) -> tuple[Scalar, Scalar]:
    """Cut the positions before `end` into even runs of splits: one's first split, and its end.

    There are at most `parts` runs. A `part` past them ends no later than it starts.
    """
    share = tl.cdiv(end, parts)
    last_split = split_of(end - share)  # that a whole run may hold, and so the longest
    length = split_start(last_split + 1) - split_start(last_split)
    share = (share + length - 1) & -length
    # Where a run would start within a split, the run before takes all of that split.
    first_split = tl.where(part > 0, split_of(tl.maximum(part * share - 1, 0)) + 1, 0)
    return first_split, tl.minimum(split_start(split_of((part + 1) * share - 1) + 1), end)


@triton.jit
def softmax_step(scores: Tile, scale: Scalar, row_max: Tile, row_sum: Tile) -> Tile:
    """One step of the online softmax of `scores * scale`, in base 2. `scale` must be positive.

    Gives the new maximum and sum, the unnormalised probabilities, and the factor for earlier sums.
    """
    tile_max = tl.ceil(tl.max(scores, axis=1, keep_dims=True) * scale)
    new_max = tl.where(tile_max > row_max + _MAX_HEADROOM, tile_max, row_max)
    probs = tl.exp2(tl.fma(scores, scale, -new_max))
    rescale = tl.exp2(row_max - new_max)
    return new_max, row_sum * rescale + tl.sum(probs, axis=1, keep_dims=True), probs, rescale


@triton.jit
def merge(total: Tile, part: Tile) -> Tile:
    """The state of the splits so far, and that of the next one, as one."""
    row_max = tl.maximum(total[0], part[0])
    left = tl.exp2(total[0] - row_max)
    right = tl.exp2(part[0] - row_max)
    return row_max, total[1] * left + part[1] * right, total[2] * left + part[2] * right


@triton.jit
def normalize(state: Tile) -> Tile:
    return state[2] * (1 / state[1])


@triton.jit(do_not_specialize=["splits", "first_row"], do_not_specialize_on_alignment=["positions"])
def _reduce_kernel(
    out: Pointer,
    partial_sums: Pointer,
    partial_terms: Pointer,
    splits: Scalar,
    first_row: Scalar,
    positions: Pointer,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program: one head of one row, which sees up to the last of its `BLOCK_ROWS` rows."""
    index = tl.program_id(0).to(tl.int64)
    last_row = (index // HEADS // BLOCK_ROWS + 1) * BLOCK_ROWS - 1
    count = split_of(tl.load(positions + first_row + last_row)) + 1
    start_next_and_await_inputs(PDL)
    dims = tl.arange(0, PADDED_DIM)
    row_max = tl.full([], EMPTY, tl.float32)
    row_sum = 0.0
    acc = tl.zeros([PADDED_DIM], tl.float32)
    for first in range(0, count, _SPLITS_PER_LOAD):
        # Since rescaling is exact, several splits can be brought to their common maximum at once.
        # Their loads are then all in flight together, and only the additions follow each other.
        entry = index * splits + first
        parts = ()
        new_max = row_max
        for step in tl.static_range(_SPLITS_PER_LOAD):
            exists = first + step < count
            own_max = tl.load(partial_terms + (entry + step) * 2, exists, EMPTY)
            own_sum = tl.load(partial_terms + (entry + step) * 2 + 1, exists, 0.0)
            sums = tl.load(
                partial_sums + (entry + step) * DIM + dims, only_if(exists, dims < DIM), 0.0
            )
            parts += ((own_max, own_sum, sums),)  # type: ignore[assignment]
            new_max = tl.maximum(new_max, own_max)
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum *= rescale
        acc *= rescale
        for step in tl.static_range(_SPLITS_PER_LOAD):
            share = tl.exp2(parts[step][0] - row_max)
            row_sum += share * parts[step][1]
            acc += share * parts[step][2]
    tl.store(
        out + (first_row * HEADS + index) * DIM + dims,
        normalize((row_max, row_sum, acc)),
        mask=dims < DIM,
    )
