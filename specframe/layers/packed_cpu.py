"""torch's packed weight layouts for float32 on the CPU.

On the CPU, the cost of a GEMM with a few rows decides whether speculation pays. It should be bound
by reading the weights, but `F.linear` takes twice as long or more for five rows as for one. Two of
torch's packed layouts do not. Their ops are private, so where they are missing only speed is lost.
"""

import math
import os
from collections.abc import Callable

import torch

Gemm = Callable[[torch.Tensor], torch.Tensor]

# oneDNN lays weights out for the rows that it is told to expect; any hint above 1 suits us.
_EXPECTED_ROWS = 16

# oneDNN compiles a kernel of about 0.5 MB for each GEMM shape, so for each prompt length, and it
# and torch each cache 1,024. A decode step needs under 32. The limits can be set only through the
# environment, which is read when the process first uses oneDNN.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
os.environ.setdefault("LRU_CACHE_CAPACITY", "32")


def fbgemm_gemm(weight: torch.Tensor, bias: torch.Tensor | None) -> Gemm | None:
    """Float32 arithmetic on weights stored in 16 bits, for checkpoints that hold no more than that.

    A bf16 value is a float16 value too, unless it is huge or tiny. If the largest weight is at
    least a half, what a tiny one loses is below float32's own rounding of the largest. A power of
    two brings any other matrix there.
    """
    ops = torch.ops.quantized
    if torch.backends.quantized.engine not in ("x86", "fbgemm") or not (
        hasattr(ops, "linear_prepack_fp16") and hasattr(ops, "linear_dynamic_fp16")
    ):
        return None
    peak = float(weight.abs().max())
    scale = 1.0 if 0.5 <= peak < 2**15 else 2.0 ** -math.frexp(peak)[1]
    if scale != 1:
        weight = weight * scale
        bias = None if bias is None else bias * scale
    if not (weight.half() - weight).abs_().max() <= 2**-24 * peak * scale:
        return None
    packed = ops.linear_prepack_fp16(weight, bias)
    multiply = ops.linear_dynamic_fp16.default
    if scale == 1:
        return lambda rows: multiply(rows, packed)
    return lambda rows: multiply(rows, packed).div_(scale)


def onednn_gemm(weight: torch.Tensor, bias: torch.Tensor | None) -> Gemm | None:
    ops = torch.ops.mkldnn
    if not torch.backends.mkldnn.is_available() or not (
        hasattr(ops, "_reorder_linear_weight") and hasattr(ops, "_linear_pointwise")
    ):
        return None
    packed = ops._reorder_linear_weight(weight, _EXPECTED_ROWS)
    multiply = ops._linear_pointwise.default
    return lambda rows: multiply(rows, packed, bias, "none", [], "")
