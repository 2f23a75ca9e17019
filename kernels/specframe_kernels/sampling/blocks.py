"""Block summaries: one pass over the logits gives each block of 256 ids its maximum and mass.

Sampling, filters and logprobs work from these summaries, and reread only the blocks that matter.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from specframe_kernels.launch import Pointer, Scalar, Tile, await_inputs, launch
from specframe_kernels.sampling.edits import LANE, NO_EDITS, Edits, RowSource, load_lanes
from specframe_kernels.sampling.pools import NUM_REALS, TEMPERATURE, SamplingBatchInfo

BLOCK = tl.constexpr(256)
LOWEST = tl.constexpr(-3.4028234663852886e38)  # the least finite float32
LOG2_E = tl.constexpr(1.4426950408889634)

# On an H100 at batch 256, 8 to 32 blocks on 2 to 8 warps were all within 2% of each other.
_BLOCKS_PER_PROGRAM = 16
_NUM_WARPS = 4


def padded_blocks(vocab: int) -> int:
    """Entries in a row of summaries: a power of two, so that one tile holds the row."""
    return max(triton.next_power_of_2(triton.cdiv(vocab, BLOCK.value)), _BLOCKS_PER_PROGRAM)


def logits_operands(logits: torch.Tensor) -> dict[str, Any]:
    """The arguments with which a kernel finds a row of [B, R, V] logits, by `row_pointer`."""
    return {
        "logits": logits,
        "request_stride": logits.stride(0),
        "row_stride": logits.stride(1),
        "rows": logits.shape[1],
        "vocab": logits.shape[2],
    }


def summarise_blocks(
    logits: torch.Tensor,
    info: SamplingBatchInfo | None,
    edits: Edits = NO_EDITS,
    *,
    with_masses: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Maxima and masses, each [B * R, padded_blocks]. A NaN logit gives a maximum of +inf.

    A mass is the sum of exp((logit - the block's maximum) / temperature), at temperature 1
    without `info`.
    """
    batch, rows, vocab = logits.shape
    width = padded_blocks(vocab)
    maxima = torch.empty(batch * rows, width, dtype=torch.float32, device=logits.device)
    masses = torch.empty_like(maxima) if with_masses else None
    programs_per_row = triton.cdiv(vocab, BLOCK.value * _BLOCKS_PER_PROGRAM)
    launch(
        _summarise_kernel,
        (batch * rows * programs_per_row,),
        **logits_operands(logits),
        **edits._asdict(),
        maxima=maxima,
        masses=masses,
        slots=info.slots if info is not None and with_masses else None,
        reals=info.pools.reals if info is not None and with_masses else None,
        PROGRAMS_PER_ROW=programs_per_row,
        BLOCKS=_BLOCKS_PER_PROGRAM,
        WIDTH=width,
        num_warps=_NUM_WARPS,
    )
    return maxima, masses


@triton.jit
def row_pointer(
    logits: Pointer, request_stride: Scalar, row_stride: Scalar, rows: Scalar, row: Scalar
) -> Pointer:
    """The start of row `row` of [B, R, V] logits, counting rows through the whole batch."""
    return (
        logits
        + (row // rows).to(tl.int64) * request_stride
        + (row % rows).to(tl.int64) * row_stride
    )


@triton.jit
def load_summary(
    summary: Pointer, row: Scalar, vocab: Scalar, padding: tl.constexpr, WIDTH: tl.constexpr
) -> Tile:
    blocks = tl.arange(0, WIDTH)
    # A load without a mask is vectorised; what it reads past the last block is dropped.
    values = tl.load(summary + row.to(tl.int64) * WIDTH + blocks)
    return tl.where(blocks * BLOCK < vocab, values, padding)


@triton.jit
def inverse_temperature(reals: Pointer, slot: Scalar) -> Scalar:
    """1 / temperature, and 1 for a greedy request."""
    temperature = tl.load(reals + slot * NUM_REALS + TEMPERATURE)
    return 1.0 / tl.where(temperature > 0, temperature, 1.0)


@triton.jit
def relative_mass(values: Tile, reference: Tile, scale: Scalar) -> Tile:
    return tl.exp2((values - reference) * (scale * LOG2_E))


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["slots"])
def _summarise_kernel(
    logits: Pointer,
    request_stride: Scalar,
    row_stride: Scalar,
    rows: Scalar,
    vocab: Scalar,
    marks: Pointer,
    patches: Pointer,
    maxima: Pointer,
    masses: Pointer,
    slots: Pointer,
    reals: Pointer,
    PROGRAMS_PER_ROW: tl.constexpr,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0) // PROGRAMS_PER_ROW
    first_block = (tl.program_id(0) % PROGRAMS_PER_ROW) * BLOCKS
    row_logits = row_pointer(logits, request_stride, row_stride, rows, row)
    # Cut into quarters, a block lies in 8 threads and not in 32: most of a reduction is then
    # arithmetic in registers, not shuffles.
    entries = tl.arange(0, 4 * BLOCKS * 8)
    quarter = entries // (BLOCKS * 8)
    lanes = ((first_block + entries // 8 % BLOCKS) * 4 + quarter) * 8 + entries % 8
    await_inputs(PDL)
    values = load_lanes(RowSource(row_logits, vocab, marks, patches, row), lanes)
    values = tl.reshape(values, [4, BLOCKS, 8 * LANE])
    scale = 1.0
    if slots is not None:
        scale = inverse_temperature(reals, tl.load(slots + row // rows))
    values = tl.where(values == values, values, float("inf"))
    peaks = tl.max(tl.max(values, axis=0), axis=1)
    offsets = row.to(tl.int64) * WIDTH + first_block + tl.arange(0, BLOCKS)
    tl.store(maxima + offsets, peaks)
    if masses is not None:
        weights = relative_mass(values, tl.maximum(peaks, LOWEST)[None, :, None], scale)
        tl.store(masses + offsets, tl.sum(tl.sum(weights, axis=0), axis=1))
