"""cuBLAS without split-K, which on Hopper adds in the order of our own GEMM.

cuBLAS does not promise that order, so it is compared with ours before it is relied on.
"""

import functools
import threading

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
    if bias is None:  # torch tells cuBLAS of the flag only in a product with a bias
        bias = _zero_bias(len(weight), weight.dtype, weight.device)
    with _FLAGS_LOCK:
        allowed = (getattr(flags, flag), getattr(flags, f"{flag}_split_k"))
        setattr(flags, flag, (False, False))
        try:
            return F.linear(rows, weight, bias)
        finally:
            setattr(flags, flag, allowed)


@functools.cache
def _zero_bias(outputs: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.zeros(outputs, dtype=dtype, device=device)
