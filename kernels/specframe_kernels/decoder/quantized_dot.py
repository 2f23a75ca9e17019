"""The GEMM's inner loop for a `QuantizedWeight`, which it dequantises in registers.

A weight is rounded to the rows' dtype and then multiplied as in the 16-bit GEMM, in the same order
under every tiling. The weights are the left operand, the only one that Hopper's tensor cores take
from registers.

Triton unpacks in the tensor cores' layout only if every input of the unpacking is a load or a
constant, and else takes the result through shared memory. tests/kernels/test_compilation.py looks
for that.
"""

import triton
import triton.language as tl

from specframe_kernels.decoder.dequantization import (
    HAS_PTX,
    code_positions,
    dequantize_tile,
    words_per_band,
)
from specframe_kernels.decoder.quantized_weight import BAND_OUTPUTS
from specframe_kernels.decoder.tiles import weight_rows_of
from specframe_kernels.launch import Pointer, Scalar, Tile

_BAND = tl.constexpr(BAND_OUTPUTS)

_PREFETCH_PTX = tl.constexpr("""{
    .reg .pred asks;
    setp.gt.s32 asks, $2, 0;
    @asks cp.async.bulk.prefetch.L2.global [$1], $2;
    mov.b32 $0, 0;
}""")


@triton.jit
def _as_loaded(values: Tile, words: Pointer) -> Tile:
    """`values`, which are not negative, as the result of a load that reads nothing."""
    return tl.load(words + values, mask=values < 0, other=values)


@triton.jit
def _load_by_word(
    table: Pointer, columns: Scalar, row: Tile, column: Tile, position: Tile, mask: Tile
) -> Tile:
    """`table[row, column]` in float32, with `position` = `column % 4`. `mask` may be None.

    It is cut from its 32-bit word, since Triton prefetches no narrower load.
    """
    DTYPE: tl.constexpr = table.dtype.element_ty
    WIDTH: tl.constexpr = DTYPE.primitive_bitwidth
    PER_WORD: tl.constexpr = 32 // WIDTH
    words = table.to(tl.pointer_type(tl.int32)) + column // PER_WORD + row * (columns // PER_WORD)
    word = tl.load(words) if mask is None else tl.load(words, mask=mask, other=0)
    value = (word >> (position * WIDTH & 31)).to(tl.core.get_int_dtype(WIDTH, True))
    return value.to(DTYPE, bitcast=True).to(tl.float32)


@triton.jit
def prefetch_codes(
    codes: Pointer,
    num_bytes: Scalar,
    first_output: Scalar,
    outputs: Scalar,
    inputs: Scalar,
    BITS: tl.constexpr,
    GATED: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Start moving the first `num_bytes` of each of a tile's bands into L2. It needs sm_90."""
    band = weight_rows_of(first_output // _BAND, tl.cdiv(outputs, _BAND), OUTPUTS // _BAND, GATED)
    band_words = words_per_band(inputs, BITS)
    starts = codes + band.to(tl.int64)[:, None] * band_words
    # A tile has 16 threads for each band, and one of them asks.
    sizes = tl.where(tl.arange(0, 16) == 0, tl.minimum(num_bytes // 16 * 16, 4 * band_words), 0)
    tl.inline_asm_elementwise(_PREFETCH_PTX, "=r,l,r", [starts, sizes[None, :]], tl.int32, False, 1)


@triton.jit
def dot_quantized(
    rows: Tile,
    is_row: Tile,
    codes: Pointer,
    scales: Pointer,
    zeros: Pointer,
    scale_columns: Scalar,
    expert: Scalar,
    first_output: Scalar,
    outputs: Scalar,
    inputs: Scalar,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    OUTPUTS_PER_SCALE: tl.constexpr,
    SPAN: tl.constexpr,
    GATED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    IS_RAGGED: tl.constexpr,
) -> Tile:
    """[M, OUTPUTS] float32 in the order of `weight_rows_of`, from pointers [M, 1] to M rows."""
    ROWS: tl.constexpr = rows.shape[0]
    WORDS: tl.constexpr = INPUTS * _BAND * BITS // 32  # of a band, in one step
    byte, nibble_shift = code_positions()
    byte = _as_loaded(byte, codes)
    nibble_shift = _as_loaded(nibble_shift, codes)

    num_bands = tl.cdiv(outputs, _BAND)
    band = weight_rows_of(first_output // _BAND, num_bands, OUTPUTS // _BAND, GATED)[:, None]
    output = tl.reshape(band * _BAND + tl.arange(0, _BAND)[None, :], [OUTPUTS, 1])
    scale_column = tl.minimum(output, outputs - 1) // OUTPUTS_PER_SCALE
    position = _as_loaded(scale_column % 4, codes)
    first_group = expert * tl.cdiv(inputs, GROUP_SIZE)
    band_words = words_per_band(inputs, BITS)
    word = tl.arange(0, WORDS)[None, :]
    codes += (expert * num_bands + band).to(tl.int64) * band_words + word
    column = tl.arange(0, INPUTS)[None, :]
    rows += column
    span_start = tl.arange(0, INPUTS // SPAN)[None, :] * SPAN

    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for step in range(tl.cdiv(inputs, INPUTS)):
        first = step * INPUTS
        if IS_RAGGED:
            # The masks have the form that `dot_rows` needs for Triton 3.6.
            values = tl.load(rows + first, mask=is_row & (column < inputs - first), other=0.0)
            words = tl.load(codes + step * WORDS, mask=word < band_words - step * WORDS, other=0)
            has_scale = first + span_start < inputs
        else:
            values = tl.load(rows + first, mask=is_row, other=0.0)
            words = tl.load(codes + step * WORDS)
            has_scale = None
        group = first_group + ((first + span_start).to(tl.uint32) // GROUP_SIZE).to(tl.int32)
        scale = _load_by_word(scales, scale_columns, group, scale_column, position, has_scale)
        zero = None
        if zeros is not None:
            zero = _load_by_word(zeros, scale_columns, group, scale_column, position, has_scale)
        factors = dequantize_tile(words, byte, nibble_shift, scale, zero, BITS, SPAN, values.dtype)
        total = tl.dot(factors, tl.trans(values), total, "ieee")
        if HAS_PTX:
            # Reading the sums makes this step's multiplications finish. Triton 3.6 would let the
            # next step overwrite weights that they have yet to read (triton-lang/triton#9433).
            total = tl.inline_asm_elementwise(
                "mov.b32 $0, $1;", "=f,f", [total], tl.float32, True, 1
            )

    if GATED:  # from bands of gates and of values in turn
        total = tl.permute(tl.reshape(total, [OUTPUTS // (2 * _BAND), 2, _BAND, ROWS]), 0, 2, 1, 3)
    return tl.trans(tl.reshape(total, [OUTPUTS, ROWS]))
