"""Scoring a node's possible children from the draft model's logits.

The target will sample this position by two-level Gumbel-max, with noise that is already known. So
an id's value is its block's noisy log-sum-exp, less the distance from its noisy logit to the best
in its block, and the id that would be sampled has the greatest value. For a greedy request the
value is the logit: sharpening it gave shorter accepted paths. A child's log-probability is the
log-softmax of the values.
"""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from specframe_kernels.decoder.draft_vocab import expand_draft_logits
from specframe_kernels.launch import Pointer, Scalar, Tile, await_inputs, launch
from specframe_kernels.sampling.blocks import (
    BLOCK,
    LOWEST,
    inverse_temperature,
    relative_mass,
    row_pointer,
)
from specframe_kernels.sampling.edits import load_logits
from specframe_kernels.sampling.noise import TARGET_STREAM, gumbel, gumbel_reference
from specframe_kernels.sampling.options import Features
from specframe_kernels.sampling.pools import (
    NUM_INTEGERS,
    NUM_REALS,
    SEED,
    TEMPERATURE,
    SamplingBatchInfo,
)
from specframe_kernels.sampling.processing import process_logits
from specframe_kernels.sampling.sample import sample_tokens
from specframe_kernels.tree.state import NUM_CHILDREN, TreeState

_INT32_MAX = tl.constexpr(2**31 - 1)


@dataclass(frozen=True, kw_only=True)
class LevelLogits:
    """The logits of one level's rows, after bias, penalties and `min_tokens`."""

    logits: torch.Tensor  # [B, rows, columns]
    target_ids: torch.Tensor | None  # [columns] or [B, columns] int64; None if a column is its id
    sampled: torch.Tensor | None  # [B, rows] from `sample_tokens`; None if the batch is greedy


@dataclass(frozen=True, kw_only=True)
class Shortlist:
    """The best children within each chunk of a row's columns."""

    tokens: torch.Tensor  # [B, rows, chunks, 8] int32
    values: torch.Tensor  # [B, rows, chunks, 8] float32, best first; +inf if the chunk holds NaN
    masses: torch.Tensor  # [B, rows, chunks] float32: the sum of exp(value - the chunk's best)


def process_level(
    tree: TreeState,
    logits: torch.Tensor,
    info: SamplingBatchInfo,
    level: int,
    target_ids: torch.Tensor | None,
) -> LevelLogits:
    """Apply each request's options, other than its grammar, along each row's ancestors."""
    vocab = info.pools.vocab_size
    features = info.features & ~Features.CONSTRAINED
    if target_ids is None:
        logits = logits[..., :vocab]
    if features == Features.GREEDY:
        return LevelLogits(logits=logits, target_ids=target_ids, sampled=None)

    # The noise and the penalty tables are laid out by target id.
    if target_ids is not None:
        expanded = expand_draft_logits(logits.flatten(0, 1), target_ids, vocab)
        logits = expanded.unflatten(0, logits.shape[:2])
    elif logits.shape[-1] < vocab:
        logits = F.pad(logits, (0, vocab - logits.shape[-1]), value=-math.inf)
    rows = tree.rows_at(level)
    drafts = tree.tokens[:, : rows[-1]]
    parents = tree.parents[:, : rows[-1]]
    info = replace(info, features=features)
    logits = process_logits(logits, info, drafts, first_row=rows[0], parents=parents)
    sampled = None
    if Features.RANDOM in features:
        info = replace(info, features=features & ~Features.ADJUSTED)
        sampled = sample_tokens(logits, info, first_row=rows[0], parents=parents).tokens
    return LevelLogits(logits=logits, target_ids=None, sampled=sampled)


def best_children_reference(
    processed: LevelLogits, info: SamplingBatchInfo, level: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's children and their log-probabilities, both [B, rows, 8] and best first."""
    values = processed.logits.to(torch.promote_types(processed.logits.dtype, torch.float32))
    if processed.sampled is not None:
        is_random = info.real(TEMPERATURE) > 0
        values = torch.where(is_random, _noisy_values_reference(values, info, level), values)
    ids = processed.target_ids
    if ids is None:
        ids = torch.arange(values.shape[-1], device=values.device)
    ids = ids[..., None, :].expand_as(values)
    best = values.amax(-1, keepdim=True)
    if processed.sampled is None:
        first = torch.where(values == best, ids, _INT32_MAX.value).amin(-1, keepdim=True)
    else:
        first = processed.sampled[..., None]  # a filter may have removed the id of `best`

    num_others = NUM_CHILDREN.value - 1
    others = values.masked_fill(ids == first, -math.inf).topk(min(num_others, ids.shape[-1]))
    padding = (0, num_others - others.values.shape[-1])
    tokens = torch.cat([first, F.pad(ids.gather(-1, others.indices), padding)], dim=-1)
    chosen = torch.cat([best, F.pad(others.values, padding, value=-math.inf)], dim=-1)
    logprobs = chosen - best - (values - best).exp().sum(-1, keepdim=True).log()
    return tokens.int(), logprobs.masked_fill(~best.isfinite(), -math.inf).float()


def _noisy_values_reference(
    logits: torch.Tensor, info: SamplingBatchInfo, level: int
) -> torch.Tensor:
    vocab = logits.shape[-1]
    scaled = (logits - logits.amax(-1, keepdim=True)) / info.real(TEMPERATURE)
    blocks = F.pad(scaled, (0, -vocab % BLOCK.value), value=-math.inf)
    blocks = blocks.unflatten(-1, (-1, BLOCK.value))  # [B, rows, blocks, 256]
    seeds = info.integer(SEED)
    positions = info.positions(level, 1)
    block_noise = gumbel_reference(seeds, positions, TARGET_STREAM.value, blocks.shape[2])
    id_noise = gumbel_reference(seeds, positions, TARGET_STREAM.value + 1, BLOCK.value)
    noisy = blocks + id_noise[:, :, None]
    offsets = blocks.logsumexp(-1) + block_noise - noisy.amax(-1).clamp(min=LOWEST.value)
    return (noisy + offsets[..., None]).flatten(-2)[..., :vocab]


def shortlist_children(processed: LevelLogits, info: SamplingBatchInfo, level: int) -> Shortlist:
    """Reduce each chunk of the logits to its best children, in one pass."""
    logits = processed.logits
    target_ids = processed.target_ids
    batch, rows, columns = logits.shape
    # On an H100, of chunks from 256 to 8,192 on 1 to 8 warps, these were the fastest or within 3%
    # at batch 1, for 8,000 columns and for 32,000 to 128,256.
    is_narrow = columns <= 16384
    chunk = 512 if is_narrow else 2048
    shape = (batch, rows, triton.cdiv(columns, chunk), NUM_CHILDREN.value)
    shortlist = Shortlist(
        tokens=logits.new_empty(shape, dtype=torch.int32),
        values=logits.new_empty(shape, dtype=torch.float32),
        masses=logits.new_empty(shape[:-1], dtype=torch.float32),
    )
    launch(
        _shortlist_kernel,
        (batch * rows, shape[2]),
        logits=logits,
        request_stride=logits.stride(0),
        row_stride=logits.stride(1),
        rows=rows,
        num_columns=columns,
        target_ids=target_ids,
        ids_stride=target_ids.stride(0) if target_ids is not None and target_ids.ndim > 1 else None,
        slots=None if processed.sampled is None else info.slots,
        lengths=info.pools.lengths,
        reals=info.pools.reals,
        integers=info.pools.integers,
        level=level,
        out_tokens=shortlist.tokens,
        out_values=shortlist.values,
        out_masses=shortlist.masses,
        CHUNK=chunk,
        num_warps=1 if is_narrow else 4,
    )
    return shortlist


@triton.jit
def lowest_best_token(tokens: Tile, values: Tile, best: Tile) -> Tile:
    """[rows]: the greedy choice among [rows, n] tokens, whose greatest values are `best`."""
    return tl.min(tl.where(values == best[:, None], tokens, _INT32_MAX), axis=1)


@triton.jit
def rank_children(tokens: Tile, values: Tile, best: Tile, first: Tile) -> tuple[Tile, Tile]:
    """Of [rows, n] tokens, `first` and the 7 best others: their indices, and gaps to `best`.

    `first` gets index 0 and no gap. A gap is not negative, so its bits sort as an integer. Its
    lowest bits give way to the index, which makes each rank one integer reduction.
    """
    INDEX_MASK: tl.constexpr = tokens.shape[1] - 1
    gaps = tl.where(tokens == first[:, None], float("inf"), best[:, None] - values)
    gaps = tl.where(gaps < float("inf"), tl.abs(gaps), float("inf"))
    keys = (gaps.to(tl.int32, bitcast=True) & ~INDEX_MASK) | tl.arange(0, tokens.shape[1])[None, :]
    ranks = tl.arange(0, NUM_CHILDREN)[None, :]
    ranked = tl.zeros([tokens.shape[0], NUM_CHILDREN], tl.int32)
    for rank in tl.static_range(1, NUM_CHILDREN):
        key = tl.min(keys, axis=1)[:, None]
        ranked = tl.where(ranks == rank, key, ranked)
        keys = tl.where(keys == key, _INT32_MAX, keys)
    return ranked & INDEX_MASK, (ranked & ~INDEX_MASK).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["rows", "level"], do_not_specialize_on_alignment=["slots"])
def _shortlist_kernel(
    logits: Pointer,
    request_stride: Scalar,
    row_stride: Scalar,
    rows: Scalar,
    num_columns: Scalar,
    target_ids: Pointer,
    ids_stride: Scalar,
    slots: Pointer,
    lengths: Pointer,
    reals: Pointer,
    integers: Pointer,
    level: Scalar,
    out_tokens: Pointer,
    out_values: Pointer,
    out_masses: Pointer,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    chunk = tl.program_id(1)
    columns = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
    tokens = columns
    if ids_stride is not None:
        await_inputs(PDL)  # a request's own ids may come from the kernel before
        target_ids += (row // rows).to(tl.int64) * ids_stride
    if target_ids is not None:
        tokens = tl.load(target_ids + columns, mask=columns < num_columns, other=0).to(tl.int32)
    if slots is not None:
        slot = tl.load(slots + row // rows)
        seed = tl.load(integers + slot * NUM_INTEGERS + SEED)
        position = tl.load(lengths + slot) + level
        is_random = tl.load(reals + slot * NUM_REALS + TEMPERATURE) > 0
        scale = inverse_temperature(reals, slot)
        blocks = chunk * (CHUNK // BLOCK) + tl.arange(0, CHUNK // BLOCK)
        block_noise = gumbel(seed, position, TARGET_STREAM, blocks)
        id_noise = gumbel(seed, position, TARGET_STREAM + 1, tl.arange(0, BLOCK))
    await_inputs(PDL)

    row_logits = row_pointer(logits, request_stride, row_stride, rows, row)
    raw = load_logits(row_logits, columns, num_columns)
    values = raw
    if slots is not None:
        by_block = tl.where(raw < float("inf"), raw, 0.0).reshape(CHUNK // BLOCK, BLOCK)
        noisy = _noisy_values(by_block, scale, block_noise, id_noise)
        values = tl.where(is_random, noisy.reshape(1, CHUNK), values)
    values = tl.where(raw < float("inf"), values, float("inf"))
    best = tl.max(values, axis=1)
    first = lowest_best_token(tokens, values, best)
    indices, gaps = rank_children(tokens, values, best, first)
    mass = tl.sum(relative_mass(values, tl.maximum(best, LOWEST)[:, None], 1.0))

    children = chunk * CHUNK + indices
    if target_ids is not None:
        children = tl.load(target_ids + children, mask=children < num_columns, other=0).to(tl.int32)
    ranks = tl.arange(0, NUM_CHILDREN)[None, :]
    index = row.to(tl.int64) * tl.num_programs(1) + chunk
    offsets = index * NUM_CHILDREN + ranks
    tl.store(out_tokens + offsets, tl.where(ranks == 0, first[:, None], children))
    tl.store(
        out_values + offsets, tl.where(gaps < float("inf"), best[:, None] - gaps, -float("inf"))
    )
    tl.store(out_masses + index, mass)


@triton.jit
def _noisy_values(logits: Tile, scale: Scalar, block_noise: Tile, id_noise: Tile) -> Tile:
    """The values of [blocks, 256] logits, up to a constant for the row."""
    maxima = tl.maximum(tl.max(logits, axis=1), LOWEST)
    scaled = (logits - maxima[:, None]) * scale
    noisy = scaled + id_noise[None, :]
    block_scores = maxima * scale + tl.log(tl.sum(tl.exp(scaled), axis=1)) + block_noise
    return noisy + (block_scores - tl.maximum(tl.max(noisy, axis=1), LOWEST))[:, None]
