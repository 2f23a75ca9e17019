"""Residual add with RMS norm, and the gated activation."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from specframe_kernels.launch import Pointer, Scalar, await_inputs, launch, uses_triton

_ACTIVATIONS_PER_PROGRAM = 1024


def rms_norm_twin(hidden: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return torch.rms_norm(hidden, weight.shape, weight, eps)


def add_rms_norm(
    update: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """(norm(update + residual), update + residual) for contiguous [T, H] inputs."""
    if not uses_triton(update):
        total = update if residual is None else update + residual
        return rms_norm_twin(total, weight, eps), total
    rows, width = update.shape
    normed = torch.empty_like(update)
    total = update if residual is None else torch.empty_like(update)
    padded = triton.next_power_of_2(width)
    launch(
        _add_rms_norm_kernel,
        (rows,),
        *(update, residual, weight, normed, total, eps),
        WIDTH=width,
        PADDED=padded,
        num_warps=min(max(padded // 256, 1), 16),
    )
    return normed, total


@triton.jit
def _add_rms_norm_kernel(
    update: Pointer,
    residual: Pointer,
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
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, mask=inside, other=0.0)
    await_inputs(PDL)
    values = tl.load(update + cells, mask=inside, other=0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + cells, mask=inside, other=0.0).to(tl.float32)
        tl.store(total + cells, values.to(gain.dtype), mask=inside)
        values = values.to(gain.dtype).to(tl.float32)
    unit = values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(normed + cells, unit.to(gain.dtype).to(tl.float32) * gain.to(tl.float32), mask=inside)


def silu_and_multiply(gate_up: torch.Tensor) -> torch.Tensor:
    """silu(gate) * up, for contiguous [T, 2 * I] with the gate first."""
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    if not uses_triton(gate_up):
        return F.silu(gate_up[:, :width]).mul_(gate_up[:, width:])
    out = gate_up.new_empty(rows, width)
    grid = (rows, triton.cdiv(width, _ACTIVATIONS_PER_PROGRAM))
    launch(_silu_kernel, grid, gate_up, out, WIDTH=width, COLUMNS=_ACTIVATIONS_PER_PROGRAM)
    return out


@triton.jit
def _silu_kernel(
    gate_up: Pointer, out: Pointer, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    await_inputs(PDL)
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, mask=inside)
