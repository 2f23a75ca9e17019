"""Quantising 16-bit or random weights as they load, by rounding to the nearest code."""

import math

import torch
import torch.nn.functional as F

from specframe.core.math_utils import cdiv
from specframe.layers.quantization.packing import narrow
from specframe.layers.quantization.slabs import slabs
from specframe.model_loader.quantization import Scheme
from specframe_kernels.decoder.quantized_weight import (
    BAND_OUTPUTS,
    INT4_MIDPOINT,
    QuantizedWeight,
    concat_weights,
    pack_codes,
    pad_columns,
)

_LARGEST_CODES = {8: torch.finfo(torch.float8_e4m3fn).max, 4: INT4_MIDPOINT - 1}


def quantize(
    weight: torch.Tensor, scheme: Scheme, *, outputs: range, inputs: range, device: torch.device
) -> QuantizedWeight:
    """A part of `weight` [N, K], which may be on any device and is moved a slab at a time.

    The scales are those of the whole matrix, so the part's values do not depend on how it is split.
    """
    block = scheme.outputs_per_scale or 1
    skipped = outputs.start % block
    weight = weight[outputs.start - skipped : cdiv(outputs.stop, block) * block]
    rows = slabs(len(weight), weight.shape[1], math.lcm(block, BAND_OUTPUTS))
    rounded = concat_weights([_quantize_slab(weight[x].to(device).float(), scheme) for x in rows])
    assert isinstance(rounded, QuantizedWeight)
    return narrow(rounded, range(skipped, skipped + len(outputs)), inputs)


def _quantize_slab(weight: torch.Tensor, scheme: Scheme) -> QuantizedWeight:
    outputs, inputs = weight.shape
    group_size = scheme.group_size or inputs
    outputs_per_scale = scheme.outputs_per_scale or 1
    blocks = F.pad(weight, (0, -inputs % group_size, 0, -outputs % outputs_per_scale))
    blocks = blocks.unflatten(1, (-1, group_size)).unflatten(0, (-1, outputs_per_scale))
    largest = _LARGEST_CODES[scheme.bits]
    scales = (blocks.abs().amax((1, 3), keepdim=True) / largest).clamp(min=1e-12)
    if scheme.bits == 4:
        scales = scales.bfloat16()
    blocks = (blocks / scales).clamp_(-largest, largest)
    if scheme.bits == 4:
        codes = blocks.round_().add_(INT4_MIDPOINT).to(torch.uint8)
    else:
        codes = blocks.to(torch.float8_e4m3fn).view(torch.uint8)
    scales = pad_columns(scales[:, 0, :, 0].T)
    zeros = torch.full_like(scales, INT4_MIDPOINT, dtype=torch.uint8) if scheme.has_zeros else None
    return QuantizedWeight(
        bits=scheme.bits,
        outputs=outputs,
        inputs=inputs,
        group_size=group_size,
        outputs_per_scale=outputs_per_scale,
        codes=pack_codes(codes.flatten(2).flatten(0, 1)[:outputs, :inputs], scheme.bits),
        scales=scales,
        zeros=zeros,
    )
