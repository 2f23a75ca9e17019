"""Decides whether a transformers model can run in a CUDA graph, from trial forward passes.

A capture is no way to find out: one that fails spoils every later one in the process.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from specframe.errors import first_line
from specframe.logs import log
from specframe.models.transformers_backend.host_syncs import describe_call, watching_for_syncs
from specframe_kernels.decoder.paged_rows import PagedRows
from specframe_kernels.launch import is_hopper

# Requests, and rows for each. A model may take another path for a single row.
_TRIAL_BATCHES = ((1, 1), (2, 8))
_SYNC_WARNING = "called a synchronizing CUDA operation"
# The operators that copy, each with the index of its source among the arguments.
_COPY_SOURCES = {torch.ops.aten._to_copy.default: 0, torch.ops.aten.copy_.default: 1}

Trial = Callable[[PagedRows], object]  # runs all that a step would, on rows of whole texts


def can_capture(name: str, trial: Trial, device: torch.device) -> bool:
    """Whether a graph can hold `trial`. If not, one log line names the first obstacle."""
    obstacle = next(_obstacles(trial, device), None)
    if obstacle is not None:
        say = log.warning if device.type == "cuda" else log.debug  # the CPU has no graphs to lose
        say("running without CUDA graphs", model=name, reason=obstacle)
    return obstacle is None


def _obstacles(trial: Trial, device: torch.device) -> Iterator[str]:
    for num_requests, num_rows in _TRIAL_BATCHES:
        rows = PagedRows.whole_texts(num_requests, num_rows, device)
        findings: list[str] = []
        with torch.inference_mode():
            trial(rows)  # like the eager run before a capture, which may set things up
            try:
                with _DeviceWatcher(findings), watching_for_syncs(findings):
                    trial(rows)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the model's own kernels may not work under a watcher
                findings.append(f"its calls cannot be traced: {first_line(error)}")
            if device.type == "cuda" and not findings:
                with _reporting_cuda_syncs(findings):
                    trial(rows)
        yield from findings


class _DeviceWatcher(TorchDispatchMode):
    """The obstacles that depend on where a tensor is, and in what dtype."""

    def __init__(self, findings: list[str]) -> None:
        super().__init__()
        self._findings = findings

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        source = args[_COPY_SOURCES[func]] if func in _COPY_SOURCES else None
        if isinstance(source, torch.Tensor) and source.device != result.device:
            self._findings.append("it copies a tensor between the host and the device")
        elif "grouped_mm" in func.name() and not _groups_on_device(func, args[0]):
            self._findings.append(
                "its experts' grouped GEMM reads the group sizes on the host, "
                "as it does except in bfloat16 on Hopper"
            )
        return result


def _groups_on_device(func: Any, rows: torch.Tensor) -> bool:
    """Elsewhere torch, like the fallback in transformers, launches a GEMM for each expert."""
    return func.namespace == "aten" and rows.dtype == torch.bfloat16 and is_hopper(rows.device)


@contextlib.contextmanager
def _reporting_cuda_syncs(findings: list[str]) -> Iterator[None]:
    """torch's own check, which also sees a sync inside an operator.

    Its mode is the whole process's. So it warns: an error could reach another engine's thread.
    """
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    findings.extend(
        describe_call(warning.filename, warning.lineno, "waits for the device")
        for warning in caught
        if _SYNC_WARNING in str(warning.message)
    )
