"""Packing a part of a quantised matrix, which may be all of it, into the kernels' layout."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from specframe.core.math_utils import cdiv
from specframe.layers.quantization.slabs import slabs
from specframe_kernels.decoder.quantized_weight import (
    BAND_OUTPUTS,
    TILE_INPUTS,
    QuantizedWeight,
    pack_codes,
    pad_columns,
    unpack_codes,
)

# Given some outputs and some inputs, their codes on the device, a byte each.
CodeReader = Callable[[slice, slice], torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class QuantizedSource:
    """A matrix whose codes are read when they are needed. The fields are `QuantizedWeight`'s."""

    bits: int
    group_size: int
    outputs_per_scale: int
    read_codes: CodeReader
    scales: torch.Tensor
    zeros: torch.Tensor | None

    def pack(self, outputs: range, inputs: range, device: torch.device) -> QuantizedWeight:
        """An LM head is larger than a layer, so the codes are never on the device twice."""
        band_words = cdiv(len(inputs), TILE_INPUTS) * TILE_INPUTS * BAND_OUTPUTS * self.bits // 32
        num_bands = cdiv(len(outputs), BAND_OUTPUTS)
        codes = torch.empty(num_bands, band_words, dtype=torch.int32, device=device)
        for slab in slabs(len(outputs), len(inputs), BAND_OUTPUTS):
            bands = slice(slab.start // BAND_OUTPUTS, cdiv(slab.stop, BAND_OUTPUTS))
            part = self.read_codes(_as_slice(outputs[slab]), _as_slice(inputs))
            codes[bands] = pack_codes(part, self.bits)
        group_size, groups = _blocks_within(inputs, self.group_size)
        outputs_per_scale, columns = _blocks_within(outputs, self.outputs_per_scale)

        def cut(table: torch.Tensor) -> torch.Tensor:
            return pad_columns(table[groups[:, None], columns]).to(device)

        return QuantizedWeight(
            bits=self.bits,
            outputs=len(outputs),
            inputs=len(inputs),
            group_size=group_size,
            outputs_per_scale=outputs_per_scale,
            codes=codes,
            scales=cut(self.scales),
            zeros=None if self.zeros is None else cut(self.zeros),
        )


def narrow(weight: QuantizedWeight, outputs: range, inputs: range) -> QuantizedWeight:
    if (len(outputs), len(inputs)) == weight.shape:
        return weight
    codes = unpack_codes(weight.codes, weight.bits)
    source = QuantizedSource(
        bits=weight.bits,
        group_size=weight.group_size,
        outputs_per_scale=weight.outputs_per_scale,
        read_codes=lambda rows, columns: codes[rows, columns],
        scales=weight.scales,
        zeros=weight.zeros,
    )
    return source.pack(outputs, inputs, codes.device)


def _blocks_within(span: range, block_size: int) -> tuple[int, torch.Tensor]:
    """The size of blocks that tile `span`, and the index of the stored block that each lies in.

    A span that starts within a block and leaves it needs narrower blocks, which repeat its scales.
    """
    is_in_one_block = span[0] // block_size == span[-1] // block_size
    size = len(span) if is_in_one_block else math.gcd(block_size, span.start)
    return size, torch.arange(span.start, span.stop, size) // block_size


def _as_slice(span: range) -> slice:
    return slice(span.start, span.stop)
