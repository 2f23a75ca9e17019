"""Logits processing before the temperature: bias, penalties, min_tokens and grammar masks."""

import math

import torch
import triton
import triton.language as tl

from specframe_kernels.checks import INTEGERS, check_tensor
from specframe_kernels.launch import Pointer, Scalar, await_inputs, launch, uses_triton
from specframe_kernels.sampling.ancestors import path_mask_reference
from specframe_kernels.sampling.blocks import logits_operands, row_pointer
from specframe_kernels.sampling.edit_kernel import edit_logits
from specframe_kernels.sampling.edits import LANE, NO_EDITS, Edits, RowSource, load_lanes
from specframe_kernels.sampling.options import Features
from specframe_kernels.sampling.pools import (
    FREQUENCY,
    IN_PROMPT,
    IS_ADJUSTED,
    IS_CONSTRAINED,
    IS_STOP,
    MIN_LENGTH,
    PRESENCE,
    REPETITION,
    SamplingBatchInfo,
)

_LANES_PER_PROGRAM = 512


def process_logits(
    logits: torch.Tensor,
    info: SamplingBatchInfo,
    drafts: torch.Tensor | None = None,
    *,
    first_row: int = 0,
    parents: torch.Tensor | None = None,
) -> torch.Tensor:
    """[B, R, V] logits after bias, penalties and masks; `logits` itself if the batch has none.

    Row r follows the request's tokens and its first `first_row + r` drafts. With `parents` they
    form a tree, as in `verify_tree`, and a row follows its own node and that node's ancestors.
    """
    logits, edits = process_lazily(logits, info, drafts, first_row, parents)
    if edits is NO_EDITS:
        return logits
    batch, rows, vocab = logits.shape
    processed = torch.empty(logits.shape, dtype=torch.float32, device=logits.device)
    launch(
        _apply_edits_kernel,
        (batch * rows, triton.cdiv(vocab, _LANES_PER_PROGRAM * LANE.value)),
        **logits_operands(logits),
        **edits._asdict(),
        processed=processed,
        LANES=_LANES_PER_PROGRAM,
    )
    return processed


def process_lazily(
    logits: torch.Tensor,
    info: SamplingBatchInfo,
    drafts: torch.Tensor | None,
    first_row: int,
    parents: torch.Tensor | None,
) -> tuple[torch.Tensor, Edits]:
    """`process_logits` as logits and the edits still to apply. The reference leaves none."""
    info.check_logits(logits)
    if first_row < 0:
        raise ValueError(f"first_row must be at least 0, got {first_row}")
    batch, rows, _ = logits.shape
    adjusted = Features.ADJUSTED in info.features
    constrained = Features.CONSTRAINED in info.features
    drafts_read = first_row + rows - 1
    if drafts is not None:
        check_tensor("drafts", drafts, [batch, drafts_read], INTEGERS, logits.device)
    elif adjusted and drafts_read:
        raise ValueError(f"penalties need the {drafts_read} drafts before the last row of logits")
    if parents is not None:
        check_tensor("parents", parents, [batch, drafts_read], INTEGERS, logits.device)
    if constrained and drafts_read >= info.pools.max_rows:
        raise ValueError(
            f"the bitmask has {info.pools.max_rows} rows; {drafts_read + 1} are needed"
        )
    if not (adjusted or constrained):
        return logits, NO_EDITS
    if not uses_triton(logits):
        return _process_reference(logits, info, drafts, first_row, parents), NO_EDITS
    return logits, edit_logits(logits, info, drafts, first_row, parents)


def _process_reference(
    logits: torch.Tensor,
    info: SamplingBatchInfo,
    drafts: torch.Tensor | None,
    first_row: int,
    parents: torch.Tensor | None,
) -> torch.Tensor:
    pools = info.pools
    slots = info.slots
    _, rows, vocab = logits.shape
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    ids = torch.arange(vocab, device=logits.device)
    if Features.ADJUSTED in info.features:
        counts = pools.output_counts[slots, None]  # [B, 1, V]
        if drafts is not None and parents is not None:
            known = drafts.long().clamp(0, vocab - 1)[:, None]  # [B, 1, N]
            on_path = path_mask_reference(parents)[:, first_row:] & (known == drafts[:, None])
            counts = counts.repeat(1, rows, 1)
            counts.scatter_add_(2, known.expand_as(on_path), on_path.int())
        elif drafts is not None:
            counts = torch.cat([counts, drafts[..., None] == ids], dim=1).cumsum(1)[:, first_row:]
        flags = pools.token_flags[slots, None]
        adjusted = logits + pools.bias[slots, None]
        repetition = info.real(REPETITION)
        penalised = torch.where(adjusted > 0, adjusted / repetition, adjusted * repetition)
        adjusted = torch.where((counts > 0) | (flags & IN_PROMPT.value > 0), penalised, adjusted)
        adjusted = adjusted - (counts * info.real(FREQUENCY) + (counts > 0) * info.real(PRESENCE))
        too_short = info.positions(first_row, rows, parents) < info.integer(MIN_LENGTH)
        adjusted = adjusted.masked_fill(too_short & (flags & IS_STOP.value > 0), -math.inf)
        logits = torch.where(info.integer(IS_ADJUSTED) > 0, adjusted, logits)
    if Features.CONSTRAINED in info.features:
        words = pools.bitmask[slots, first_row : first_row + rows]
        forbidden = (words[..., ids // 32] >> (ids % 32)) & 1 == 0
        logits = logits.masked_fill(forbidden & (info.integer(IS_CONSTRAINED) > 0), -math.inf)
    return logits


@triton.jit(do_not_specialize=["rows"])
def _apply_edits_kernel(
    logits: Pointer,
    request_stride: Scalar,
    row_stride: Scalar,
    rows: Scalar,
    vocab: Scalar,
    marks: Pointer,
    patches: Pointer,
    processed: Pointer,
    LANES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    index = tl.program_id(0)
    lanes = tl.program_id(1) * LANES + tl.arange(0, LANES)
    row_logits = row_pointer(logits, request_stride, row_stride, rows, index)
    values = load_lanes(RowSource(row_logits, vocab, marks, patches, index), lanes)
    ids = lanes[:, None] * LANE + tl.arange(0, LANE)[None, :]
    tl.store(processed + index.to(tl.int64) * vocab + ids, values, mask=ids < vocab)
