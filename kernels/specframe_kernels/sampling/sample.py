"""Token sampling, as a pure function of (processed logits, seed, position).

Two-level Gumbel-max picks the block with the greatest log-sum-exp plus noise, then the id within
it with the greatest logit plus noise. It is exact, and needs about 750 random numbers a row.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from specframe_kernels.launch import Pointer, Scalar, await_inputs, launch, uses_triton
from specframe_kernels.sampling.ancestors import row_depth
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
from specframe_kernels.sampling.filtered_pick import pick_filtered
from specframe_kernels.sampling.filters import (
    FilteredRow,
    bracket_cutoff,
    filter_launch_options,
    filter_scratch,
    has_filters,
    scale_and_filter_reference,
)
from specframe_kernels.sampling.noise import DRAFT_STREAM, TARGET_STREAM, gumbel, gumbel_reference
from specframe_kernels.sampling.options import Features
from specframe_kernels.sampling.pools import (
    NUM_INTEGERS,
    NUM_REALS,
    SEED,
    TEMPERATURE,
    SamplingBatchInfo,
)
from specframe_kernels.sampling.processing import process_lazily

_NUM_WARPS = 4


class Samples(NamedTuple):
    tokens: torch.Tensor  # [B, R] int32, always within the vocabulary
    failed: torch.Tensor  # [B, R] bool: the row held NaN or +inf, or allowed no id; its token is 0


def sample_tokens(
    logits: torch.Tensor,
    info: SamplingBatchInfo,
    drafts: torch.Tensor | None = None,
    *,
    first_row: int = 0,
    independent: bool = False,
    parents: torch.Tensor | None = None,
) -> Samples:
    """Sample each row of raw `logits` [B, R, V] under its request's options.

    Row r gives the token at position `length + first_row + r`, after that many of `drafts`
    [B, first_row + R - 1]. `independent` takes noise that the target never uses, as the drafts for
    `verify_rejection` must. With `parents` the drafts form a tree, as in `verify_tree`, and a row
    follows its own node and that node's ancestors.
    """
    logits, edits = process_lazily(logits, info, drafts, first_row, parents)
    stream = (DRAFT_STREAM if independent else TARGET_STREAM).value
    if not uses_triton(logits):
        return _sample_reference(logits, info, first_row, parents, stream)

    batch, rows, vocab = logits.shape
    pools = info.pools
    maxima, masses = summarise_blocks(
        logits, info, edits, with_masses=Features.RANDOM in info.features
    )
    scratch = filter_scratch(maxima, info)
    options = {"num_warps": _NUM_WARPS} if scratch is None else filter_launch_options(vocab)
    tokens = torch.empty(batch, rows, dtype=torch.int32, device=logits.device)
    failed = torch.empty_like(tokens, dtype=torch.bool)
    launch(
        _sample_kernel,
        (batch * rows,),
        **logits_operands(logits),
        **edits._asdict(),
        block_maxima=maxima,
        block_masses=masses,
        scratch=scratch,
        slots=info.slots,
        lengths=pools.lengths,
        reals=pools.reals,
        integers=pools.integers,
        first_row=first_row,
        parents=parents if masses is not None else None,
        parent_stride=0 if parents is None else parents.stride(0),
        tokens=tokens,
        failures=failed,
        STREAM=stream,
        WIDTH=maxima.shape[1],
        **options,
    )
    return Samples(tokens, failed)


def _sample_reference(
    logits: torch.Tensor,
    info: SamplingBatchInfo,
    first_row: int,
    parents: torch.Tensor | None,
    stream: int,
) -> Samples:
    peaks, tokens = logits.max(-1)
    failed = ~peaks.isfinite()
    if Features.RANDOM in info.features:
        scaled, _ = scale_and_filter_reference(logits, info)
        size = BLOCK.value
        blocks = F.pad(scaled, (0, -scaled.shape[-1] % size), value=-math.inf)
        blocks = blocks.unflatten(-1, (-1, size))  # [B, R, blocks, 256]
        seeds = info.integer(SEED)
        positions = info.positions(first_row, logits.shape[1], parents)
        block_noise = gumbel_reference(seeds, positions, stream, blocks.shape[2])
        block = (blocks.logsumexp(-1) + block_noise).argmax(-1)
        chosen = blocks.take_along_dim(block[..., None, None], dim=2)[:, :, 0]
        within = (chosen + gumbel_reference(seeds, positions, stream + 1, size)).argmax(-1)
        tokens = torch.where(info.real(TEMPERATURE)[..., 0] > 0, block * size + within, tokens)
    return Samples(tokens.masked_fill(failed, 0).int(), failed)


@triton.jit(
    do_not_specialize=["rows", "first_row", "parent_stride"],
    do_not_specialize_on_alignment=["slots", "parents"],
)
def _sample_kernel(
    logits: Pointer,
    request_stride: Scalar,
    row_stride: Scalar,
    rows: Scalar,
    vocab: Scalar,
    marks: Pointer,
    patches: Pointer,
    block_maxima: Pointer,
    block_masses: Pointer,
    scratch: Pointer,
    slots: Pointer,
    lengths: Pointer,
    reals: Pointer,
    integers: Pointer,
    first_row: Scalar,
    parents: Pointer,
    parent_stride: Scalar,
    tokens: Pointer,
    failures: Pointer,
    STREAM: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row_logits = row_pointer(logits, request_stride, row_stride, rows, index)
    source = RowSource(row_logits, vocab, marks, patches, index)
    within = tl.arange(0, BLOCK)
    if block_masses is not None:
        # The noise needs no logits, so it is made while the pass over them still runs.
        slot = tl.load(slots + index // rows)
        seed = tl.load(integers + slot * NUM_INTEGERS + SEED)
        depth = first_row + index % rows
        if parents is not None:
            depth = row_depth(parents + (index // rows).to(tl.int64) * parent_stride, depth)
        position = tl.load(lengths + slot) + depth
        is_random = tl.load(reals + slot * NUM_REALS + TEMPERATURE) > 0
        scale = inverse_temperature(reals, slot)
        block_noise = gumbel(seed, position, STREAM, tl.arange(0, WIDTH))
        id_noise = gumbel(seed, position, STREAM + 1, within)
    await_inputs(PDL)

    maxima = load_summary(block_maxima, index, vocab, -float("inf"), WIDTH)
    if block_masses is None:
        peak, block = tl.max(maxima, axis=0, return_indices=True)
        failed = tl.abs(peak) == float("inf")
        scores = load_processed(source, block * BLOCK + within)
        scores = tl.where(failed, 0.0, scores)
    else:
        masses = load_summary(block_masses, index, vocab, 0.0, WIDTH)
        peak = tl.max(maxima)
        failed = tl.abs(peak) == float("inf")
        is_random &= ~failed
        block_scores = (maxima - peak) * scale + tl.log(masses) + block_noise
        block = tl.argmax(tl.where(is_random, block_scores, maxima), axis=0)
        cutoff = -float("inf")
        if scratch is not None:  # noqa: SIM102 (decided at compile time, unlike the next)
            if has_filters(reals, integers, slot) & ~failed:
                row = FilteredRow(source, scratch + index.to(tl.int64) * WIDTH, maxima, peak, scale)
                masses *= relative_mass(maxima, peak, scale)
                bracket = bracket_cutoff(row, masses, reals, integers, slot)
                block, cutoff = pick_filtered(
                    row, bracket, tl.sum(masses), block_scores, block_noise, id_noise
                )
        values = load_processed(source, block * BLOCK + within)
        scores = tl.where(is_random, (values - peak) * scale + id_noise, values)
        scores = tl.where(values >= cutoff, scores, -float("inf"))
    token = block * BLOCK + tl.argmax(scores, axis=0)
    tl.store(tokens + index, tl.where(failed, 0, token))
    tl.store(failures + index, failed)
