"""Row-wise ops: RMS norm, concatenation, gated activations and ordered sums."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from specframe_kernels.launch import (
    Pointer,
    Scalar,
    Tile,
    await_inputs,
    launch,
    start_next_and_await_inputs,
    uses_triton,
)

_ACTIVATIONS_PER_PROGRAM = 1024


def rms_norm_reference(hidden: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """A `weight` that is wider than `hidden` is applied before the result is rounded."""
    if weight.dtype != hidden.dtype:
        return rms_norm_reference(hidden.to(weight.dtype), weight, eps).to(hidden.dtype)
    return torch.rms_norm(hidden, weight.shape, weight, eps)


def add_rms_norm(
    update: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """(norm(update + residual), update + residual) for [T, H], with `update` contiguous."""
    if not uses_triton(update):
        total = update if residual is None else update + residual
        return rms_norm_reference(total, weight, eps), total
    rows, width = update.shape
    normed = torch.empty_like(update)
    total = update if residual is None else torch.empty_like(update)
    residual = None if residual is None else _with_dense_rows(residual)
    launch(
        _add_rms_norm_kernel,
        (rows,),
        update=update,
        residual=residual,
        residual_stride=0 if residual is None else residual.stride(0),
        weight=weight,
        normed=normed,
        total=total,
        eps=eps,
        WIDTH=width,
        **_row_launch_options(width),
    )
    return normed, total


def concat_rows(
    parts: Sequence[torch.Tensor], gains: torch.Tensor | None = None, eps: float = 0.0
) -> torch.Tensor:
    """Concatenate [T, any width] parts. With `gains` [parts, width], RMS-norm each first."""
    are_alike = len({(len(part), part.dtype, part.device) for part in parts}) == 1
    if not (are_alike and uses_triton(parts[0])):
        if gains is not None:
            parts = [rms_norm_reference(*pair, eps) for pair in zip(parts, gains, strict=True)]
        return torch.cat(list(parts), dim=1)
    parts = tuple(map(_with_dense_rows, parts))
    widths = tuple(part.shape[1] for part in parts)
    out = parts[0].new_empty(len(parts[0]), sum(widths))
    launch(
        _concat_kernel,
        (len(out), len(parts)),
        out=out,
        out_width=out.shape[1],
        parts=parts,
        widths=widths,
        strides=tuple(part.stride(0) for part in parts),
        gains=gains,
        eps=eps,
        **_row_launch_options(max(widths)),
    )
    return out


def _with_dense_rows(rows: torch.Tensor) -> torch.Tensor:
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _row_launch_options(width: int) -> dict[str, Any]:
    padded = max(triton.next_power_of_2(width), 32)
    return {"PADDED": padded, "num_warps": min(max(padded // 256, 1), 16)}


@triton.jit
def _rms_norm(values: Tile, gain: Tile, width: Scalar, eps: Scalar) -> Tile:
    unit = values * tl.rsqrt(tl.sum(values * values) / width + eps)
    return unit.to(gain.dtype).to(tl.float32) * gain.to(tl.float32)


@triton.jit
def _add_rms_norm_kernel(
    update: Pointer,
    residual: Pointer,
    residual_stride: Scalar,
    weight: Pointer,
    normed: Pointer,
    total: Pointer,
    eps: Scalar,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    row = tl.program_id(0).to(tl.int64)
    offsets = row * WIDTH + columns
    gain = tl.load(weight + columns, mask=inside, other=0.0)
    start_next_and_await_inputs(PDL)
    values = tl.load(update + offsets, mask=inside, other=0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + row * residual_stride + columns, inside, 0.0).to(tl.float32)
        rounded = values.to(total.dtype.element_ty)
        tl.store(total + offsets, rounded, mask=inside)
        values = rounded.to(tl.float32)
    tl.store(normed + offsets, _rms_norm(values, gain, WIDTH, eps), mask=inside)


@triton.jit
def _concat_kernel(
    out: Pointer,
    out_width: Scalar,
    parts: tl.tuple,
    widths: tl.tuple,
    strides: tl.tuple,
    gains: Pointer,
    eps: Scalar,
    PADDED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED)
    out_columns = columns
    for index in tl.static_range(len(parts)):
        if index == tl.program_id(1):
            inside = columns < widths[index]
            values = tl.load(parts[index] + row * strides[index] + columns, mask=inside, other=0)
            if gains is not None:
                gain = tl.load(gains + out_columns, mask=inside, other=0.0)
                values = _rms_norm(values.to(tl.float32), gain, widths[index], eps)
            tl.store(out + row * out_width + out_columns, values, mask=inside)
        out_columns += widths[index]


def silu_and_mul(gate_up: torch.Tensor) -> torch.Tensor:
    """silu(gate) * up, for contiguous [T, 2 * I] with the gate first."""
    rows = gate_up.shape[0]
    width = gate_up.shape[1] // 2
    if not uses_triton(gate_up):
        return F.silu(gate_up[:, :width]).mul_(gate_up[:, width:])
    out = gate_up.new_empty(rows, width)
    grid = (rows, triton.cdiv(width, _ACTIVATIONS_PER_PROGRAM))
    launch(
        _silu_and_mul_kernel,
        grid,
        gate_up=gate_up,
        out=out,
        WIDTH=width,
        COLUMNS=_ACTIVATIONS_PER_PROGRAM,
    )
    return out


@triton.jit
def _silu_and_mul_kernel(
    gate_up: Pointer, out: Pointer, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    await_inputs(PDL)
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, mask=inside)


def sigmoid_gate(values: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    """`values` * sigmoid(`gates`), both [T, heads, d]. `gates` may be a view with dense heads."""
    if not uses_triton(values):
        return values * gates.sigmoid()
    num_rows, heads, head_dim = values.shape
    out = values.new_empty(values.shape)
    launch(
        _sigmoid_gate_kernel,
        (num_rows, triton.cdiv(heads * head_dim, _ACTIVATIONS_PER_PROGRAM)),
        values=values.contiguous(),
        gates=gates,
        out=out,
        row_stride=gates.stride(0),
        head_stride=gates.stride(1),
        WIDTH=heads * head_dim,
        HEAD_DIM=head_dim,
        COLUMNS=_ACTIVATIONS_PER_PROGRAM,
    )
    return out


@triton.jit
def _sigmoid_gate_kernel(
    values: Pointer,
    gates: Pointer,
    out: Pointer,
    row_stride: Scalar,
    head_stride: Scalar,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    gates += row * row_stride + columns // HEAD_DIM * head_stride + columns % HEAD_DIM
    start_next_and_await_inputs(PDL)
    gate = tl.load(gates, mask=inside, other=0.0).to(tl.float32)
    value = tl.load(values + row * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, value * tl.sigmoid(gate), mask=inside)


def sum_in_order(terms: torch.Tensor) -> torch.Tensor:
    """The sum over the first axis of contiguous `terms`, from the left, in at least float32."""
    if not uses_triton(terms):
        exact = terms.to(torch.promote_types(terms.dtype, torch.float32))
        return functools.reduce(torch.add, exact.unbind()).to(terms.dtype)
    out = terms.new_empty(terms.shape[1:])
    launch(
        _sum_in_order_kernel,
        (triton.cdiv(out.numel(), _ACTIVATIONS_PER_PROGRAM),),
        terms=terms,
        out=out,
        size=out.numel(),
        NUM_TERMS=len(terms),
        COLUMNS=_ACTIVATIONS_PER_PROGRAM,
    )
    return out


@triton.jit
def _sum_in_order_kernel(
    terms: Pointer,
    out: Pointer,
    size: Scalar,
    NUM_TERMS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < size
    await_inputs(PDL)
    total = tl.zeros([COLUMNS], tl.float32)
    for _ in tl.static_range(NUM_TERMS):
        total += tl.load(terms + columns, mask=inside, other=0.0).to(tl.float32)
        terms += size
    tl.store(out + columns, total, mask=inside)
