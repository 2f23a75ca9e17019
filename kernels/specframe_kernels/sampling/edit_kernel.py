"""The kernel that turns bias, penalties, min_tokens and grammar masks into edits."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from specframe_kernels.launch import Pointer, Scalar, Tile, await_inputs, launch, only_if
from specframe_kernels.sampling.ancestors import load_parent_row
from specframe_kernels.sampling.blocks import logits_operands, row_pointer
from specframe_kernels.sampling.edits import IS_PATCHED, LANE, Edits, count_lanes, load_logits
from specframe_kernels.sampling.options import Features
from specframe_kernels.sampling.pools import (
    FREQUENCY,
    IN_PROMPT,
    IS_ADJUSTED,
    IS_CONSTRAINED,
    IS_STOP,
    MIN_LENGTH,
    NUM_INTEGERS,
    NUM_REALS,
    PRESENCE,
    REPETITION,
    SamplingBatchInfo,
)

_LANES_PER_PROGRAM = 1024
_NUM_WARPS = 4


class _Path(NamedTuple):
    """The way to a row of logits. The first draft and parent are those of its request."""

    drafts: Pointer
    first_draft: Scalar
    parents: Pointer
    first_parent: Scalar
    row: Scalar


def edit_logits(
    logits: torch.Tensor,
    info: SamplingBatchInfo,
    drafts: torch.Tensor | None,
    first_row: int,
    parents: torch.Tensor | None,
) -> Edits:
    """The edits that process `logits`. The arguments are those of `process_logits`, checked."""
    adjusted = Features.ADJUSTED in info.features
    constrained = Features.CONSTRAINED in info.features
    batch, rows, vocab = logits.shape
    if not adjusted or first_row + rows == 1:
        drafts = None
        parents = None
    pools = info.pools
    num_lanes = count_lanes(vocab)
    marks = logits.new_empty(
        batch * rows, num_lanes, dtype=torch.int16 if constrained else torch.int8
    )
    patches = logits.new_empty(batch * rows, num_lanes, LANE.value, dtype=torch.float32)
    launch(
        _edit_kernel,
        (batch * rows, triton.cdiv(num_lanes, _LANES_PER_PROGRAM)),
        **logits_operands(logits),
        num_lanes=num_lanes,
        marks=marks,
        patches=patches,
        scratch=torch.empty_like(marks, dtype=torch.int32) if adjusted else None,
        first_row=first_row,
        drafts=drafts,
        draft_stride=0 if drafts is None else drafts.stride(0),
        parents=parents,
        parent_stride=0 if parents is None else parents.stride(0),
        slots=info.slots,
        lengths=pools.lengths,
        reals=pools.reals,
        integers=pools.integers,
        lane_table=pools.adjusted_lanes if adjusted else None,
        bias_table=pools.bias if adjusted else None,
        count_table=pools.output_counts if adjusted else None,
        flag_table=pools.token_flags if adjusted else None,
        bitmask=pools.bitmask.view(torch.uint8) if constrained else None,
        mask_rows=pools.max_rows,
        LANES=_LANES_PER_PROGRAM,
        THREADS=32 * _NUM_WARPS,
        num_warps=_NUM_WARPS,
    )
    return Edits(marks, patches)


@triton.jit(
    do_not_specialize=["rows", "first_row", "draft_stride", "parent_stride", "mask_rows"],
    do_not_specialize_on_alignment=["slots", "drafts", "parents"],
)
def _edit_kernel(
    logits: Pointer,
    request_stride: Scalar,
    row_stride: Scalar,
    rows: Scalar,
    vocab: Scalar,
    num_lanes: Scalar,
    marks: Pointer,
    patches: Pointer,
    scratch: Pointer,
    first_row: Scalar,
    drafts: Pointer,
    draft_stride: Scalar,
    parents: Pointer,
    parent_stride: Scalar,
    slots: Pointer,
    lengths: Pointer,
    reals: Pointer,
    integers: Pointer,
    lane_table: Pointer,
    bias_table: Pointer,
    count_table: Pointer,
    flag_table: Pointer,
    bitmask: Pointer,
    mask_rows: Scalar,
    LANES: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program marks a range of a row's lanes, lists those to patch, and patches them."""
    await_inputs(PDL)
    index = tl.program_id(0).to(tl.int64)
    request = (tl.program_id(0) // rows).to(tl.int64)
    row = tl.program_id(0) % rows
    slot = tl.load(slots + request).to(tl.int64)
    options = integers + slot * NUM_INTEGERS
    first_lane = tl.program_id(1) * LANES
    lanes = first_lane + tl.arange(0, LANES)
    inside = lanes < num_lanes

    mark = tl.zeros([LANES], tl.int32)
    if bitmask is not None:
        row_mask = bitmask + (slot * mask_rows + first_row + row) * num_lanes
        constrained = only_if(tl.load(options + IS_CONSTRAINED) != 0, inside)
        allowed = tl.load(row_mask + lanes, mask=constrained, other=0xFF).to(tl.int32)
        mark = (allowed ^ 0xFF) << 1
    if lane_table is not None:
        path = _Path(
            drafts, request * draft_stride, parents, request * parent_stride, first_row + row
        )
        adjusted = tl.load(lane_table + slot * num_lanes + lanes, mask=inside, other=0)
        adjusted, depth = _add_path(adjusted.to(tl.int32), lanes, path, LANE)
        # The tables of a slot without adjustments still hold an earlier request's.
        is_patched = only_if(tl.load(options + IS_ADJUSTED) != 0, inside & (adjusted != 0))
        mark |= tl.where(is_patched, IS_PATCHED, 0)
    tl.store(marks + index * num_lanes + lanes, mark, mask=inside)

    if lane_table is not None:
        listed = scratch + index * num_lanes + first_lane
        num_listed = tl.sum(is_patched.to(tl.int32))
        if num_listed > 0:
            tl.store(listed + tl.cumsum(is_patched.to(tl.int32), 0) - 1, lanes, mask=is_patched)
            tl.debug_barrier()
        row_logits = row_pointer(logits, request_stride, row_stride, rows, tl.program_id(0))
        too_short = tl.load(lengths + slot) + depth < tl.load(options + MIN_LENGTH)
        for first in range(0, num_listed, THREADS):
            entries = first + tl.arange(0, THREADS)
            lane = tl.load(listed + entries, mask=entries < num_listed, other=num_lanes)
            ids = lane[:, None] * LANE + tl.arange(0, LANE)[None, :]
            in_vocab = ids < vocab
            values = load_logits(row_logits, ids, vocab)
            values += tl.load(bias_table + slot * vocab + ids, mask=in_vocab, other=0.0)
            flags = tl.load(flag_table + slot * vocab + ids, mask=in_vocab, other=0)
            counts = tl.load(count_table + slot * vocab + ids, mask=in_vocab, other=0)
            counts, _depth = _add_path(counts, ids, path, 1)
            values = _penalise(values, counts, (flags & IN_PROMPT) != 0, reals + slot * NUM_REALS)
            values = tl.where(only_if(too_short, (flags & IS_STOP) != 0), -float("inf"), values)
            values = tl.where(in_vocab, values, -float("inf"))
            tl.store(patches + index * num_lanes * LANE + ids, values, (lane < num_lanes)[:, None])


@triton.jit
def _add_path(counts: Tile, bins: Tile, path: _Path, BIN: tl.constexpr) -> tuple[Tile, Scalar]:
    """Count the drafts that lead to a row, in `bins` of `BIN` ids. Gives the row's depth too."""
    depth = 0
    if path.drafts is not None:
        row = path.row
        while row > 0:
            counts += (bins == tl.load(path.drafts + path.first_draft + row - 1) // BIN).to(
                tl.int32
            )
            if path.parents is None:
                row -= 1
            else:
                row, _is_valid = load_parent_row(path.parents + path.first_parent, row)
            depth += 1
    return counts, depth


@triton.jit
def _penalise(values: Tile, counts: Tile, in_prompt: Tile, options: Pointer) -> Tile:
    repetition = tl.load(options + REPETITION)
    presence = tl.load(options + PRESENCE)
    frequency = tl.load(options + FREQUENCY)
    penalised = tl.where(values > 0, values / repetition, values * repetition)
    values = tl.where((counts > 0) | in_prompt, penalised, values)
    return values - (counts * frequency + tl.where(counts > 0, presence, 0.0))
