"""cuBLAS without split-K, which on Hopper adds in the order of our own GEMM."""

import threading

import torch
import torch.nn.functional as F

_FLAGS_LOCK = threading.Lock()  # torch's flags hold for the whole process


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
        torch.backends.cuda.preferred_blas_library("cublaslt")  # only it can be told
        setattr(flags, flag, (False, False))
        try:
            return F.linear(rows, weight, bias)
        finally:
            setattr(flags, flag, allowed)
            torch.backends.cuda.preferred_blas_library(library)
