"""Processed logits as the raw ones and a few edits, which kernels apply as they load.

A float32 copy would cost more than the rest of sampling, while bias and penalties change few ids.
Edits go by lanes of 8 neighbouring ids: one thread's load, and one byte of a grammar's bitmask.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from specframe_kernels.launch import Pointer, Scalar, Tile

LANE = tl.constexpr(8)
IS_PATCHED = tl.constexpr(1)


class Edits(NamedTuple):
    """A lane with `IS_PATCHED` in its mark has its logits in `patches`. Bit 1 + i forbids its id i.

    Without a grammar the marks have 8 bits, and so kernels are compiled without that test.
    """

    marks: torch.Tensor | None = None  # [B * R, lanes] int16 or int8
    patches: torch.Tensor | None = None  # [B * R, lanes, 8] float32, written only where marked


NO_EDITS = Edits()


class RowSource(NamedTuple):
    """Where a kernel reads one row's processed logits. `marks` is None without edits."""

    logits: Pointer  # the row's raw ones
    vocab: Scalar
    marks: Pointer
    patches: Pointer
    row: Scalar  # its index in `marks` and `patches`


def count_lanes(vocab: int) -> int:
    """Lanes in a row: as many as the bytes in the 32-bit words of its bitmask."""
    return triton.cdiv(vocab, 32) * 4


@triton.jit
def load_logits(row_logits: Pointer, ids: Tile, vocab: Scalar) -> Tile:
    return tl.load(row_logits + ids, mask=ids < vocab, other=-float("inf")).to(tl.float32)


@triton.jit
def load_processed(source: RowSource, ids: Tile) -> Tile:
    return _load_edited(source, ids, ids // LANE)


@triton.jit
def load_lanes(source: RowSource, lanes: Tile) -> Tile:
    """Processed logits as [lanes, 8]. It reads a mark once, where `load_processed` does 8 times."""
    lanes = lanes[:, None]
    return _load_edited(source, lanes * LANE + tl.arange(0, LANE)[None, :], lanes)


@triton.jit
def _load_edited(source: RowSource, ids: Tile, lanes: Tile) -> Tile:
    vocab = source.vocab
    values = load_logits(source.logits, ids, vocab)
    if source.marks is not None:
        first_lane = source.row.to(tl.int64) * (tl.cdiv(vocab, 32) * 4)
        # Marks read as vectors would have to pass through shared memory to their lanes' threads.
        pointers = tl.max_contiguous(source.marks + first_lane + lanes, [1] * len(lanes.shape))
        marks = tl.load(pointers, mask=lanes * LANE < vocab, other=0).to(tl.int32)
        patches = source.patches + first_lane * LANE
        values = tl.load(patches + ids, mask=(marks & IS_PATCHED) != 0, other=values)
        if source.marks.dtype.element_ty == tl.int16:
            values = tl.where((marks & (2 << (ids & (LANE - 1)))) != 0, -float("inf"), values)
    return values
