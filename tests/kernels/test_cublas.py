"""cuBLAS stands in for our GEMM only where it gives the same bits."""

import pytest
import torch

from specframe.layers.linear import Linear
from specframe_kernels.decoder import cublas
from specframe_kernels.decoder.gemm import gemm
from specframe_kernels.launch import is_hopper


def flags():
    matmul = torch.backends.cuda.matmul
    return (
        torch.backends.cuda.preferred_blas_library().name,
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction_split_k,
    )


@pytest.fixture
def as_on_hopper(monkeypatch):
    monkeypatch.setattr(cublas, "is_hopper", lambda device: True)
    monkeypatch.setattr(cublas, "_AGREES", {})


@pytest.mark.gpu
def test_the_programs_flags_are_restored_after_an_error_too(monkeypatch):
    before = flags()
    seen = []
    monkeypatch.setattr(cublas.F, "linear", lambda *operands: (seen.append(flags()), 1 / 0))
    rows = torch.zeros(2, 8, dtype=torch.bfloat16)
    with pytest.raises(ZeroDivisionError):
        cublas.linear_without_split_k(rows, rows, None)
    assert seen == [("Cublaslt", False, False)]
    assert flags() == before


@pytest.mark.usefixtures("as_on_hopper")
def test_a_library_that_splits_the_sum_is_not_used(monkeypatch):
    def splitting_many_rows(rows, weight, bias):
        if len(rows) < 512:
            return gemm(rows, weight, bias)
        return gemm(rows[:, :32], weight[:, :32], bias) + gemm(rows[:, 32:], weight[:, 32:], None)

    monkeypatch.setattr(cublas, "linear_without_split_k", splitting_many_rows)
    weight = torch.randn(16, 64).bfloat16()
    assert [cublas.agrees_with_our_gemm(n, weight, None) for n in (100, 600)] == [True, False]
    assert not cublas.agrees_with_our_gemm(100, weight.float(), None)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype", "has_bias"),
    [
        ((4096, 14336), torch.bfloat16, False),
        ((28672, 4096), torch.bfloat16, False),
        ((4608, 3584), torch.float16, True),
        ((576, 1536), torch.bfloat16, False),
        ((1002, 1000), torch.bfloat16, True),
    ],
)
def test_a_reproducible_layer_gives_the_same_bits_at_every_row_count(shape, dtype, has_bias):
    weight = torch.randn(shape, device="cuda", dtype=dtype) / 64
    bias = torch.randn(shape[0], device="cuda", dtype=dtype) if has_bias else None
    if not shape[0] % 8:  # or else this would compare our GEMM with itself
        assert cublas.agrees_with_our_gemm(600, weight, bias) == is_hopper(weight.device)
    rows = torch.randn(8192, shape[1], device="cuda", dtype=dtype)
    linear = Linear(weight, bias, reproducible=True)
    for gated, layer in ((False, linear), (True, linear.gated)):
        whole = gemm(rows, weight, bias, gated=gated)
        for count in (*range(1, 1100), *range(1100, 8192, 197), 8192):
            assert torch.equal(layer(rows[:count]), whole[:count]), count
