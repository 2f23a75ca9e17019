"""CUDA graphs: capturing a piece of work the second time that it runs, and replaying it after."""

import bisect
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

import torch

from specframe import interrupts
from specframe.core.garbage import paused_gc
from specframe.errors import SpecframeError, first_line
from specframe.logs import log

Result = TypeVar("Result")
Replay = Callable[[], None]

# After a failed capture torch's allocator still points at the graph, so it must never be freed.
_FAILED_CAPTURES: list[torch.cuda.CUDAGraph] = []


class CaptureSizes:
    """The sizes that get graphs: 1, 2, 3, 4, 6, 8, 12 and so on. Others are padded up."""

    def __init__(self, largest: int) -> None:
        steps = {base << shift for base in (2, 3) for shift in range(largest.bit_length())}
        self.sizes = sorted({1, largest} | {size for size in steps if size < largest})

    def round_up(self, size: int) -> int:
        return self.sizes[bisect.bisect_left(self.sizes, size)]


class GraphBackend(Protocol):
    def capture(self, function: Callable[..., Result], *args: Any) -> tuple[Replay, Result]:
        """Record `function(*args)`. Each replay writes into the tensors of the returned result."""


class GraphCache:
    """A key's first run is eager: it compiles the kernels, which a capture must not do.

    The graphs share one memory pool, so a result is valid until the next step only.
    """

    def __init__(self, backend: GraphBackend) -> None:
        self.num_warm_ups = 0  # runs that were not plain replays
        self.is_complete = False  # so a new key is worth a warning
        self._backend = backend
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, tuple[Replay, Any]] = {}

    @property
    def num_graphs(self) -> int:
        return len(self._graphs)

    def run(self, key: Hashable, function: Callable[..., Result], *args: Any) -> Result:
        if key not in self._graphs:
            self.num_warm_ups += 1
            if key not in self._seen:
                if self.is_complete:
                    log.warning("a step waits for a graph that the warm-up missed", key=key)
                result = function(*args)
                self._seen.add(key)
                return result
            with interrupts.deferred():  # or the stream could be left capturing
                self._graphs[key] = self._backend.capture(function, *args)
        replay, result = self._graphs[key]
        replay()
        return result

    def clear(self) -> None:
        self._graphs.clear()


class CudaGraphBackend:
    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def capture(self, function: Callable[..., Result], *args: Any) -> tuple[Replay, Result]:
        # `torch.cuda.graph` would also wait for the device and empty the allocator's cache, which
        # costs more than the capture itself.
        graph = torch.cuda.CUDAGraph()
        try:
            # Destroying a dropped engine's graphs in the middle would spoil the capture.
            with paused_gc(), torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    result = function(*args)
                finally:
                    graph.capture_end()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            _FAILED_CAPTURES.append(graph)
            cause = first_line(error.__context__ or error)
            raise SpecframeError(
                f"the step cannot be captured in a CUDA graph: {cause}. A mode declared capturable "
                "must not wait for the device. Restart the process; `enforce_eager: true` runs "
                "without graphs"
            ) from error
        return graph.replay, result
