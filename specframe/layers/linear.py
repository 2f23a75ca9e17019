"""The linear layer, and the linear methods that hold its weights and choose its GEMM."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from specframe.layers.packed_cpu import Gemm, fbgemm_gemm, onednn_gemm
from specframe_kernels.decoder.cublas import agrees_with_our_gemm, linear_without_split_k
from specframe_kernels.decoder.dense_tiling import is_faster_than_cublas
from specframe_kernels.decoder.dequantization import dequantize
from specframe_kernels.decoder.gemm import gemm
from specframe_kernels.decoder.pointwise import concat_rows, silu_and_mul
from specframe_kernels.decoder.quantized_tiling import is_faster_dequantized
from specframe_kernels.decoder.quantized_weight import QuantizedWeight, Weight


class LinearMethod(ABC):
    nbytes: int  # of the weights, as they lie in memory

    @abstractmethod
    def apply(self, rows: torch.Tensor) -> torch.Tensor:
        """[T, K] to [T, N]."""

    def apply_gated(self, rows: torch.Tensor) -> torch.Tensor:
        return silu_and_mul(self.apply(rows))


class UnquantizedMethod(LinearMethod):
    """Our GEMM or cuBLAS, whichever is faster. With `reproducible`, both give the same bits."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, reproducible: bool) -> None:
        self.nbytes = weight.nbytes
        self._weight = weight
        self._bias = bias
        self._reproducible = reproducible

    def apply(self, rows: torch.Tensor) -> torch.Tensor:
        if self._uses_our_gemm(rows):
            return gemm(rows, self._weight, self._bias)
        if self._reproducible and _suits_a_kernel(rows):
            return linear_without_split_k(rows.contiguous(), self._weight, self._bias)
        return F.linear(rows, self._weight, self._bias)

    def apply_gated(self, rows: torch.Tensor) -> torch.Tensor:
        if self._uses_our_gemm(rows):
            return gemm(rows, self._weight, self._bias, gated=True)
        return super().apply_gated(rows)

    def _uses_our_gemm(self, rows: torch.Tensor) -> bool:
        if not _suits_a_kernel(rows):
            return False
        if is_faster_than_cublas(len(rows), self._weight):
            return True
        return self._reproducible and not agrees_with_our_gemm(len(rows), self._weight, self._bias)


def _suits_a_kernel(rows: torch.Tensor) -> bool:
    return rows.is_cuda and rows.ndim == 2 and not rows.requires_grad


class PackedCpuMethod(LinearMethod):
    def __init__(self, packed_gemm: Gemm, nbytes: int) -> None:
        self.nbytes = nbytes
        self._gemm = packed_gemm

    def apply(self, rows: torch.Tensor) -> torch.Tensor:
        return self._gemm(rows)


class QuantizedMethod(LinearMethod):
    """FP8 or INT4 weights, which our GEMM dequantises as it reads them.

    For many rows they are dequantised first, which gives the same bits.
    """

    def __init__(self, weight: QuantizedWeight, bias: torch.Tensor | None) -> None:
        self.nbytes = weight.nbytes
        self._weight = weight
        self._bias = bias

    def apply(self, rows: torch.Tensor) -> torch.Tensor:
        if rows.ndim != 2 or rows.requires_grad:  # as when a head is trained through the LM head
            return F.linear(rows, self._weight.dequantize(rows.dtype), self._bias)
        if is_faster_dequantized(rows, self._weight):
            return self._dequantized(rows.dtype).apply(rows)
        return gemm(rows, self._weight, self._bias)

    def apply_gated(self, rows: torch.Tensor) -> torch.Tensor:
        if is_faster_dequantized(rows, self._weight):
            return self._dequantized(rows.dtype).apply_gated(rows)
        return gemm(rows, self._weight, self._bias, gated=True)

    def _dequantized(self, dtype: torch.dtype) -> UnquantizedMethod:
        return UnquantizedMethod(dequantize(self._weight, dtype), self._bias, reproducible=True)


class SplitMethod(LinearMethod):
    """A GEMM for each part of the outputs, where the parts are stored in different ways."""

    def __init__(self, parts: Sequence[LinearMethod]) -> None:
        self.nbytes = sum(part.nbytes for part in parts)
        self._parts = parts

    def apply(self, rows: torch.Tensor) -> torch.Tensor:
        return concat_rows([part.apply(rows) for part in self._parts])


class Linear:
    """`weight` is [N, K], or a list of matrices whose outputs are to lie side by side."""

    def __init__(
        self,
        weight: Weight | list[Weight],
        bias: torch.Tensor | None = None,
        *,
        reproducible: bool = False,
    ) -> None:
        weights = weight if isinstance(weight, list) else [weight]
        sizes = [each.shape[0] for each in weights]
        biases = [None] * len(sizes) if bias is None else bias.split(sizes)
        methods = [_method_for(*pair, reproducible) for pair in zip(weights, biases, strict=True)]
        self.method = methods[0] if len(methods) == 1 else SplitMethod(methods)
        self._out_features = sum(sizes)

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        if rows.numel() == 0:
            return rows.new_empty(*rows.shape[:-1], self._out_features)
        return self.method.apply(rows)

    def gated(self, rows: torch.Tensor) -> torch.Tensor:
        """silu(the first half of the outputs) * the second half."""
        if rows.numel() == 0:
            return rows.new_empty(0, self._out_features // 2)
        return self.method.apply_gated(rows)


def _method_for(weight: Weight, bias: torch.Tensor | None, reproducible: bool) -> LinearMethod:
    if isinstance(weight, QuantizedWeight):
        return QuantizedMethod(weight, bias)
    if weight.device.type == "cpu" and weight.dtype == torch.float32:
        if packed_gemm := fbgemm_gemm(weight, bias):
            return PackedCpuMethod(packed_gemm, nbytes=2 * weight.numel())
        if packed_gemm := onednn_gemm(weight, bias):
            return PackedCpuMethod(packed_gemm, nbytes=weight.nbytes)
    return UnquantizedMethod(weight, bias, reproducible)
