"""The record of emitted tokens that the penalties read."""

import torch
import triton
import triton.language as tl

from specframe_kernels.checks import INTEGERS, check_tensor
from specframe_kernels.launch import Pointer, Scalar, await_inputs, launch, uses_triton
from specframe_kernels.sampling.edits import LANE
from specframe_kernels.sampling.options import Features
from specframe_kernels.sampling.pools import SamplingBatchInfo

_TOKENS_PER_PROGRAM = 32


def count_tokens(info: SamplingBatchInfo, tokens: torch.Tensor, num_tokens: torch.Tensor) -> None:
    """Add the first `num_tokens` [B] of the emitted `tokens` [B, R] to the penalty counts."""
    pools = info.pools
    check_tensor("tokens", tokens, [len(info), "rows"], INTEGERS, pools.device)
    check_tensor("num_tokens", num_tokens, [len(info)], INTEGERS, pools.device)
    if Features.ADJUSTED not in info.features:
        return
    if not uses_triton(tokens):
        _count_reference(info, tokens, num_tokens)
        return
    batch, rows = tokens.shape
    launch(
        _count_kernel,
        (batch, triton.cdiv(rows, _TOKENS_PER_PROGRAM)),
        tokens=tokens,
        token_stride=tokens.stride(0),
        rows=rows,
        num_tokens=num_tokens,
        slots=info.slots,
        count_table=pools.output_counts,
        vocab=pools.vocab_size,
        lane_table=pools.adjusted_lanes,
        num_lanes=pools.adjusted_lanes.shape[1],
        TOKENS=_TOKENS_PER_PROGRAM,
        num_warps=1,
    )


def _count_reference(
    info: SamplingBatchInfo, tokens: torch.Tensor, num_tokens: torch.Tensor
) -> None:
    pools = info.pools
    emitted = torch.arange(tokens.shape[1], device=tokens.device) < num_tokens[:, None]
    emitted &= (tokens >= 0) & (tokens < pools.vocab_size)
    slots = info.slots[:, None]
    ids = tokens * emitted
    pools.output_counts.index_put_((slots, ids), emitted.int(), accumulate=True)
    pools.adjusted_lanes[slots, ids // LANE.value] = 1


@triton.jit(
    do_not_specialize=["token_stride", "rows"],
    do_not_specialize_on_alignment=["tokens", "num_tokens", "slots"],
)
def _count_kernel(
    tokens: Pointer,
    token_stride: Scalar,
    rows: Scalar,
    num_tokens: Pointer,
    slots: Pointer,
    count_table: Pointer,
    vocab: Scalar,
    lane_table: Pointer,
    num_lanes: Scalar,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    request = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + request).to(tl.int64)
    columns = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    ids = tl.load(tokens + request * token_stride + columns, mask=columns < rows, other=-1)
    emitted = (columns < tl.load(num_tokens + request)) & (ids >= 0) & (ids < vocab)
    tl.atomic_add(count_table + slot * vocab + ids, 1, mask=emitted, sem="relaxed")
    tl.store(lane_table + slot * num_lanes + ids // LANE, 1, mask=emitted)
