"""Which tile the GEMM takes for 16-bit and float32 weights, and where cuBLAS is faster."""

import functools

import torch
import triton

from specframe_kernels.decoder.tiles import Tiling, fit_stages
from specframe_kernels.launch import MULTIPROCESSORS, shared_memory_bytes, supports_pdl

_SHORT_INPUTS = 2048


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
    widths = (16, 32, 64) if rows <= 16 else (16, 32, 64, 128)
    fitting = (x for x in widths if row_tiles * triton.cdiv(outputs, x) <= MULTIPROCESSORS)
    width = next(fitting, 32 if rows <= 16 else 128 if rows <= 64 else None)
    if width is None:
        tiling = Tiling(rows=128, outputs=128, inputs=64, stages=3 if is_short else 5, warps=8)
    else:
        depth = 64 if is_short else 256 if height + width <= 48 else 128
        stages = 4 if width == 128 else 6 if width == 64 else 8
        if height == 64 and not is_short:  # the rows take most of each stage, so use all that fit
            stages = 9
        tiling = Tiling(rows=height, outputs=width, inputs=depth, stages=stages)
    return fit_stages(tiling, 16, shared_memory_bytes(device))
