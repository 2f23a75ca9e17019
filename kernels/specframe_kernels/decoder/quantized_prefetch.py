"""Moving the start of a quantised tile into L2 while the previous kernel runs. It needs sm_90."""

import triton
import triton.language as tl

from specframe_kernels.decoder.dequantization import words_per_band
from specframe_kernels.decoder.quantized_weight import BAND_OUTPUTS
from specframe_kernels.decoder.tiles import weight_rows_of
from specframe_kernels.launch import Pointer, Scalar, Tile

_BAND = tl.constexpr(BAND_OUTPUTS)

_PREFETCH_BYTES_PTX = tl.constexpr("""{
    .reg .pred asks;
    setp.gt.s32 asks, $2, 0;
    @asks cp.async.bulk.prefetch.L2.global [$1], $2;
    mov.b32 $0, 0;
}""")
_PREFETCH_LINE_PTX = tl.constexpr("prefetch.global.L2 [$1]; mov.b32 $0, 0;")


@triton.jit
def _prefetch_lines(pointers: Tile) -> None:
    tl.inline_asm_elementwise(_PREFETCH_LINE_PTX, "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def prefetch_tile(
    codes: Pointer,
    scales: Pointer,
    zeros: Pointer,
    scale_columns: Scalar,
    band_bytes: Scalar,
    first_output: Scalar,
    outputs: Scalar,
    inputs: Scalar,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    OUTPUTS_PER_SCALE: tl.constexpr,
    GATED: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """The first `band_bytes` of each band's codes, and the scales and zeros of its first groups."""
    band = weight_rows_of(first_output // _BAND, tl.cdiv(outputs, _BAND), OUTPUTS // _BAND, GATED)
    lane = tl.arange(0, 32)[None, :]  # a tile has at most a warp for each band

    group = tl.minimum(lane, tl.cdiv(inputs, GROUP_SIZE) - 1)
    index = group * scale_columns + band[:, None] * _BAND // OUTPUTS_PER_SCALE
    _prefetch_lines(scales + index)
    if zeros is not None:
        _prefetch_lines(zeros + index)

    band_words = words_per_band(inputs, BITS)
    starts = codes + band.to(tl.int64)[:, None] * band_words
    sizes = tl.where(lane == 0, tl.minimum(band_bytes // 16 * 16, 4 * band_words), 0)
    tl.inline_asm_elementwise(_PREFETCH_BYTES_PTX, "=r,l,r", [starts, sizes], tl.int32, False, 1)
