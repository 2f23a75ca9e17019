"""The processed distribution of each row, for the rejection and threshold rules."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from specframe_kernels.launch import Pointer, Scalar, await_inputs, launch, uses_triton
from specframe_kernels.sampling.blocks import (
    BLOCK,
    inverse_temperature,
    load_summary,
    logits_operands,
    relative_mass,
    row_pointer,
    summarise_blocks,
)
from specframe_kernels.sampling.edits import RowSource, load_processed
from specframe_kernels.sampling.filters import (
    FilteredRow,
    bracket_cutoff,
    filter_launch_options,
    filter_scratch,
    has_filters,
    mass_from,
    scale_and_filter_reference,
    top_p_cutoff,
)
from specframe_kernels.sampling.pools import NUM_REALS, TEMPERATURE, SamplingBatchInfo
from specframe_kernels.sampling.processing import process_lazily

_IDS_PER_PROGRAM = 4096


def token_probabilities(
    logits: torch.Tensor,
    info: SamplingBatchInfo,
    drafts: torch.Tensor | None = None,
    *,
    first_row: int = 0,
) -> torch.Tensor:
    """The distribution [B, R, V] that `sample_tokens` draws from, given the same arguments.

    float32, or float64 for float64 logits. A greedy row is one-hot and a failed row is all zero.
    """
    logits, edits = process_lazily(logits, info, drafts, first_row, parents=None)
    if not uses_triton(logits):
        scaled, failed = scale_and_filter_reference(logits, info)
        greedy = F.one_hot(logits.argmax(-1), logits.shape[-1])
        probabilities = torch.where(info.real(TEMPERATURE) > 0, scaled.softmax(-1), greedy)
        return probabilities.masked_fill(failed[..., None], 0)

    batch, rows, vocab = logits.shape
    pools = info.pools
    maxima, masses = summarise_blocks(logits, info, edits, with_masses=True)
    # Per row: maximum, cutoff and 1 / the mass kept; and the only id allowed, or -1.
    terms = torch.empty(batch * rows, 3, dtype=torch.float32, device=logits.device)
    only_ids = torch.empty(batch * rows, dtype=torch.int32, device=logits.device)
    probabilities = torch.empty(logits.shape, dtype=torch.float32, device=logits.device)
    shared: dict[str, Any] = {
        **logits_operands(logits),
        **edits._asdict(),
        "terms": terms,
        "only_ids": only_ids,
        "slots": info.slots,
        "reals": pools.reals,
    }
    launch(
        _normalise_kernel,
        (batch * rows,),
        **shared,
        integers=pools.integers,
        block_maxima=maxima,
        block_masses=masses,
        scratch=filter_scratch(maxima, info),
        WIDTH=maxima.shape[1],
        **filter_launch_options(vocab),
    )
    launch(
        _probabilities_kernel,
        (batch * rows, triton.cdiv(vocab, _IDS_PER_PROGRAM)),
        **shared,
        probabilities=probabilities,
        IDS=_IDS_PER_PROGRAM,
    )
    return probabilities


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["slots"])
def _normalise_kernel(
    logits: Pointer,
    request_stride: Scalar,
    row_stride: Scalar,
    rows: Scalar,
    vocab: Scalar,
    marks: Pointer,
    patches: Pointer,
    terms: Pointer,
    only_ids: Pointer,
    slots: Pointer,
    reals: Pointer,
    integers: Pointer,
    block_maxima: Pointer,
    block_masses: Pointer,
    scratch: Pointer,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    index = tl.program_id(0)
    row_logits = row_pointer(logits, request_stride, row_stride, rows, index)
    source = RowSource(row_logits, vocab, marks, patches, index)
    slot = tl.load(slots + index // rows)
    scale = inverse_temperature(reals, slot)
    maxima = load_summary(block_maxima, index, vocab, -float("inf"), WIDTH)
    peak, block = tl.max(maxima, axis=0, return_indices=True)
    masses = load_summary(block_masses, index, vocab, 0.0, WIDTH)
    masses *= relative_mass(maxima, peak, scale)
    kept = tl.sum(masses)
    cutoff = -float("inf")
    only_id = -1
    if tl.abs(peak) == float("inf"):
        only_id = tl.cast(vocab, tl.int32)  # no id equals it, so the row comes out all zero
    elif tl.load(reals + slot * NUM_REALS + TEMPERATURE) == 0:
        ids = block * BLOCK + tl.arange(0, BLOCK)
        only_id = block * BLOCK + tl.argmax(load_processed(source, ids), axis=0)
    elif scratch is not None:  # noqa: SIM102 (decided at compile time, unlike the next)
        if has_filters(reals, integers, slot):
            row = FilteredRow(source, scratch + index.to(tl.int64) * WIDTH, maxima, peak, scale)
            low, high, goal, _total = bracket_cutoff(row, masses, reals, integers, slot)
            cutoff = top_p_cutoff(row, low, high, goal)
            kept = mass_from(row, cutoff)
    tl.store(terms + index * 3, peak)
    tl.store(terms + index * 3 + 1, cutoff)
    tl.store(terms + index * 3 + 2, 1.0 / kept)
    tl.store(only_ids + index, only_id)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["slots"])
def _probabilities_kernel(
    logits: Pointer,
    request_stride: Scalar,
    row_stride: Scalar,
    rows: Scalar,
    vocab: Scalar,
    marks: Pointer,
    patches: Pointer,
    terms: Pointer,
    only_ids: Pointer,
    slots: Pointer,
    reals: Pointer,
    probabilities: Pointer,
    IDS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    index = tl.program_id(0)
    ids = tl.program_id(1) * IDS + tl.arange(0, IDS)
    row_logits = row_pointer(logits, request_stride, row_stride, rows, index)
    values = load_processed(RowSource(row_logits, vocab, marks, patches, index), ids)
    scale = inverse_temperature(reals, tl.load(slots + index // rows))
    probs = relative_mass(values, tl.load(terms + index * 3), scale)
    probs *= tl.load(terms + index * 3 + 2)
    probs = tl.where(values >= tl.load(terms + index * 3 + 1), probs, 0.0)
    only_id = tl.load(only_ids + index)
    probs = tl.where(only_id < 0, probs, (ids == only_id).to(tl.float32))
    tl.store(probabilities + index.to(tl.int64) * vocab + ids, probs, mask=ids < vocab)
