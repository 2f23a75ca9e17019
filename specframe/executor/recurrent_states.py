"""The recurrent layers' cache, of the target and of any draft model. They share their entries."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from specframe.contract.context import Target
from specframe.core.cache_spec import RecurrentShape
from specframe.errors import SpecframeError
from specframe.layers.recurrent_cache import entry_bytes
from specframe.scheduler.output import AdmittedRequest, NewSnapshot
from specframe_kernels.decoder.paged_rows import RecurrentSlots
from specframe_kernels.launch import upload

# Of the memory that is left for all caches. The KV cache gets the rest.
_RUNNING_SHARE = 1 / 2
_SNAPSHOT_SHARE = 1 / 6
_MAX_SNAPSHOTS = 256


@dataclass(frozen=True, kw_only=True)
class StatePoolSize:
    """Entry 0 is the padding's. Then come one for each running request, and the snapshots."""

    num_running: int
    num_snapshots: int
    max_drafts: int  # that a request can roll back

    @property
    def snapshot_entries(self) -> range:
        return range(1 + self.num_running, 1 + self.num_running + self.num_snapshots)


def size_state_pool(
    target: Target,
    shapes: Sequence[RecurrentShape],
    *,
    available_bytes: float,
    max_drafts: int,
    with_snapshots: bool,
) -> StatePoolSize:
    request_bytes = sum(entry_bytes(shape, target.dtype, max_drafts) for shape in shapes)
    num_fitting = available_bytes / request_bytes
    if num_fitting < 2:
        raise SpecframeError(f"no memory is left on {target.device} for the recurrent state")
    num_snapshots = min(int(num_fitting * _SNAPSHOT_SHARE), _MAX_SNAPSHOTS)
    return StatePoolSize(
        num_running=min(int(num_fitting * _RUNNING_SHARE), target.num_slots - 1),
        num_snapshots=num_snapshots if with_snapshots else 0,
        max_drafts=max_drafts,
    )


class RecurrentStates:
    def __init__(
        self,
        size: StatePoolSize,
        target: Target,
        *,
        lengths: torch.Tensor,
        page_table: torch.Tensor,
    ) -> None:
        self.size = size
        self._target = target
        self._layers: list[torch.Tensor] = []
        entries = [slot + 1 if slot < size.num_running else 0 for slot in range(target.num_slots)]
        self.slots = RecurrentSlots(
            lengths=lengths,
            entries=upload(entries, torch.int32, target.device),
            snapshots=torch.zeros_like(page_table) if size.num_snapshots else None,
        )

    def allocate(self, shape: RecurrentShape) -> torch.Tensor:
        """One layer's cache. A request writes its entry before it reads it."""
        target = self._target
        width = entry_bytes(shape, target.dtype, self.size.max_drafts)
        num_entries = self.size.snapshot_entries.stop
        layer = torch.empty(num_entries, width, dtype=torch.uint8, device=target.device)
        layer[0] = 0
        self._layers.append(layer)
        return layer

    def add_request(self, request: AdmittedRequest) -> None:
        if self.slots.snapshots is not None:
            self.slots.snapshots[request.slot].zero_()
        if request.snapshot is not None:
            for layer in self._layers:
                layer[request.slot + 1].copy_(layer[request.snapshot])

    def add_snapshots(self, snapshots: Sequence[NewSnapshot]) -> None:
        if snapshots:
            assert self.slots.snapshots is not None
            values = list(zip(*snapshots, strict=True))
            slots, columns, entries = upload(values, torch.int32, self._target.device)
            self.slots.snapshots[slots, columns] = entries
