"""Which tile the GEMM takes for 16-bit and float32 weights, and where cuBLAS is faster."""

import functools

import torch
import triton

from specframe_kernels.decoder.tiles import Tiling, fit_stages
from specframe_kernels.launch import MULTIPROCESSORS, shared_memory_bytes, supports_pdl

_SHORT_INPUTS = 2048
_MIN_INPUTS_FOR_NARROW_TILES = 1024  # below it, 16 outputs by 64 rows made a layer 12% slower

# For `gemm_hopper`.
_MMA_ROWS = 64  # of a product's left operand, which is a tile's weights or its rows
_MIN_DEEP_STAGES = 4
_MIN_INPUTS_TO_SPREAD = 1024  # below it, more programs gain nothing for up to 16 rows
_RING_BYTES = 220 * 1024  # of the rings on one multiprocessor


def is_faster_than_cublas(rows: int, weight: torch.Tensor) -> bool:
    """As measured on an H100 and an H200, for the shapes of SmolLM2-135M and Llama-3.1-8B."""
    is_small = weight.shape[0] < 4096 and weight.shape[1] < _SHORT_INPUTS
    is_tuned = weight.element_size() == 2 and supports_pdl(weight.device)
    return is_tuned and rows <= (512 if is_small else 64)


@functools.lru_cache(maxsize=1024)
def choose_tiling(rows: int, outputs: int, inputs: int, device: torch.device) -> Tiling:
    return fit_stages(_fastest_tiling(rows, outputs, inputs), 16, shared_memory_bytes(device))


def _fastest_tiling(rows: int, outputs: int, inputs: int) -> Tiling:
    """The narrowest tile with at most one program for each multiprocessor, if there is one."""
    is_short = inputs < _SHORT_INPUTS

    def fills_one_wave(height: int, width: int) -> bool:
        return triton.cdiv(rows, height) * triton.cdiv(outputs, width) <= MULTIPROCESSORS

    if rows <= 16:
        width = next((x for x in (16, 32, 64) if fills_one_wave(16, x)), 32)
        depth = 64 if is_short else 128 if width == 64 else 256
        return Tiling(rows=16, outputs=width, inputs=depth, stages=6 if width == 64 else 8)
    stages_by_width = {16: 8, 32: 8, 64: 6, 128: 4}
    if inputs < _MIN_INPUTS_FOR_NARROW_TILES:
        del stages_by_width[16]
    for width, stages in stages_by_width.items():
        if not fills_one_wave(64, width):
            continue
        if is_short:
            return Tiling(rows=64, outputs=width, inputs=64, stages=stages)
        # The rows take most of each stage, so it has all the stages that fit.
        return Tiling(rows=64, outputs=width, inputs=128, stages=9)
    if rows <= 64:  # small, so that four programs share a multiprocessor
        return Tiling(rows=64, outputs=64, inputs=64, stages=3)
    return Tiling(rows=128, outputs=128, inputs=64, stages=3 if is_short else 5, warps=8)


def suits_hopper_kernel(rows: int, outputs: int) -> bool:
    """Above 32 rows, the portable kernel is as fast for a matrix that takes several waves."""
    is_wide = outputs > 2 * _MMA_ROWS * MULTIPROCESSORS
    return 0 < rows <= (32 if is_wide else _MMA_ROWS)


@functools.lru_cache(maxsize=1024)
def choose_hopper_tiling(rows: int, outputs: int, inputs: int) -> Tiling:
    """For `gemm_hopper`, as measured on an H200 in whole layers of eight shapes.

    The rings fill a multiprocessor's shared memory, so it takes no more than its share of programs.
    """
    height = max(triton.next_power_of_2(rows), 8)
    width = next((x for x in (16, 32) if outputs <= x * MULTIPROCESSORS), _MMA_ROWS)
    if height <= 16 and inputs < _MIN_INPUTS_TO_SPREAD:
        width = _MMA_ROWS
    ring_bytes = _RING_BYTES if outputs <= width * MULTIPROCESSORS else _RING_BYTES // 2
    # Each step of the loop has a fixed cost, so the stages are deep wherever enough of them fit.
    deep = _fill_ring(ring_bytes, rows=height, outputs=width, inputs=256)
    if deep.stages >= _MIN_DEEP_STAGES:
        return deep
    return _fill_ring(ring_bytes, rows=height, outputs=width, inputs=128)


def _fill_ring(ring_bytes: int, *, rows: int, outputs: int, inputs: int) -> Tiling:
    stage = Tiling(rows=hopper_stage_rows(rows, outputs), outputs=outputs, inputs=inputs, stages=1)
    return stage._replace(rows=rows, stages=ring_bytes // stage.stage_bytes(16))


def hopper_stage_rows(tile_rows: int, tile_outputs: int) -> int:
    """Beside a narrow tile of weights, the rows are the left operand and take all its room."""
    return tile_rows if tile_outputs == _MMA_ROWS else _MMA_ROWS
