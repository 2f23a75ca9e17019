"""cuBLAS without split-K, which on Hopper adds in the order of our own GEMM.

cuBLAS does not promise that order, so it is compared with ours before it is relied on.
"""

import functools
import threading
import warnings

import torch
import torch.nn.functional as F

from specframe_kernels.decoder.gemm import gemm
from specframe_kernels.launch import is_hopper

_ALIGNMENT = 8  # with rows of other lengths, cuBLAS falls back on kernels for older cards
_COMPARED_ROWS = 128
_FLAGS_LOCK = threading.Lock()  # torch's flags hold for the whole process
_AGREES: dict[object, bool] = {}


def agrees_with_our_gemm(num_rows: int, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """Whether `linear_without_split_k` gives the bits of `gemm`.

    The first call for a shape, and for each doubling of the rows, tries both and waits for the GPU.
    """
    key = (num_rows.bit_length(), weight.shape, weight.dtype, weight.device, bias is None)
    if key not in _AGREES:
        is_aligned = not any(size % _ALIGNMENT for size in weight.shape)
        is_candidate = is_hopper(weight.device) and weight.element_size() == 2 and is_aligned
        _AGREES[key] = is_candidate and _agrees_on_random_rows(num_rows, weight, bias)
    return _AGREES[key]


def _agrees_on_random_rows(num_rows: int, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    generator = torch.Generator(weight.device).manual_seed(0)
    rows = weight.new_empty(num_rows, weight.shape[1]).normal_(generator=generator)
    sample = slice(-_COMPARED_ROWS, None)
    theirs = linear_without_split_k(rows, weight, bias)[sample]
    return torch.equal(theirs, gemm(rows[sample], weight, bias))


def linear_without_split_k(
    rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """`F.linear` in 16 bits, with each output as one chain of additions along the inputs."""
    flags = torch.backends.cuda.matmul
    kind = "bf16" if rows.dtype == torch.bfloat16 else "fp16"
    flag = f"allow_{kind}_reduced_precision_reduction"
    with _FLAGS_LOCK:
        library = torch.backends.cuda.preferred_blas_library()
        allowed = (getattr(flags, flag), getattr(flags, f"{flag}_split_k"))
        _use_up_the_warning()
        torch.backends.cuda.preferred_blas_library("cublaslt")  # only it can be told
        setattr(flags, flag, (False, False))
        try:
            return F.linear(rows, weight, bias)
        finally:
            setattr(flags, flag, allowed)
            torch.backends.cuda.preferred_blas_library(library)


@functools.cache
def _use_up_the_warning() -> None:
    """torch prints once that choosing a library is experimental, which is not the user's doing.

    Only within a tensor's method does that go through Python's warnings, where it can be dropped.
    """

    def choose(value: float) -> float:
        torch.backends.cuda.preferred_blas_library("cublaslt")
        return value

    with warnings.catch_warnings(action="ignore"):
        torch.zeros(1, device="cpu").apply_(choose)
