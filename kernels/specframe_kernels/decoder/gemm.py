"""Batch-invariant GEMM: a row's result does not depend on the other rows.

Each output is one chain of additions along the inputs, in order, whatever the tiling. For a few
rows it is also faster than cuBLAS: it starts under dependent launch, and the gated activation
needs no launch of its own.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from specframe_kernels.decoder import gemm_hopper
from specframe_kernels.decoder.dense_tiling import choose_tiling
from specframe_kernels.decoder.dequantization import weight_arguments
from specframe_kernels.decoder.pointwise import silu_and_mul
from specframe_kernels.decoder.quantized_dot import dot_quantized, prefetch_codes
from specframe_kernels.decoder.quantized_tiling import choose_quantized_tiling
from specframe_kernels.decoder.quantized_weight import BAND_OUTPUTS, QuantizedWeight, Weight
from specframe_kernels.decoder.tiles import (
    fit_dequantized,
    store_outputs,
    weight_rows_of,
)
from specframe_kernels.launch import (
    Pointer,
    Scalar,
    Tile,
    await_inputs,
    launch,
    uses_triton,
)

_ROW_TILES_PER_GROUP = tl.constexpr(8)  # neighbouring programs share rows and weights in L2
_REFERENCE_SLAB_WEIGHTS = 2**19
# What is asked into L2 while the kernel waits for a few rows.
_PREFETCH_CODE_BYTES = 8 * 2**20
_PREFETCH_WEIGHT_BYTES = 4 * 2**20
_LINE_BYTES = tl.constexpr(128)


def gemm(
    rows: torch.Tensor,
    weight: Weight,
    bias: torch.Tensor | None,
    *,
    gated: bool = False,
    keeps_float32: bool = False,
) -> torch.Tensor:
    """`rows` [T, K] times contiguous `weight` [N, K], as [T, N].

    If `gated`, the result's halves are a gate and a value, and [T, N / 2] is silu(gate) * value.
    Each half of a quantised weight must then be whole bands.
    With `keeps_float32`, the sums are not rounded to 16 bits.
    For up to 64 rows the weights are read early, so no kernel that still runs may write them.
    """
    dtype = torch.promote_types(rows.dtype, torch.float32) if keeps_float32 else rows.dtype
    if not uses_triton(rows):
        result = _gemm_reference(rows.to(dtype), weight, bias)
        return silu_and_mul(result) if gated else result
    num_rows = rows.shape[0]
    outputs, inputs = weight.shape
    if rows.shape[1] != inputs:
        raise ValueError(f"the weight takes rows of {inputs} values, got {rows.shape[1]}")
    if isinstance(weight, torch.Tensor) and weight.dtype != rows.dtype:
        raise ValueError(f"the weight is {weight.dtype}, and the rows are {rows.dtype}")
    out = rows.new_empty(num_rows, outputs // 2 if gated else outputs, dtype=dtype)
    rows = rows.contiguous()
    if isinstance(weight, torch.Tensor) and gemm_hopper.serves(rows, weight):
        gemm_hopper.multiply(out, rows, weight, bias, gated=gated)
        return out
    if isinstance(weight, QuantizedWeight):
        tiling = choose_quantized_tiling(num_rows, outputs, weight.bits, rows.device)
        tiling = fit_dequantized(tiling, rows.element_size())
        prefetch_bytes = _PREFETCH_CODE_BYTES // outputs * BAND_OUTPUTS if num_rows <= 16 else 0
    else:
        tiling = choose_tiling(num_rows, outputs, inputs, rows.device)
        prefetch_bytes = _PREFETCH_WEIGHT_BYTES // outputs if num_rows <= 512 else 0
    depth = tiling.depth(rows.element_size())
    launch(
        _gemm_kernel,
        (triton.cdiv(num_rows, tiling.rows) * triton.cdiv(outputs, tiling.outputs),),
        rows=rows,
        **weight_arguments(weight, depth),
        bias=bias,
        out=out,
        num_rows=num_rows,
        prefetch_bytes=prefetch_bytes,
        outputs=outputs,
        inputs=inputs,
        GATED=gated,
        ROWS=tiling.rows,
        OUTPUTS=tiling.outputs,
        INPUTS=depth,
        IS_RAGGED=inputs % depth != 0,
        num_stages=tiling.stages,
        num_warps=tiling.warps,
    )
    return out


def _gemm_reference(rows: torch.Tensor, weight: Weight, bias: torch.Tensor | None) -> torch.Tensor:
    if isinstance(weight, torch.Tensor):
        return F.linear(rows, weight.to(rows.dtype), bias)
    # A slab at a time, so that the dequantised weights stay in the cache.
    slab = BAND_OUTPUTS * triton.cdiv(_REFERENCE_SLAB_WEIGHTS, BAND_OUTPUTS * weight.inputs)
    starts = range(0, weight.outputs, slab)
    parts = [F.linear(rows, weight.dequantize(rows.dtype, x, x + slab)) for x in starts]
    return torch.cat(parts, dim=-1) if bias is None else torch.cat(parts, dim=-1) + bias


@triton.jit
def dot_rows(
    rows: Tile,
    is_row: Tile,
    weights: Tile,
    inputs: Scalar,
    INPUTS: tl.constexpr,
    IS_RAGGED: tl.constexpr,
) -> Tile:
    """[M, N] float32, from pointers to the starts of M rows and N weight rows, each [.., 1]."""
    column = tl.arange(0, INPUTS)[None, :]
    left = rows + column
    right = weights + column
    total = tl.zeros([rows.shape[0], weights.shape[0]], tl.float32)
    for first in range(0, inputs, INPUTS):
        if IS_RAGGED:
            # As `first + column < inputs`, Triton 3.6 miscompiles the columns of one float32 tile.
            inside = column < inputs - first
            values = tl.load(left + first, mask=is_row & inside, other=0.0)
            factors = tl.load(right + first, mask=inside, other=0.0)
        else:
            values = tl.load(left + first, mask=is_row, other=0.0)
            factors = tl.load(right + first)
        total = tl.dot(values, tl.trans(factors), total, "ieee")
    return total


@triton.jit
def _prefetch_rows(starts: Tile, num_bytes: Scalar, inputs: Scalar) -> None:
    """Start moving about the first `num_bytes` of each of the rows at `starts` into L2."""
    LINE: tl.constexpr = _LINE_BYTES * 8 // starts.dtype.element_ty.primitive_bitwidth
    num_lines = tl.minimum(num_bytes // _LINE_BYTES, tl.cdiv(inputs, LINE))
    for first in range(0, num_lines, 4):
        line = tl.minimum(first + tl.arange(0, 4), num_lines - 1)
        pointers = starts[:, None] + line[None, :] * LINE
        ptx: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(ptx, "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


@triton.jit(do_not_specialize=["num_rows", "prefetch_bytes"])
def _gemm_kernel(
    rows: Pointer,
    weight: Pointer,
    scales: Pointer,
    zeros: Pointer,
    scale_columns: Scalar,
    bias: Pointer,
    out: Pointer,
    num_rows: Scalar,
    prefetch_bytes: Scalar,
    outputs: Scalar,
    inputs: Scalar,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    OUTPUTS_PER_SCALE: tl.constexpr,
    SPAN: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    per_group = _ROW_TILES_PER_GROUP * tl.cdiv(outputs, OUTPUTS)
    first_tile = tl.program_id(0) // per_group * _ROW_TILES_PER_GROUP
    row_tiles = tl.minimum(tl.cdiv(num_rows, ROWS) - first_tile, _ROW_TILES_PER_GROUP)
    within = tl.program_id(0) % per_group
    row = ((first_tile + within % row_tiles) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    first_output = within // row_tiles * OUTPUTS
    output = weight_rows_of(first_output, outputs, OUTPUTS, GATED)
    if PDL and scales is not None:
        prefetch_codes(weight, prefetch_bytes, first_output, outputs, inputs, BITS, GATED, OUTPUTS)
    elif PDL:
        is_first = first_tile + within % row_tiles == 0  # of the programs with these weights
        _prefetch_rows(weight + output.to(tl.int64) * inputs, prefetch_bytes * is_first, inputs)
    await_inputs(PDL)

    starts = rows + row * inputs
    if scales is None:
        weights = weight + output.to(tl.int64) * inputs
        total = dot_rows(starts, row < num_rows, weights[:, None], inputs, INPUTS, IS_RAGGED)
    else:
        total = dot_quantized(
            rows=starts,
            is_row=row < num_rows,
            codes=weight,
            scales=scales,
            zeros=zeros,
            scale_columns=scale_columns,
            expert=0,
            first_output=first_output,
            outputs=outputs,
            inputs=inputs,
            BITS=BITS,
            GROUP_SIZE=GROUP_SIZE,
            OUTPUTS_PER_SCALE=OUTPUTS_PER_SCALE,
            SPAN=SPAN,
            GATED=GATED,
            OUTPUTS=OUTPUTS,
            INPUTS=INPUTS,
            IS_RAGGED=IS_RAGGED,
        )
    if bias is not None:
        total += tl.load(bias + output).to(tl.float32)[None, :]
    store_outputs(out, total, row, row < num_rows, first_output, outputs, GATED)
