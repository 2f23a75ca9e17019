"""Choosing the device, and asking about it."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import torch

from specframe.errors import SpecframeError
from specframe_kernels.decoder.indexing import take_elements


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, colon, index = name.partition(":")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise SpecframeError(f"device must be auto, cpu, cuda or cuda:N, got {name!r}")
    if int(index or 0) >= torch.cuda.device_count():
        raise SpecframeError(f"device is {name}, and torch finds {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def default_dtype(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    has_bfloat16 = torch.version.hip or torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if has_bfloat16 else torch.float16


def device_context(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@contextlib.contextmanager
def starting_device(device: torch.device) -> Iterator[None]:
    """Start CUDA and Triton while the block runs. Most of that time is spent outside the GIL."""
    if device.type != "cuda":
        yield
        return
    thread = threading.Thread(target=_launch_a_first_kernel, args=(device,))
    thread.start()
    try:
        yield
    finally:
        thread.join()


def _launch_a_first_kernel(device: torch.device) -> None:
    # An error would come up again in the main thread, which can say more about it.
    with contextlib.suppress(Exception), device_context(device):
        zeros = torch.zeros(1, dtype=torch.int32, device=device)
        take_elements(zeros, zeros)


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # not in a container, or "max"
        return physical
