"""Finds the calls that a CUDA graph cannot hold, on any device and without a capture."""

import contextlib
import inspect
import linecache
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import specframe
import specframe_kernels

_TORCH_FOLDER = f"{Path(torch.__file__).parent}/"
_ENGINE_FOLDERS = tuple(
    f"{Path(str(each.__file__)).parent}/" for each in (specframe, specframe_kernels)
)
_READS_ON_THE_HOST = {"tolist", "numpy", "cpu", "__array__", "__repr__", "__format__"}


@contextlib.contextmanager
def watching_for_syncs(findings: list[str]) -> Iterator[None]:
    """Add a line to `findings` for each host read, upload or shape that depends on values."""
    functions = _FunctionWatcher(findings)
    with functions, _OperatorWatcher(findings, functions):
        yield


def describe_call(filename: str, line_number: int, what: str) -> str:
    source = linecache.getline(filename, line_number).strip()
    return f"{Path(filename).name}:{line_number} {what}: {source}"


def _report(findings: list[str], what: str) -> None:
    """Our own calls do not count: a reference implementation may do what no kernel does."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith((__file__, _TORCH_FOLDER)):
        frame = frame.f_back
    if frame is not None and not frame.f_code.co_filename.startswith(_ENGINE_FOLDERS):
        findings.append(describe_call(frame.f_code.co_filename, frame.f_lineno, what))


def _text(value: object) -> str | None:
    return value if isinstance(value, str) else None


def _indices(index: object) -> tuple[object, ...]:
    return index if isinstance(index, tuple) else (index,)


def _scatters_by_mask(index: object, values: object) -> bool:
    is_masked = any(getattr(each, "dtype", None) == torch.bool for each in _indices(index))
    return is_masked and isinstance(values, torch.Tensor) and values.numel() > 1


def _uploads(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name in ("__getitem__", "__setitem__"):
        return any(isinstance(each, list) for each in _indices(args[1]))
    if name in ("tensor", "as_tensor", "new_tensor") and not torch.is_tensor(args[-1]):
        return name == "new_tensor" or "device" in kwargs or isinstance(args[-1], list | tuple)
    return False


class _FunctionWatcher(TorchFunctionMode):
    def __init__(self, findings: list[str]) -> None:
        super().__init__()
        self.current = ""
        self._findings = findings

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        self.current = name
        values = (*args[1:], *(kwargs or {}).values())
        if name in _READS_ON_THE_HOST or (name == "to" and "cpu" in map(_text, values)):
            _report(self._findings, "reads a tensor on the host")
        elif _uploads(name, args, kwargs or {}):
            _report(self._findings, "copies a list or a number to the device")
        elif name == "__setitem__" and _scatters_by_mask(*args[1:]):
            _report(self._findings, "makes a shape that depends on values")
        return func(*args, **kwargs or {})


class _OperatorWatcher(TorchDispatchMode):
    def __init__(self, findings: list[str], functions: _FunctionWatcher) -> None:
        super().__init__()
        self._findings = findings
        self._functions = functions

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_dynamic = torch.Tag.dynamic_output_shape in func.tags
        if func is torch.ops.aten.index.Tensor:
            is_dynamic = any(x is not None and x.dtype == torch.bool for x in args[1])
        if self._functions.current == "one_hot":  # it checks its values on the CPU only
            return func(*args, **kwargs)
        with self:  # in inference mode a composite operator arrives whole, without its parts' tags
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if torch.Tag.data_dependent_output in func.tags:
            _report(self._findings, "reads a tensor on the host")
        elif is_dynamic and kwargs.get("output_size") is None:
            _report(self._findings, "makes a shape that depends on values")
        return func(*args, **kwargs)
