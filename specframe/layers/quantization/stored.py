"""Reading a quantised module from each checkpoint format.

Below, the matrix is [N, K] and has G groups of inputs. An int32 holds eight 4-bit codes, from its
lowest bits up.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from specframe.core.math_utils import cdiv
from specframe.errors import SpecframeError
from specframe.layers.quantization.packing import CodeReader, QuantizedSource
from specframe.model_loader.quantization import FP8_BY_BLOCK, INT4_TENSORS, MARKING_TENSORS, Scheme
from specframe.model_loader.weights import Weights

_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ACTIVATION_TENSORS = ("input_scale", "input_zero_point", "output_scale", "activation_scale")


def is_quantized(weights: Weights, module: str) -> bool:
    if any(f"{module}.{mark}" in weights.shapes for mark in MARKING_TENSORS):
        return True
    name = f"{module}.weight"
    return name in weights.shapes and weights.mapped(name).element_size() == 1


@dataclass(frozen=True, kw_only=True)
class StoredModule:
    """A quantised linear layer in a checkpoint. A missing or misshapen tensor raises, by name."""

    weights: Weights
    name: str
    outputs: int
    inputs: int
    device: torch.device

    def open(self, schemes: Sequence[Scheme]) -> QuantizedSource:
        if not schemes and any(map(self._has, INT4_TENSORS)):
            raise SpecframeError(
                f"{self.name} of {self.weights.model} is packed, and its config.json has no "
                "quantization_config that says how"
            )
        # Draft heads come with DeepSeek's FP8 tensors and a config that does not mention them.
        scheme = max(schemes or [FP8_BY_BLOCK], key=self._likeness)
        if scheme.bits == 8:
            source = self._read_fp8(scheme)
        elif scheme.method == "compressed-tensors":
            source = self._read_pack_quantized(scheme)
        elif scheme.method == "gptq":
            source = self._read_gptq(scheme)
        else:
            source = self._read_awq(scheme)
        self._skip_unused_tensors()
        return source

    def _likeness(self, scheme: Scheme) -> tuple[bool, ...]:
        """compressed-tensors may have several schemes. The tensors show which is this module's."""
        return (
            (scheme.bits == 4) == self._has("weight_packed"),
            self.weights.shapes.get(f"{self.name}.weight_scale") == self._scale_shape(scheme),
            scheme.has_zeros == self._has("weight_zero_point"),
        )

    def _read_fp8(self, scheme: Scheme) -> QuantizedSource:
        """`weight` [N, K] times a scale for each block, for each output, or for all."""
        codes = self._tensor("weight", (self.outputs, self.inputs), torch.float8_e4m3fn)
        is_block = scheme.method == "fp8" and scheme.group_size is not None
        # A factor, despite its name. transformers calls a whole matrix's scale so too.
        suffix = "weight_scale_inv" if is_block or self._has("weight_scale_inv") else "weight_scale"
        shape = self._scale_shape(scheme)
        stored_shape = self.weights.shapes.get(f"{self.name}.{suffix}", shape)
        is_scalar = shape == (1, 1) and stored_shape in ((), (1,))
        scales = self._tensor(suffix, stored_shape if is_scalar else shape, *_SCALE_DTYPES)

        def read_codes(rows: slice, columns: slice) -> torch.Tensor:
            return codes[rows, columns].to(self.device).view(torch.uint8)

        return self._source(scheme, read_codes, scales.view(shape).T)

    def _read_pack_quantized(self, scheme: Scheme) -> QuantizedSource:
        """Codes [N, K / 8], scales [N, G] and zeros [N / 8, G]."""
        self._check_group_order("weight_g_idx", scheme)
        shape = self._scale_shape(scheme)
        packed = self._tensor("weight_packed", (self.outputs, cdiv(self.inputs, 8)), torch.int32)
        scales = self._tensor("weight_scale", shape, *_SCALE_DTYPES)
        zeros = None
        if scheme.has_zeros:
            zero_shape = (cdiv(self.outputs, 8), shape[1])
            zeros = _nibbles(self._tensor("weight_zero_point", zero_shape, torch.int32).T)

        def read_codes(rows: slice, columns: slice) -> torch.Tensor:
            return self._unpack(packed[rows], columns, _nibbles)

        return self._source(scheme, read_codes, scales.T, zeros)

    def _read_gptq(self, scheme: Scheme) -> QuantizedSource:
        """Codes [K / 8, N], scales [G, N] and zeros [G, N / 8]."""
        self._check_group_order("g_idx", scheme)
        packed = self._tensor("qweight", (cdiv(self.inputs, 8), self.outputs), torch.int32)
        scales, packed_zeros = self._scales_and_packed_zeros(scheme)
        zeros = (_nibbles(packed_zeros) + scheme.zero_offset) & 15

        def read_codes(rows: slice, columns: slice) -> torch.Tensor:
            return self._unpack(packed[:, rows].T, columns, _nibbles)

        return self._source(scheme, read_codes, scales, zeros)

    def _read_awq(self, scheme: Scheme) -> QuantizedSource:
        """Codes [K, N / 8], scales [G, N] and zeros [G, N / 8]."""
        packed = self._tensor("qweight", (self.inputs, cdiv(self.outputs, 8)), torch.int32)
        scales, packed_zeros = self._scales_and_packed_zeros(scheme)

        def read_codes(rows: slice, columns: slice) -> torch.Tensor:
            return self._unpack(packed[columns], rows, _awq_nibbles).T

        return self._source(scheme, read_codes, scales, _awq_nibbles(packed_zeros))

    def _scales_and_packed_zeros(self, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
        _, num_groups = self._scale_shape(scheme)
        return (
            self._tensor("scales", (num_groups, self.outputs), *_SCALE_DTYPES),
            self._tensor("qzeros", (num_groups, cdiv(self.outputs, 8)), torch.int32),
        )

    def _source(
        self,
        scheme: Scheme,
        read_codes: CodeReader,
        scales: torch.Tensor,
        zeros: torch.Tensor | None = None,
    ) -> QuantizedSource:
        """`scales` and `zeros` are [G, N]."""
        return QuantizedSource(
            bits=scheme.bits,
            group_size=scheme.group_size or self.inputs,
            outputs_per_scale=scheme.outputs_per_scale or self.outputs,
            read_codes=read_codes,
            scales=scales,
            zeros=zeros,
        )

    def _unpack(
        self, words: torch.Tensor, span: slice, nibbles_of: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        """The codes at `span` of the axis that `words` [m, n] packs. Other words are not read."""
        codes = nibbles_of(words[:, span.start // 8 : cdiv(span.stop, 8)].to(self.device))
        return codes.narrow(1, span.start % 8, span.stop - span.start)

    def _scale_shape(self, scheme: Scheme) -> tuple[int, int]:
        return (
            cdiv(self.outputs, scheme.outputs_per_scale or self.outputs),
            cdiv(self.inputs, scheme.group_size or self.inputs),
        )

    def _check_group_order(self, suffix: str, scheme: Scheme) -> None:
        if not self._has(suffix):
            return
        name = f"{self.name}.{suffix}"
        groups = self.weights.read(name, (self.inputs,), torch.int64, torch.device("cpu"))
        if not torch.equal(groups, torch.arange(self.inputs) // (scheme.group_size or self.inputs)):
            raise SpecframeError(
                f"{name} of {self.weights.model} puts the inputs in activation order, "
                "which is not supported"
            )

    def _skip_unused_tensors(self) -> None:
        # Activations are not quantised, so their scales have no use.
        for suffix in (*_ACTIVATION_TENSORS, "weight_shape"):
            self.weights.unread.discard(f"{self.name}.{suffix}")
        # Some quantisers write these as zeros where a model has none.
        for name in (f"{self.name}.bias", f"{self.name}.weight_zero_point"):
            if name in self.weights.unread and not self.weights.mapped(name).float().any():
                self.weights.unread.discard(name)

    def _has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.weights.shapes

    def _tensor(self, suffix: str, shape: Sequence[int], *dtypes: torch.dtype) -> torch.Tensor:
        """Mapped from its file, in its stored dtype."""
        name = f"{self.name}.{suffix}"
        tensor = self.weights.take(name, shape)
        if tensor.dtype not in dtypes:
            raise SpecframeError(
                f"{name} of {self.weights.model} has dtype {tensor.dtype}, "
                f"and its quantization calls for {' or '.join(map(str, dtypes))}"
            )
        return tensor


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    """int32 [m, n] as uint8 [m, 8 * n]."""
    pairs = words.flatten().contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=1).view(len(words), -1)


def _awq_nibbles(words: torch.Tensor) -> torch.Tensor:
    """An AWQ word holds its columns in the order 0, 2, 4, 6, 1, 3, 5, 7."""
    return _nibbles(words).unflatten(1, (-1, 2, 4)).mT.flatten(1)
