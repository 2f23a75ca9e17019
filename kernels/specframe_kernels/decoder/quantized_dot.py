"""The GEMM's inner loop for a `QuantizedWeight`, which it dequantises in registers.

A weight is rounded to the rows' dtype and then multiplied as in the 16-bit GEMM, in the same order
under every tiling. The weights are the left operand, the only one that Hopper's tensor cores take
from registers.

Two habits of Triton's compiler shape this code. It unpacks in the tensor cores' layout only if
every input of the unpacking is a load or a constant, and else takes the result through shared
memory. And after a `tl.join` it regroups the inputs of small tiles, which changes their rounding,
so words are broadcast and never joined. tests/kernels/test_compilation.py looks for both effects.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from specframe_kernels.decoder.quantized_weight import (
    BAND_OUTPUTS,
    INT4_MIDPOINT,
    TILE_INPUTS,
    Weight,
)
from specframe_kernels.decoder.tiles import weight_rows_of
from specframe_kernels.launch import Pointer, Scalar, Tile

_BAND = tl.constexpr(BAND_OUTPUTS)
_TILE = tl.constexpr(TILE_INPUTS)
_MIDPOINT = tl.constexpr(INT4_MIDPOINT)
_HAS_PTX = tl.constexpr(not triton.knobs.runtime.interpret and torch.version.hip is None)

# A selector's two digits are 8 + byte and byte, so that `prmt` extends the byte's sign.
_EXTEND_BYTES_PTX = tl.constexpr("""{
    .reg .b32 selectors;
    mad.lo.s32 selectors, $4, 256, $3;
    add.s32 selectors, selectors, 0x4400;
    prmt.b32 $0, $1, $2, selectors;
}""")
_PREFETCH_PTX = tl.constexpr("""{
    .reg .pred asks;
    setp.gt.s32 asks, $2, 0;
    @asks cp.async.bulk.prefetch.L2.global [$1], $2;
    mov.b32 $0, 0;
}""")


def weight_arguments(weight: Weight, depth: int) -> dict[str, Any]:
    """The arguments by which a kernel takes either kind of weight, `depth` inputs at a time."""
    if isinstance(weight, torch.Tensor):
        unused = (
            "scales",
            "zeros",
            "scale_columns",
            "BITS",
            "GROUP_SIZE",
            "OUTPUTS_PER_SCALE",
            "SPAN",
        )
        return {"weight": weight, **dict.fromkeys(unused)}
    is_one_group = weight.group_size >= weight.inputs
    return {
        "weight": weight.codes,
        "scales": weight.scales,
        "zeros": weight.zeros,
        "scale_columns": weight.scales.shape[-1],
        "BITS": weight.bits,
        "GROUP_SIZE": weight.group_size,
        "OUTPUTS_PER_SCALE": weight.outputs_per_scale,
        # The most neighbouring inputs of a step that always share their scale.
        "SPAN": depth if is_one_group else math.gcd(weight.group_size, depth),
    }


@triton.jit
def _as_loaded(values: Tile, words: Pointer) -> Tile:
    """`values`, which are not negative, as the result of a load that reads nothing."""
    return tl.load(words + values, mask=values < 0, other=values)


@triton.jit
def _load_by_word(array: Pointer, index: Tile, position: Tile, mask: Tile) -> Tile:
    """`array[index]` in float32, with `position` = `index % 4`.

    It is cut from its 32-bit word, since Triton prefetches no narrower load.
    """
    DTYPE: tl.constexpr = array.dtype.element_ty
    WIDTH: tl.constexpr = DTYPE.primitive_bitwidth
    words = array.to(tl.pointer_type(tl.int32))
    word = tl.load(words + index // (32 // WIDTH), mask=mask, other=0) >> (position * WIDTH & 31)
    return word.to(tl.core.get_int_dtype(WIDTH, True)).to(DTYPE, bitcast=True).to(tl.float32)


@triton.jit
def _spread(values: Tile, SPAN: tl.constexpr) -> Tile:
    """[N, spans] to [N, spans * SPAN]."""
    spread = tl.broadcast_to(values[:, :, None], [values.shape[0], values.shape[1], SPAN])
    return tl.reshape(spread, [values.shape[0], values.shape[1] * SPAN])


@triton.jit
def _extend_bytes(words: Tile, byte: Tile) -> Tile:
    """The signed `byte` of each word, as int16."""
    if _HAS_PTX:
        operands = [words, byte * 0x11 + 0x80]
        result = tl.inline_asm_elementwise(
            _EXTEND_BYTES_PTX, "=r,r,r,r,r", operands, tl.int16, True, 2
        )
    else:
        result = (words >> byte * 8).to(tl.int8).to(tl.int16)
    return result


@triton.jit
def _shift_and_mask(values: Tile, SHIFT: tl.constexpr, MASK: tl.constexpr) -> Tile:
    """Of int16 values. The mask's lowest `SHIFT` bits are clear."""
    if _HAS_PTX:
        PTX: tl.constexpr = _shift_and_mask_ptx(SHIFT, MASK)
        result = tl.inline_asm_elementwise(PTX, "=r,r", [values], tl.int16, True, 2)
    else:
        result = (values.to(tl.int32) << SHIFT & MASK).to(tl.int16)
    return result


@triton.constexpr_function
def _shift_and_mask_ptx(shift: int, mask: int) -> str:
    return f"shl.b32 $0, $1, {shift}; and.b32 $0, $0, {mask << 16 | mask:#x};"


@triton.jit
def _fma(left: Tile, right: Tile, addend: Tile) -> Tile:
    """Two 16-bit values an instruction, which the compiler does not always find by itself."""
    if _HAS_PTX and left.dtype != tl.float32:
        PTX: tl.constexpr = (
            "fma.rn.bf16x2 $0, $1, $2, $3;"
            if left.dtype == tl.bfloat16
            else "fma.rn.f16x2 $0, $1, $2, $3;"
        )
        result = tl.inline_asm_elementwise(
            PTX, "=r,r,r,r", [left, right, addend], left.dtype, True, 2
        )
    else:
        result = left * right + addend
    return result


@triton.jit
def _unpack(words: Tile, byte: Tile, nibble_shift: Tile, BITS: tl.constexpr) -> Tile:
    """[bands * 8, inputs] int16, from `words` [bands, inputs * BITS / 4]. See `pack_codes`."""
    BANDS: tl.constexpr = words.shape[0]
    TILES: tl.constexpr = words.shape[1] // (16 * BITS)
    words = tl.reshape(words, [BANDS, TILES, _BAND, 4, BITS // 2])
    # [output, word of the tile, nibble, half, lane, last]
    words = tl.reshape(
        tl.permute(words, 0, 2, 1, 4, 3), [BANDS * _BAND, TILES * BITS // 2, 1, 1, 4, 1]
    )
    if BITS == 4:
        words = words >> nibble_shift & 0x0F0F0F0F
    return tl.reshape(_extend_bytes(words, byte), [BANDS * _BAND, TILES * _TILE])


@triton.jit
def _dequantize(
    codes: Tile,
    scale: Tile,
    zero: Tile,
    BITS: tl.constexpr,
    SPAN: tl.constexpr,
    DTYPE: tl.constexpr,
) -> Tile:
    """From int16 `codes` [N, K], and `scale` and `zero` [N, K / SPAN] in float32.

    Conversions are slow, so a code's bits are read as a 16-bit float. That is the code times a
    tiny power of two, `UNIT`, for which the scale makes up.
    """
    IS_BF16: tl.constexpr = tl.bfloat16 == DTYPE
    FP8_UNIT: tl.constexpr = 2.0**-120 if IS_BF16 else 2.0**-8
    INT4_UNIT: tl.constexpr = 2.0**-6 if IS_BF16 else 2.0**-9
    UNIT: tl.constexpr = FP8_UNIT if BITS == 8 else INT4_UNIT
    if BITS == 8:
        codes = _shift_and_mask(codes, 4 if IS_BF16 else 7, 0x87F0 if IS_BF16 else 0xBF80)
    values = codes.to(tl.bfloat16 if IS_BF16 else tl.float16, bitcast=True).to(DTYPE)
    if BITS == 4:  # a subnormal number, times the largest power of two
        gain = tl.full(values.shape, 2.0**127 if IS_BF16 else 2.0**15, DTYPE)
        values = _fma(values, gain, _spread((zero * -UNIT).to(DTYPE), SPAN))
    return _fma(
        values, _spread((scale * (1 / UNIT)).to(DTYPE), SPAN), tl.full(values.shape, 0, DTYPE)
    )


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
    band_words = tl.cdiv(inputs, _TILE) * (_TILE * _BAND * BITS // 32)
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
    byte = _as_loaded(tl.reshape(tl.arange(0, 4), [1, 1, 1, 2, 1, 2]), codes)
    nibble_shift = _as_loaded(tl.reshape(tl.arange(0, 2) * 4, [1, 1, 2, 1, 1, 1]), codes)

    num_bands = tl.cdiv(outputs, _BAND)
    band = weight_rows_of(first_output // _BAND, num_bands, OUTPUTS // _BAND, GATED)[:, None]
    output = tl.reshape(band * _BAND + tl.arange(0, _BAND)[None, :], [OUTPUTS, 1])
    scale_column = tl.minimum(output, outputs - 1) // OUTPUTS_PER_SCALE
    position = _as_loaded(scale_column % 4, codes)
    first_scale = expert * tl.cdiv(inputs, GROUP_SIZE) * scale_columns + scale_column
    band_words = tl.cdiv(inputs, _TILE) * (_TILE * _BAND * BITS // 32)
    word = tl.arange(0, WORDS)[None, :]
    codes += (expert * num_bands + band).to(tl.int64) * band_words + word
    column = tl.arange(0, INPUTS)[None, :]
    rows += column
    span_start = tl.arange(0, INPUTS // SPAN)[None, :] * SPAN

    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for step in range(tl.cdiv(inputs, INPUTS)):
        first = step * INPUTS
        if IS_RAGGED:
            values = tl.load(rows + first, mask=is_row & (first + column < inputs), other=0.0)
            words = tl.load(codes + step * WORDS, mask=step * WORDS + word < band_words, other=0)
        else:
            values = tl.load(rows + first, mask=is_row, other=0.0)
            words = tl.load(codes + step * WORDS)
        index = first_scale + (first + span_start) // GROUP_SIZE * scale_columns
        has_scale = first + span_start < inputs
        scale = _load_by_word(scales, index, position, has_scale)
        if zeros is None:
            zero = tl.full(scale.shape, _MIDPOINT, tl.float32)
        else:
            zero = _load_by_word(zeros, index, position, has_scale)
        unpacked = _unpack(words, byte, nibble_shift, BITS)
        factors = _dequantize(unpacked, scale, zero, BITS, SPAN, values.dtype)
        total = tl.dot(factors, tl.trans(values), total, "ieee")
        if _HAS_PTX:
            # Reading the sums makes this step's multiplications finish. Triton 3.6 would let the
            # next step overwrite weights that they have yet to read (triton-lang/triton#9433).
            total = tl.inline_asm_elementwise(
                "mov.b32 $0, $1;", "=f,f", [total], tl.float32, True, 1
            )

    if GATED:  # from bands of gates and of values in turn
        total = tl.permute(tl.reshape(total, [OUTPUTS // (2 * _BAND), 2, _BAND, ROWS]), 0, 2, 1, 3)
    return tl.trans(tl.reshape(total, [OUTPUTS, ROWS]))
