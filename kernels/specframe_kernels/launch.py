"""Kernel dispatch: Triton or the PyTorch reference, and programmatic dependent launch (PDL)."""

import functools
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# Annotations for kernel arguments. Triton evaluates them, and accepts only its own types.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor

MULTIPROCESSORS = 132  # of an H100 or H200, for which the tilings are tuned

# Tests add "cpu" to run the kernels in Triton's interpreter.
TRITON_DEVICES = {"cuda"}


def uses_triton(tensor: torch.Tensor) -> bool:
    return tensor.device.type in TRITON_DEVICES and tensor.dtype != torch.float64


@functools.cache
def supports_pdl(device: torch.device) -> bool:
    """Whether a kernel can start while its predecessor drains (programmatic dependent launch)."""
    if device.type != "cuda" or torch.version.hip is not None:
        return False
    return torch.cuda.get_device_capability(device) >= (9, 0)


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return supports_pdl(device) and torch.cuda.get_device_capability(device) < (10, 0)


@functools.cache
def shared_memory_bytes(device: torch.device) -> int:
    """The shared memory that one program may use. Without a GPU this is Hopper's limit."""
    if device.type != "cuda":
        return 227 * 1024
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


def launch(kernel: Any, grid: tuple[int, ...], *, enable_pdl: bool = True, **options: Any) -> None:
    """Launch `kernel` on the device of its first argument, passing it `PDL` for `await_inputs`."""
    if 0 in grid:
        return
    device = next(iter(options.values())).device
    pdl = enable_pdl and supports_pdl(device)
    options["enable_fp_fusion"] = True  # the default until Triton 3.9, which warns of its end
    if torch.version.hip is not None:  # its compiler refuses the option
        options.pop("maxnreg", None)
    if pdl:
        options["launch_pdl"] = True
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            kernel[grid](PDL=pdl, **options)
    else:
        kernel[grid](PDL=pdl, **options)


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Wait for all earlier kernels' writes, then let the next kernel start.

    Before this call a kernel may write nothing, and read only what no running kernel writes. That
    is its predecessor, and if that one calls `start_next_and_await_inputs`, the one before it too.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def start_next_and_await_inputs(PDL: tl.constexpr) -> None:
    """Let the next kernel start, then wait. That one can so begin its reads one kernel earlier.

    It is for short kernels that usually have a GEMM or attention after them, and never one that
    writes indices or weights before them.
    """
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def only_if(condition: Scalar, mask: Tile) -> Tile:
    """`condition & mask`, which Triton's interpreter gets wrong when only one is a scalar."""
    return tl.where(condition, mask, False)


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Copy host values to the device without waiting for the work queued there."""
    staged = torch.as_tensor(values, dtype=dtype)
    if device.type != "cuda":
        return staged
    return staged.pin_memory().to(device, non_blocking=True)
