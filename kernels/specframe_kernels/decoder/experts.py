"""The experts' MLPs as two grouped GEMMs, and their weighted sum.

Both are batch-invariant. A pair's outputs are added up as in `gemm`, whichever tile holds the
pair, and a row's experts are added in the order of their ranks.
"""

import functools

import torch
import triton
import triton.language as tl

from specframe_kernels.decoder.dequantization import weight_arguments
from specframe_kernels.decoder.gemm import dot_rows, gemm
from specframe_kernels.decoder.quantized_dot import dot_quantized
from specframe_kernels.decoder.quantized_weight import QuantizedWeight, Weight
from specframe_kernels.decoder.routing import ExpertTiles, Routes, sort_into_tiles
from specframe_kernels.decoder.tiles import (
    Tiling,
    fit_dequantized,
    fit_stages,
    store_outputs,
    weight_rows_of,
)
from specframe_kernels.launch import (
    Pointer,
    Scalar,
    await_inputs,
    launch,
    shared_memory_bytes,
    uses_triton,
)

# One tile holds this many rows whatever their experts, so such a batch needs no sorting.
_MAX_UNSORTED_ROWS = 16
_COLUMNS_PER_SUM = 512


def apply_experts(
    rows: torch.Tensor, experts: torch.Tensor, gate_up: Weight, down: Weight
) -> torch.Tensor:
    """[T, top_k, H]: `rows` [T, H] through the SwiGLU MLP of each of `experts` [T, top_k].

    `gate_up` is [E, 2 * I, H] with the gate first, and `down` is [E, H, I].
    """
    if not uses_triton(rows):
        return _apply_experts_reference(rows, experts, gate_up, down)
    num_experts = gate_up.shape[0]
    height = tile_height(experts.numel(), num_experts)
    tiles = None
    if len(rows) > _MAX_UNSORTED_ROWS:
        tiles = sort_into_tiles(experts, num_experts, height)
    activations = _grouped_gemm(rows.contiguous(), gate_up, experts, tiles, gated=True)
    outputs = _grouped_gemm(activations, down, experts, tiles, gated=False)
    return outputs.unflatten(0, experts.shape)


def _apply_experts_reference(
    rows: torch.Tensor, experts: torch.Tensor, gate_up: Weight, down: Weight
) -> torch.Tensor:
    outputs = rows.new_empty(*experts.shape, rows.shape[1])
    for expert in experts.unique().tolist():
        row, rank = torch.where(experts == expert)
        activations = gemm(rows[row], gate_up[expert], None, gated=True)
        outputs[row, rank] = gemm(activations, down[expert], None)
    return outputs


def tile_height(num_pairs: int, num_experts: int) -> int:
    """Room for twice an expert's mean load, since a second tile reads its weights again."""
    return min(max(triton.next_power_of_2(2 * num_pairs // num_experts), 16), 128)


@functools.lru_cache(maxsize=1024)
def choose_tiling(height: int, num_tiles: int, bits: int, device: torch.device) -> Tiling:
    if height > 32:
        tiling = Tiling(rows=height, outputs=128, inputs=64, stages=4, warps=height // 16)
    elif bits < 16:
        tiling = Tiling(rows=height, outputs=32, inputs=256, stages=4, warps=2)
    elif num_tiles <= 16:
        tiling = Tiling(rows=height, outputs=32, inputs=128, stages=5)
    else:
        tiling = Tiling(rows=height, outputs=64, inputs=128, stages=4)
    return fit_stages(tiling, bits, shared_memory_bytes(device))


def _grouped_gemm(
    rows: torch.Tensor,
    weight: Weight,
    experts: torch.Tensor,
    tiles: ExpertTiles | None,
    *,
    gated: bool,
) -> torch.Tensor:
    """An output for each pair. If `gated`, `rows` are the batch's, and else one for each pair."""
    _, outputs, inputs = weight.shape
    num_pairs = experts.numel()
    top_k = experts.shape[1]
    num_tiles, height = (num_pairs, _MAX_UNSORTED_ROWS) if tiles is None else tiles.pairs.shape
    bits = weight.bits if isinstance(weight, QuantizedWeight) else 16
    tiling = choose_tiling(height, num_tiles, bits, rows.device)
    if isinstance(weight, QuantizedWeight):
        tiling = fit_dequantized(tiling, rows.element_size())
    depth = tiling.depth(rows.element_size())
    out = rows.new_empty(num_pairs, outputs // 2 if gated else outputs)
    launch(
        _grouped_gemm_kernel,
        (num_tiles * triton.cdiv(outputs, tiling.outputs),),
        rows=rows,
        **weight_arguments(weight, depth),
        out=out,
        tile_experts=experts if tiles is None else tiles.experts,
        tile_pairs=None if tiles is None else tiles.pairs,
        num_pairs=num_pairs,
        outputs=outputs,
        inputs=inputs,
        TOP_K=top_k,
        PADDED_TOP_K=triton.next_power_of_2(top_k),
        GATED=gated,
        ROWS=height,
        OUTPUTS=tiling.outputs,
        INPUTS=depth,
        IS_RAGGED=inputs % depth != 0,
        num_stages=tiling.stages,
        num_warps=tiling.warps,
    )
    return out


@triton.jit(do_not_specialize=["num_pairs"])
def _grouped_gemm_kernel(
    rows: Pointer,
    weight: Pointer,
    scales: Pointer,
    zeros: Pointer,
    scale_columns: Scalar,
    out: Pointer,
    tile_experts: Pointer,
    tile_pairs: Pointer,
    num_pairs: Scalar,
    outputs: Scalar,
    inputs: Scalar,
    TOP_K: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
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
    tile = tl.program_id(0) // tl.cdiv(outputs, OUTPUTS)
    first_output = tl.program_id(0) % tl.cdiv(outputs, OUTPUTS) * OUTPUTS
    await_inputs(PDL)

    expert = tl.load(tile_experts + tile)
    if tile_pairs is None:  # a tile for each pair, and an expert's first tile takes all its pairs
        rank = tl.arange(0, PADDED_TOP_K)[None, :]
        every_pair = tl.arange(0, ROWS)[:, None] * TOP_K + rank
        exists = (rank < TOP_K) & (every_pair < num_pairs)
        is_own = tl.load(tile_experts + every_pair, mask=exists, other=-1) == expert
        pair = tl.min(tl.where(is_own, every_pair, num_pairs), 1)
        is_needed = tl.min(pair) == tile
    else:
        pair = tl.load(tile_pairs + tile * ROWS + tl.arange(0, ROWS))
        is_needed = expert >= 0
    if not is_needed:
        return

    pair = pair.to(tl.int64)[:, None]
    is_pair = pair < num_pairs
    row = pair // TOP_K if GATED else pair
    starts = rows + row * inputs
    if scales is None:
        output = weight_rows_of(first_output, outputs, OUTPUTS, GATED)
        weights = weight + (expert.to(tl.int64) * outputs + output) * inputs
        total = dot_rows(starts, is_pair, weights[:, None], inputs, INPUTS, IS_RAGGED)
    else:
        total = dot_quantized(
            rows=starts,
            is_row=is_pair,
            codes=weight,
            scales=scales,
            zeros=zeros,
            scale_columns=scale_columns,
            expert=expert,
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
    store_outputs(out, total, pair, is_pair, first_output, outputs, GATED)


def sum_experts(
    outputs: torch.Tensor,
    routes: Routes,
    shared: torch.Tensor | None = None,
    shared_logits: torch.Tensor | None = None,
) -> torch.Tensor:
    """[T, H]: the weighted sum of `outputs` [T, top_k, H], plus a shared expert's output [T, H].

    With `shared_logits` [T], the shared expert's weight is their sigmoid.
    """
    if not uses_triton(outputs):
        total = (outputs * routes.weights[..., None]).sum(1)
        if shared is not None:
            total += shared if shared_logits is None else shared * shared_logits.sigmoid()[:, None]
        return total.to(outputs.dtype)
    num_rows, top_k, width = outputs.shape
    out = outputs.new_empty(num_rows, width)
    launch(
        _sum_experts_kernel,
        (num_rows, triton.cdiv(width, _COLUMNS_PER_SUM)),
        outputs=outputs,
        weights=routes.weights,
        shared=shared,
        shared_logits=shared_logits,
        logit_stride=0 if shared_logits is None else shared_logits.stride(0),
        out=out,
        TOP_K=top_k,
        WIDTH=width,
        COLUMNS=_COLUMNS_PER_SUM,
        num_warps=2,
    )
    return out


@triton.jit
def _sum_experts_kernel(
    outputs: Pointer,
    weights: Pointer,
    shared: Pointer,
    shared_logits: Pointer,
    logit_stride: Scalar,
    out: Pointer,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    await_inputs(PDL)
    total = tl.zeros([COLUMNS], tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = row * TOP_K + rank
        values = tl.load(outputs + pair * WIDTH + columns, mask=inside, other=0.0)
        total += values.to(tl.float32) * tl.load(weights + pair)
    if shared is not None:
        addend = tl.load(shared + row * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
        if shared_logits is not None:
            addend *= tl.sigmoid(tl.load(shared_logits + row * logit_stride))
        total += addend
    tl.store(out + row * WIDTH + columns, total, mask=inside)
