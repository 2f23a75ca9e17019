import dataclasses

import pytest
import torch

from specframe_kernels.decoder import gemm as gemm_module
from specframe_kernels.decoder.dequantization import dequantize
from specframe_kernels.decoder.experts import apply_experts
from specframe_kernels.decoder.gemm import choose_quantized_tiling, gemm
from specframe_kernels.decoder.quantized_weight import (
    QuantizedWeight,
    concat_weights,
    pack_codes,
    pad_columns,
    stack_weights,
)
from support.backends import TRITON

# Bits, group size, outputs for each scale, the scales' dtype, and whether there are zeros.
FORMATS = {
    "fp8 by block": (8, 128, 16, torch.float32, False),
    "fp8 by channel": (8, None, 1, torch.bfloat16, False),
    "int4": (4, 128, 1, torch.bfloat16, False),
    "int4 with zeros": (4, 48, 1, torch.float16, True),
}
# The interpreter has no bf16 arithmetic.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def random_weight(format, outputs, inputs, device=TRITON.device):
    """A weight that has every code, and its values in float64."""
    bits, group_size, outputs_per_scale, scale_dtype, has_zeros = FORMATS[format]
    group_size = group_size or inputs
    shape = (-(-inputs // group_size), -(-outputs // outputs_per_scale))
    codes = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8, device=device)
    scales = (0.2 + torch.rand(shape, device=device)) / (100 if bits == 8 else 4) / inputs**0.5
    scales = scales.to(scale_dtype)
    zeros = torch.randint_like(scales, 16, dtype=torch.uint8) if has_zeros else None

    def spread(table):
        table = table.T.repeat_interleave(outputs_per_scale, 0).repeat_interleave(group_size, 1)
        return table[:outputs, :inputs].double()

    if bits == 8:
        codes[codes & 127 == 127] = 0  # NaN
        values = codes.view(torch.float8_e4m3fn).double()
    else:
        values = codes.double() - (spread(zeros) if has_zeros else 8)
    weight = QuantizedWeight(
        bits=bits,
        outputs=outputs,
        inputs=inputs,
        group_size=group_size,
        outputs_per_scale=outputs_per_scale,
        codes=pack_codes(codes, bits),
        scales=pad_columns(scales),
        zeros=pad_columns(zeros) if has_zeros else None,
    )
    return weight, values * spread(scales)


def assert_near(actual, expected):
    error = (actual - expected).abs().max() / expected.abs().max()
    assert error < TOLERANCES[actual.dtype]


@pytest.mark.parametrize("format", FORMATS)
def test_parts_of_any_size_concatenate_and_dequantize_exactly(format):
    weights, values = zip(*(random_weight(format, n, 200) for n in (24, 32, 5)), strict=True)
    weight = concat_weights(weights)
    assert torch.equal(weight.dequantize(torch.float64), torch.cat(values))
    assert torch.equal(weight.dequantize(torch.float64, 16, 99), torch.cat(values)[16:])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("num_rows", "outputs", "inputs", "gated"),
    [(1, 37, 600, False), (9, 48, 512, True), (40, 80, 200, True)],
)
def test_the_gemm_multiplies_by_the_values(
    backend, format, dtype, num_rows, outputs, inputs, gated
):
    weight, values = random_weight(format, outputs, inputs, backend.device)
    rows = torch.randn(num_rows, inputs).to(backend.device, dtype)
    bias = torch.randn(outputs).to(backend.device, dtype)
    expected = gemm(rows.double(), values, bias.double(), gated=gated)
    assert_near(gemm(rows, weight, bias, gated=gated), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_tiling_for_long_prefills_multiplies_by_the_values(monkeypatch, dtype):
    tiling = choose_quantized_tiling(8192, 4096, 4, TRITON.tensor([]).device)
    monkeypatch.setattr(gemm_module, "choose_quantized_tiling", lambda *sizes: tiling)
    weight, values = random_weight("int4 with zeros", 144, 200)
    rows = torch.randn(260, 200).to(TRITON.device, dtype)
    with TRITON.active():
        assert_near(gemm(rows, weight, None), rows.double() @ values.T)


@pytest.mark.parametrize("format", FORMATS)
def test_each_code_is_dequantized_exactly(format):
    weight, _ = random_weight(format, 32, 64)
    weight = dataclasses.replace(weight, scales=torch.full_like(weight.scales, 0.25))
    dtypes = [torch.float16] if TRITON.device == "cpu" else [torch.float16, torch.bfloat16]
    for dtype in dtypes:
        with TRITON.active():
            actual = gemm(torch.eye(64, dtype=dtype, device=TRITON.device), weight, None)
        assert torch.equal(actual.T, weight.dequantize(dtype))


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("format", FORMATS)
def test_a_whole_matrix_is_dequantized_to_the_gemms_own_values(format, dtype):
    weight, values = random_weight(format, 21, 1100)
    inputs = torch.arange(0, 1100, 7, device=TRITON.device)
    picks = torch.eye(1100, dtype=dtype, device=TRITON.device)[inputs]
    with TRITON.active():
        matrix = dequantize(weight, dtype)
        assert torch.equal(matrix[:, inputs], gemm(picks, weight, None).T)
    assert_near(matrix, values)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("num_rows", [2, 19, 30])  # unsorted, and in tiles of 32 and of 64
def test_the_experts_multiply_by_the_values(backend, format, num_rows):
    weights = []
    values = []
    for shape in [(48, 72), (72, 24)]:
        experts = [random_weight(format, *shape, backend.device) for _ in range(3)]
        weights.append(stack_weights([weight for weight, _ in experts]))
        values.append(torch.stack([value for _, value in experts]))
    rows = torch.randn(num_rows, 72, device=backend.device)
    chosen = torch.rand(num_rows, 3).argsort()[:, :2].int().to(backend.device).contiguous()
    expected = apply_experts(rows.double(), chosen, *values)
    assert_near(apply_experts(rows, chosen, *weights), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(960, 576), (4096, 14336), (28672, 4096)])
def test_the_gemm_gives_a_row_the_same_bits_in_any_launch(format, shape):
    weight, values = random_weight(format, *shape)
    gated = shape[0] > shape[1]
    rows = torch.randn(2100, shape[1], device="cuda").bfloat16()
    whole = gemm(rows, weight, None, gated=gated)
    assert_near(whole, gemm(rows.double(), values, None, gated=gated))
    for count in (1, 5, 16, 17, 40, 100, 300, 700):
        part = slice(3, 3 + count)
        assert torch.equal(gemm(rows[part], weight, None, gated=gated), whole[part])
