"""Which tile the GEMM takes for 16-bit and float32 weights, and where cuBLAS is faster."""

import functools

import torch
import triton

from specframe_kernels.decoder.tiles import Tiling, fit_stages
from specframe_kernels.launch import MULTIPROCESSORS, shared_memory_bytes, supports_pdl

MAX_HOPPER_ROWS = 16

_SHORT_INPUTS = 2048
_SHORTEST_INPUTS = 1024
_FEW_WEIGHTS = 2**21  # such a GEMM is bound by latency, not by memory
_MAX_STAGES = 10
_RING_BYTES = 220 * 1024  # of the rings on one multiprocessor


def is_faster_than_cublas(rows: int, weight: torch.Tensor) -> bool:
    """As measured on an H100 and an H200, for the shapes of SmolLM2-135M and Llama-3.1-8B."""
    is_small = weight.shape[0] < 4096 and weight.shape[1] < _SHORT_INPUTS
    is_tuned = weight.element_size() == 2 and supports_pdl(weight.device)
    return is_tuned and rows <= (512 if is_small else 64)


@functools.lru_cache(maxsize=1024)
def choose_tiling(rows: int, outputs: int, inputs: int, device: torch.device) -> Tiling:
    """The narrowest tile with at most one program for each multiprocessor was the fastest."""
    height = 16 if rows <= 16 else 64
    is_short = inputs < _SHORT_INPUTS
    row_tiles = triton.cdiv(rows, height)
    widths = [16, 32, 64] if rows <= 16 else [16, 32, 64, 128]
    if rows > 16 and inputs < _SHORTEST_INPUTS:  # 16 outputs made a 135M layer 12% slower
        widths = widths[1:]
    fitting = (x for x in widths if row_tiles * triton.cdiv(outputs, x) <= MULTIPROCESSORS)
    width = next(fitting, 32 if rows <= 16 else None)
    if width is None and rows <= 64:  # small, so that four programs share a multiprocessor
        tiling = Tiling(rows=64, outputs=64, inputs=64, stages=3)
    elif width is None:
        tiling = Tiling(rows=128, outputs=128, inputs=64, stages=3 if is_short else 5, warps=8)
    else:
        depth = 64 if is_short else 256 if height + width <= 48 else 128
        stages = 4 if width == 128 else 6 if width == 64 else 8
        if height == 64 and not is_short:  # the rows take most of each stage, so use all that fit
            stages = 9
        tiling = Tiling(rows=height, outputs=width, inputs=depth, stages=stages)
    return fit_stages(tiling, 16, shared_memory_bytes(device))


@functools.lru_cache(maxsize=1024)
def choose_hopper_tiling(rows: int, outputs: int, inputs: int) -> Tiling:
    """For `gemm_hopper`, as measured on an H200 in whole layers of four models.

    The rings fill a multiprocessor's shared memory, so it takes no more than its share of programs.
    """
    height = 8 if rows <= 8 else 16
    depth = 128 if inputs < _SHORTEST_INPUTS else 256
    if outputs * inputs <= _FEW_WEIGHTS:
        width = 16
    elif height == 8 and outputs > 3 * 32 * MULTIPROCESSORS:
        width = 64
        depth = 128
    else:
        width = 32
    sharing = min(triton.cdiv(outputs, width * MULTIPROCESSORS), 2 if width == 64 else 3)
    stages = _RING_BYTES // sharing // (2 * depth * (height + width))
    return Tiling(
        rows=height,
        outputs=width,
        inputs=depth,
        stages=min(stages, _MAX_STAGES, triton.cdiv(inputs, depth)),
        warps=width // 16,
    )
