"""The norm and gate on a Gated DeltaNet layer's output."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from specframe_kernels.decoder.pointwise import rms_norm_reference
from specframe_kernels.launch import (
    Pointer,
    Scalar,
    launch,
    start_next_and_await_inputs,
    uses_triton,
)

_HEADS_PER_PROGRAM = 8


def gated_rms_norm(
    values: torch.Tensor, gates: torch.Tensor, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    """Each head's norm times silu(gates). `values` is [T, heads, d], and `gates` [T, heads * d]."""
    if not uses_triton(values):
        return rms_norm_reference(values, weight, eps).flatten(1) * F.silu(gates)
    num_rows, heads, head_dim = values.shape
    out = values.new_empty(num_rows, heads * head_dim)
    launch(
        _gated_rms_norm_kernel,
        (num_rows, triton.cdiv(heads, _HEADS_PER_PROGRAM)),
        values=values,
        gates=gates,
        gate_stride=gates.stride(0),
        weight=weight,
        out=out,
        eps=eps,
        HEADS=heads,
        HEAD_DIM=head_dim,
        PADDED=triton.next_power_of_2(head_dim),
        HEADS_PER_PROGRAM=_HEADS_PER_PROGRAM,
    )
    return out


@triton.jit
def _gated_rms_norm_kernel(
    values: Pointer,
    gates: Pointer,
    gate_stride: Scalar,
    weight: Pointer,
    out: Pointer,
    eps: Scalar,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    HEADS_PER_PROGRAM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS_PER_PROGRAM + tl.arange(0, HEADS_PER_PROGRAM)[:, None]
    dims = tl.arange(0, PADDED)[None, :]
    inside = (head < HEADS) & (dims < HEAD_DIM)
    columns = head * HEAD_DIM + dims
    gain = tl.load(weight + dims, mask=dims < HEAD_DIM, other=0.0).to(tl.float32)
    start_next_and_await_inputs(PDL)
    value = tl.load(values + row * HEADS * HEAD_DIM + columns, inside, 0.0).to(tl.float32)
    gate = tl.load(gates + row * gate_stride + columns, inside, 0.0).to(tl.float32)
    unit = value * tl.rsqrt(tl.sum(value * value, axis=1, keep_dims=True) / HEAD_DIM + eps)
    gated = unit * gain * gate * tl.sigmoid(gate)
    tl.store(out + row * HEADS * HEAD_DIM + columns, gated, mask=inside)
