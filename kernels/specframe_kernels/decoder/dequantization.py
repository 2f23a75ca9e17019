"""Dequantising a `QuantizedWeight` on a GPU: a tile in registers, or a whole matrix into memory.

Both run the same code, so a weight has the same bits either way.

After a `tl.join`, Triton regroups the inputs of a small `tl.dot`, which changes their rounding. So
words are broadcast and never joined, and tests/kernels/test_compilation.py looks for the effect.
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
    QuantizedWeight,
    Weight,
)
from specframe_kernels.launch import Pointer, Scalar, Tile, await_inputs, launch, uses_triton

HAS_PTX = tl.constexpr(not triton.knobs.runtime.interpret and torch.version.hip is None)

_BAND = tl.constexpr(BAND_OUTPUTS)
_TILE = tl.constexpr(TILE_INPUTS)
_MIDPOINT = tl.constexpr(INT4_MIDPOINT)
_INPUTS_PER_PROGRAM = 1024

# A selector's two digits are 8 + byte and byte, so that `prmt` extends the byte's sign.
_EXTEND_BYTES_PTX = tl.constexpr("""{
    .reg .b32 selectors;
    mad.lo.s32 selectors, $4, 256, $3;
    add.s32 selectors, selectors, 0x4400;
    prmt.b32 $0, $1, $2, selectors;
}""")


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> torch.Tensor:
    """One matrix [outputs, inputs], with the values by which `gemm` multiplies."""
    out = weight.codes.new_empty(weight.shape, dtype=dtype)
    if not uses_triton(out):
        return weight.dequantize(dtype)
    launch(
        _dequantize_kernel,
        (len(weight.codes) * triton.cdiv(weight.inputs, _INPUTS_PER_PROGRAM),),
        **weight_arguments(weight, _INPUTS_PER_PROGRAM),
        out=out,
        outputs=weight.outputs,
        inputs=weight.inputs,
        INPUTS=_INPUTS_PER_PROGRAM,
    )
    return out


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
def _spread(values: Tile, SPAN: tl.constexpr) -> Tile:
    """[N, spans] to [N, spans * SPAN]."""
    spread = tl.broadcast_to(values[:, :, None], [values.shape[0], values.shape[1], SPAN])
    return tl.reshape(spread, [values.shape[0], values.shape[1] * SPAN])


@triton.jit
def _extend_bytes(words: Tile, byte: Tile) -> Tile:
    """The signed `byte` of each word, as int16."""
    if HAS_PTX:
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
    if HAS_PTX:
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
    if HAS_PTX and left.dtype != tl.float32:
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
def words_per_band(inputs: Scalar, BITS: tl.constexpr) -> Scalar:
    return tl.cdiv(inputs, _TILE) * (_TILE * _BAND * BITS // 32)


@triton.jit
def code_positions() -> tuple[Tile, Tile]:
    """Each code's byte within its word, and its shift within that byte, on `_unpack`'s axes."""
    byte = tl.reshape(tl.arange(0, 4), [1, 1, 1, 2, 1, 2])
    nibble_shift = tl.reshape(tl.arange(0, 2) * 4, [1, 1, 2, 1, 1, 1])
    return byte, nibble_shift


@triton.jit
def dequantize_tile(
    words: Tile,
    byte: Tile,
    nibble_shift: Tile,
    scale: Tile,
    zero: Tile,
    BITS: tl.constexpr,
    SPAN: tl.constexpr,
    DTYPE: tl.constexpr,
) -> Tile:
    """[N, K], from the `words` of N / 8 bands, and `scale` and `zero` [N, K / SPAN] in float32.

    `zero` is None for symmetric codes. Conversions are slow, so a code's bits are read as a 16-bit
    float. That is the code times a tiny power of two, `UNIT`, for which the scale makes up.
    """
    codes = _unpack(words, byte, nibble_shift, BITS)
    if zero is None:
        zero = tl.full(scale.shape, _MIDPOINT, tl.float32)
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
def _dequantize_kernel(
    weight: Pointer,
    scales: Pointer,
    zeros: Pointer,
    scale_columns: Scalar,
    out: Pointer,
    outputs: Scalar,
    inputs: Scalar,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    OUTPUTS_PER_SCALE: tl.constexpr,
    SPAN: tl.constexpr,
    INPUTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    WORDS: tl.constexpr = INPUTS * _BAND * BITS // 32
    band = tl.program_id(0) // tl.cdiv(inputs, INPUTS)
    step = tl.program_id(0) % tl.cdiv(inputs, INPUTS)
    output = band * _BAND + tl.arange(0, _BAND)[:, None]
    await_inputs(PDL)

    band_words = words_per_band(inputs, BITS)
    word = step * WORDS + tl.arange(0, WORDS)[None, :]
    words = tl.load(weight + band.to(tl.int64) * band_words + word, mask=word < band_words, other=0)
    span_start = step * INPUTS + tl.arange(0, INPUTS // SPAN)[None, :] * SPAN
    index = span_start // GROUP_SIZE * scale_columns + output // OUTPUTS_PER_SCALE
    has_scale = (output < outputs) & (span_start < inputs)
    scale = tl.load(scales + index, mask=has_scale, other=0.0).to(tl.float32)
    zero = None if zeros is None else tl.load(zeros + index, mask=has_scale, other=0).to(tl.float32)
    byte, nibble_shift = code_positions()
    values = dequantize_tile(
        words, byte, nibble_shift, scale, zero, BITS, SPAN, out.dtype.element_ty
    )
    column = step * INPUTS + tl.arange(0, INPUTS)[None, :]
    inside = (output < outputs) & (column < inputs)
    tl.store(out + output.to(tl.int64) * inputs + column, values, mask=inside)
