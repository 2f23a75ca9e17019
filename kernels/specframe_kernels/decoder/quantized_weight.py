"""The layout in memory of FP8 and INT4 weights, whatever checkpoint they came from.

Codes lie in the order in which the tensor cores take them, so that a thread reads its own with one
load. A band is 8 outputs, and is stored in tiles of 64 inputs. Within a tile, the code of input
`16 * step + 8 * half + 2 * lane + last` is at [output, lane, step, half, last]. With 4 bits, two
neighbouring steps share their bytes, and the even one has the low bits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F

BAND_OUTPUTS = 8
TILE_INPUTS = 64
INT4_MIDPOINT = 8  # the zero point of symmetric codes
SCALE_COLUMNS_MULTIPLE = 4  # so that each row of scales or zeros starts a 32-bit word


@dataclass(frozen=True, kw_only=True)
class QuantizedWeight:
    """A matrix [outputs, inputs], or one for each expert along a first axis of every tensor.

    With 8 `bits` a weight is its e4m3 code times its scale, and with 4 it is (code - zero) * scale.
    A scale serves `group_size` inputs of `outputs_per_scale` outputs.
    """

    bits: int
    outputs: int
    inputs: int
    group_size: int
    outputs_per_scale: int
    codes: torch.Tensor  # [bands, words] int32, from `pack_codes`
    scales: torch.Tensor  # [groups, columns] in 16 or 32 bits, from `pad_columns`
    zeros: torch.Tensor | None  # like `scales`, in uint8; None for symmetric codes

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-2], self.outputs, self.inputs)

    @property
    def nbytes(self) -> int:
        zero_bytes = 0 if self.zeros is None else self.zeros.nbytes
        return self.codes.nbytes + self.scales.nbytes + zero_bytes

    def __getitem__(self, expert: int) -> Self:
        zeros = None if self.zeros is None else self.zeros[expert]
        return replace(self, codes=self.codes[expert], scales=self.scales[expert], zeros=zeros)

    def dequantize(
        self, dtype: torch.dtype, start: int = 0, stop: int | None = None
    ) -> torch.Tensor:
        """Rows of one matrix, from `start`, which must begin a band, up to `stop`."""
        stop = self.outputs if stop is None else min(stop, self.outputs)
        bands = self.codes[start // BAND_OUTPUTS : math.ceil(stop / BAND_OUTPUTS)]
        codes = unpack_codes(bands, self.bits)[: stop - start]
        num_groups = len(self.scales)
        if excess := codes.shape[1] - num_groups * self.group_size:
            codes = F.pad(codes, (0, -excess))
        codes = codes.unflatten(1, (num_groups, self.group_size))
        columns = torch.arange(start, stop, device=codes.device) // self.outputs_per_scale
        exact = torch.promote_types(dtype, torch.float32)
        if self.bits == 8:
            values = _e4m3_values(codes, exact)
        else:
            values = codes.to(exact)
            values -= INT4_MIDPOINT if self.zeros is None else self.zeros.T[columns, :, None]
        values *= self.scales.T[columns, :, None].to(exact)
        return values.flatten(1)[:, : self.inputs].to(dtype)


Weight = torch.Tensor | QuantizedWeight


def _e4m3_values(codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """torch's own conversion takes 20 times as long on the CPU.

    With a clear bit after its sign, a code is the float16 for its value / 256.
    """
    bits = codes.view(torch.int8).to(torch.int16).mul_(128).bitwise_and_(~0x4000)
    return bits.view(torch.float16).to(dtype).mul_(256)


def pack_codes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """[bands, words] int32, from [outputs, inputs] uint8 with one code in each."""
    outputs, inputs = codes.shape
    codes = F.pad(codes, (0, -inputs % TILE_INPUTS, 0, -outputs % BAND_OUTPUTS))
    # [band, output, tile, step, half, lane, last]
    codes = codes.reshape(len(codes) // BAND_OUTPUTS, BAND_OUTPUTS, -1, 4, 2, 4, 2)
    if bits == 4:
        codes = codes[:, :, :, 0::2] | codes[:, :, :, 1::2] << 4
    return codes.permute(0, 2, 1, 5, 3, 4, 6).flatten(1).view(torch.int32)


def unpack_codes(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The inverse of `pack_codes`, with its padding."""
    # [band, tile, output, lane, word, half], where an element is the two bytes of `last`
    pairs = words.view(torch.int16).reshape(len(words), -1, BAND_OUTPUTS, 4, bits // 2, 2)
    pairs = pairs.permute(0, 2, 1, 4, 5, 3).contiguous()
    if bits == 4:
        pairs = torch.stack([pairs & 0x0F0F, pairs >> 4 & 0x0F0F], dim=4)
    return pairs.view(torch.uint8).reshape(len(words) * BAND_OUTPUTS, -1)


def pad_columns(table: torch.Tensor) -> torch.Tensor:
    """Scales or zeros [groups, columns] as `QuantizedWeight` holds them."""
    return F.pad(table, (0, -table.shape[1] % SCALE_COLUMNS_MULTIPLE)).contiguous()


def have_one_format(first: Weight, second: Weight) -> bool:
    if isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor):
        return type(first) is type(second)
    formats = {(x.bits, x.group_size, x.scales.dtype, x.zeros is None) for x in (first, second)}
    return len(formats) == 1


def can_concat(first: Weight, second: Weight) -> bool:
    ends_a_band = isinstance(first, torch.Tensor) or first.outputs % BAND_OUTPUTS == 0
    return ends_a_band and have_one_format(first, second)


def concat_weights(weights: Sequence[Weight]) -> Weight:
    """One matrix with the outputs of all. Each must pass `can_concat` with the next."""
    if len(weights) == 1:
        return weights[0]
    parts = [each for each in weights if isinstance(each, QuantizedWeight)]
    if not parts:
        return torch.cat([each for each in weights if isinstance(each, torch.Tensor)])
    # A part that ends within a block of scales makes all blocks narrower.
    width = math.gcd(*(x.outputs_per_scale for x in parts), *(x.outputs for x in parts[:-1]))

    def concat_columns(tables: Sequence[torch.Tensor]) -> torch.Tensor:
        columns = []
        for part, table in zip(parts, tables, strict=True):
            table = table.repeat_interleave(part.outputs_per_scale // width, dim=1)
            columns.append(table[:, : math.ceil(part.outputs / width)])
        return pad_columns(torch.cat(columns, dim=1))

    zeros = [part.zeros for part in parts if part.zeros is not None]
    return replace(
        parts[0],
        outputs=sum(part.outputs for part in parts),
        outputs_per_scale=width,
        codes=torch.cat([part.codes for part in parts]),
        scales=concat_columns([part.scales for part in parts]),
        zeros=concat_columns(zeros) if zeros else None,
    )


def stack_weights(weights: Sequence[Weight]) -> Weight:
    """The experts' matrices, which have one format and shape, along a new first axis."""
    parts = [each for each in weights if isinstance(each, QuantizedWeight)]
    if not parts:
        return torch.stack([each for each in weights if isinstance(each, torch.Tensor)])
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return replace(
        parts[0],
        codes=torch.stack([part.codes for part in parts]),
        scales=torch.stack([part.scales for part in parts]),
        zeros=torch.stack(zeros) if zeros else None,
    )
