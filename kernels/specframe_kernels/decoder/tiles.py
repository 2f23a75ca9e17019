"""What every GEMM kernel shares: which outputs a tile has, and how it stores them."""

from typing import NamedTuple

import triton
import triton.language as tl

from specframe_kernels.decoder.quantized_weight import TILE_INPUTS
from specframe_kernels.launch import Pointer, Scalar, Tile


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int  # in 16-bit values
    stages: int
    warps: int = 4

    def depth(self, element_size: int) -> int:
        """The inputs of one step. It has a fixed number of bytes, so float32 halves them."""
        return self.inputs * 2 // element_size

    def stage_bytes(self, weight_bits: int) -> int:
        """Of one step's rows and weights, without any scales."""
        return self.inputs * (16 * self.rows + weight_bits * self.outputs) // 8


def fit_stages(tiling: Tiling, weight_bits: int, shared_memory: int) -> Tiling:
    """With no more stages than fit in `shared_memory` bytes."""
    stage_bytes = tiling.stage_bytes(weight_bits)
    if weight_bits < 16:  # a word of scale and one of zero for each 16 inputs, at most
        stage_bytes += tiling.outputs * tiling.inputs // 2
    return tiling._replace(stages=min(tiling.stages, shared_memory // stage_bytes))


def fit_dequantized(tiling: Tiling, element_size: int) -> Tiling:
    """Weights that are dequantised to float32 take one tile of codes a step, or registers spill."""
    if element_size == 2:
        return tiling
    return tiling._replace(rows=min(tiling.rows, 128), outputs=64, inputs=2 * TILE_INPUTS, stages=2)


@triton.jit
def weight_rows_of(
    first_output: Scalar, outputs: Scalar, OUTPUTS: tl.constexpr, GATED: tl.constexpr
) -> Tile:
    """[OUTPUTS]: the weight's rows for a tile. Past the end they wrap, so loads need no mask."""
    return weight_row_of((first_output + tl.arange(0, OUTPUTS)) % outputs, outputs, GATED)


@triton.jit
def weight_row_of(output: Tile, outputs: Scalar, GATED: tl.constexpr) -> Tile:
    if GATED:  # a gate and its value side by side
        output = output // 2 + output % 2 * (outputs // 2)
    return output


@triton.jit
def gated_activation(rounded: Tile) -> Tile:
    """[M, N / 2] from gates and values that lie side by side.

    They come rounded, so that a plain GEMM and then `silu_and_mul` give the same bits.
    """
    pairs = tl.reshape(rounded.to(tl.float32), [rounded.shape[0], rounded.shape[1] // 2, 2])
    gate, value = tl.split(pairs)
    return gate * tl.sigmoid(gate) * value


@triton.jit
def store_outputs(
    out: Pointer,
    total: Tile,
    row: Tile,
    is_row: Tile,
    first_output: Scalar,
    outputs: Scalar,
    GATED: tl.constexpr,
) -> None:
    """Store `total` [M, N], whose columns follow `weight_rows_of`, at `row` [M, 1] of `out`."""
    if GATED:
        total = gated_activation(total.to(out.dtype.element_ty))
        first_output //= 2
        outputs //= 2
    column = first_output + tl.arange(0, total.shape[1])[None, :]
    tl.store(out + row * outputs + column, total, mask=is_row & (column < outputs))
