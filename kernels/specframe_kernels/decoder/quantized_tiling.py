"""Which tile the GEMM takes for FP8 and INT4 weights, and where dequantising first is faster."""

import functools

import torch
import triton

from specframe_kernels.decoder.quantized_weight import QuantizedWeight
from specframe_kernels.decoder.tiles import Tiling, fit_stages
from specframe_kernels.launch import MULTIPROCESSORS, is_hopper, shared_memory_bytes

_MAX_PROGRAMS_SHARING = 4
_MIN_ROWS_TO_DEQUANTIZE = 384  # too many for `gemm_hopper`, which would read the copy too early
_MAX_WEIGHTS_TO_DEQUANTIZE = 2**27  # the copy is not in the memory budget


def is_faster_dequantized(rows: torch.Tensor, weight: QuantizedWeight) -> bool:
    """Whether to make a passing 16-bit copy of the matrix, for a 16-bit GEMM to multiply by."""
    is_small = weight.outputs * weight.inputs <= _MAX_WEIGHTS_TO_DEQUANTIZE
    is_tuned = rows.element_size() == 2 and is_hopper(rows.device)
    return is_tuned and is_small and len(rows) >= _MIN_ROWS_TO_DEQUANTIZE


@functools.lru_cache(maxsize=1024)
def choose_quantized_tiling(rows: int, outputs: int, bits: int, device: torch.device) -> Tiling:
    """Each warp dequantises 16 outputs, so a tile has a warp for every 16.

    Time a change in whole steps: under dependent launch, a tile's speed on its own tells little.
    """
    is_narrow = outputs <= 32 * MULTIPROCESSORS
    is_wide = outputs > 64 * MULTIPROCESSORS
    if rows <= 16:
        height = 8 if rows <= 8 else 16
        if is_wide:
            tiling = Tiling(rows=height, outputs=64, inputs=1024 // bits, stages=4)
        else:
            tiling = Tiling(rows=height, outputs=32, inputs=2048 // bits, stages=6, warps=2)
        tiling = _spread_evenly(tiling, outputs, bits, shared_memory_bytes(device))
    elif rows <= 128:
        height = 32 if rows <= 32 or (is_narrow and rows <= 64) else 64
        if not is_wide:
            tiling = Tiling(rows=height, outputs=64, inputs=256, stages=5 if height == 32 else 4)
        elif height == 32:
            tiling = Tiling(rows=height, outputs=64, inputs=128, stages=3)
        else:
            tiling = Tiling(rows=height, outputs=128, inputs=128, stages=3, warps=8)
    elif triton.cdiv(rows, 256) * triton.cdiv(outputs, 128) < 0.9 * MULTIPROCESSORS:
        tiling = Tiling(rows=128, outputs=64, inputs=128, stages=3)
    else:
        tiling = Tiling(rows=256, outputs=128, inputs=64, stages=4, warps=8)
    return fit_stages(tiling, bits, shared_memory_bytes(device))


def _spread_evenly(tiling: Tiling, outputs: int, bits: int, shared_memory: int) -> Tiling:
    """With so many stages that no multiprocessor holds more than its share of the programs.

    Under dependent launch, they would otherwise crowd onto the first ones that fall idle.
    """
    share = min(triton.cdiv(outputs, tiling.outputs * MULTIPROCESSORS), _MAX_PROGRAMS_SHARING)
    buffers = shared_memory // (share + 1) // tiling.stage_bytes(bits) + 1
    return tiling._replace(stages=max(tiling.stages, buffers + 1))  # one stage is in registers
