"""Raw log-probabilities of chosen tokens and of each row's most likely ones."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from specframe_kernels.checks import FLOATS, INTEGERS, check_tensor
from specframe_kernels.launch import Pointer, Scalar, await_inputs, launch, uses_triton
from specframe_kernels.sampling.blocks import (
    BLOCK,
    LOWEST,
    load_summary,
    logits_operands,
    relative_mass,
    row_pointer,
    summarise_blocks,
)
from specframe_kernels.sampling.edits import load_logits


class Logprobs(NamedTuple):
    """Column 0 is the chosen token; the rest are the top n, best first, equal ones by id."""

    ids: torch.Tensor  # [B, R, 1 + n] int32
    values: torch.Tensor  # [B, R, 1 + n] float32, or float64 for float64 logits


def token_logprobs(logits: torch.Tensor, tokens: torch.Tensor, top_n: int = 0) -> Logprobs:
    """Log-softmax of `logits` [B, R, V] at `tokens` [B, R] and at the `top_n` greatest logits.

    A token outside the vocabulary is read as the nearest id within it.
    """
    check_tensor("logits", logits, ["batch", "rows", "vocab"], FLOATS)
    batch, rows, vocab = logits.shape
    check_tensor("tokens", tokens, [batch, rows], INTEGERS, logits.device, contiguous=True)
    if not 0 <= top_n <= vocab:
        raise ValueError(f"top_n must be between 0 and the vocabulary size {vocab}, got {top_n}")
    if not uses_triton(logits):
        return _logprobs_reference(logits, tokens, top_n)

    maxima, masses = summarise_blocks(logits, None, with_masses=True)
    ids = torch.empty(batch, rows, 1 + top_n, dtype=torch.int32, device=logits.device)
    values = torch.empty_like(ids, dtype=torch.float32)
    launch(
        _logprobs_kernel,
        (batch * rows,),
        **logits_operands(logits),
        block_maxima=maxima,
        block_masses=masses,
        tokens=tokens,
        top_n=top_n,
        out_ids=ids,
        out_values=values,
        WIDTH=maxima.shape[1],
        num_warps=1,  # a chain of small reductions, which one warp does without barriers
    )
    return Logprobs(ids, values)


def _logprobs_reference(logits: torch.Tensor, tokens: torch.Tensor, top_n: int) -> Logprobs:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    ids = tokens[..., None].long().clamp(0, logits.shape[-1] - 1)
    if top_n:
        ids = torch.cat([ids, _top_ids(logits, top_n)], dim=-1)
    return Logprobs(ids.int(), logits.log_softmax(-1).gather(-1, ids))


def _top_ids(logits: torch.Tensor, top_n: int) -> torch.Tensor:
    """`topk` is far faster than a sort, but leaves the order of equal logits open."""
    values, ids = logits.topk(min(top_n + 1, logits.shape[-1]))
    has_ties = ~(values[..., :-1] > values[..., 1:]).all(-1)
    ids[has_ties] = logits[has_ties].argsort(descending=True, stable=True)[:, : ids.shape[-1]]
    return ids[..., :top_n]


@triton.jit(do_not_specialize=["rows", "top_n"], do_not_specialize_on_alignment=["tokens"])
def _logprobs_kernel(
    logits: Pointer,
    request_stride: Scalar,
    row_stride: Scalar,
    rows: Scalar,
    vocab: Scalar,
    block_maxima: Pointer,
    block_masses: Pointer,
    tokens: Pointer,
    top_n: Scalar,
    out_ids: Pointer,
    out_values: Pointer,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    index = tl.program_id(0)
    row_logits = row_pointer(logits, request_stride, row_stride, rows, index)
    maxima = load_summary(block_maxima, index, vocab, -float("inf"), WIDTH)
    masses = load_summary(block_masses, index, vocab, 0.0, WIDTH)
    peak = tl.max(maxima)
    log_total = tl.log(tl.sum(masses * relative_mass(maxima, peak, 1.0)))
    out = index.to(tl.int64) * (1 + top_n)
    token = tl.minimum(tl.maximum(tl.load(tokens + index), 0), vocab - 1)
    tl.store(out_ids + out, token)
    tl.store(out_values + out, tl.load(row_logits + token).to(tl.float32) - peak - log_total)

    # `remaining` is each block's best logit not yet listed. -inf marks an exhausted block, so a
    # logit of -inf ranks as LOWEST.
    blocks = tl.arange(0, WIDTH)
    remaining = tl.where(blocks * BLOCK < vocab, tl.maximum(maxima, LOWEST), -float("inf"))
    last_value = float("inf")
    last_id = -1
    for rank in range(top_n):
        value, block = tl.max(remaining, axis=0, return_indices=True)
        ids = block * BLOCK + tl.arange(0, BLOCK)
        values = tl.maximum(load_logits(row_logits, ids, vocab), LOWEST)
        unlisted = (values == value) & (ids > tl.where(value < last_value, -1, last_id))
        last_id = tl.min(tl.where(unlisted & (ids < vocab), ids, vocab - 1))
        last_value = value
        later = (values < value) | ((values == value) & (ids > last_id))
        runner_up = tl.max(tl.where(later & (ids < vocab), values, -float("inf")))
        remaining = tl.where(blocks == block, runner_up, remaining)
        tl.store(out_ids + out + 1 + rank, last_id)
        logprob = tl.where(value > LOWEST, value - peak - log_total, -float("inf"))
        tl.store(out_values + out + 1 + rank, logprob)
