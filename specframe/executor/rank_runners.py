"""Tensor parallelism's model runners. Rank 0 decides, and the others repeat its calls.

Each call carries plain data, from which every rank works out the same shapes and graphs.
"""

import contextlib
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from specframe import interrupts
from specframe.contract.drafter import DraftTree
from specframe.contract.resources import RequestInfo
from specframe.distributed.leader import Leader
from specframe.distributed.messages import Call
from specframe.executor.async_output import AsyncOutput
from specframe.executor.input_batch import NewRequest
from specframe.executor.model_runner import ModelRunner, PreparedStep
from specframe.executor.padding_steps import StepLimits
from specframe.executor.timing import DeviceEvent
from specframe.scheduler.output import NewPage, NewSnapshot, SchedulerOutput
from specframe.spec_decode.cascade import RequestEvent
from specframe.spec_decode.cpu_drafters import CpuDrafts
from specframe.spec_decode.trees import PrunedTree


class LeadingRunner(ModelRunner):
    """It overrides every method that changes the device's state."""

    def __init__(self, *, leader: Leader, engine_id: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.leader = leader
        self._engine_id = engine_id
        weakref.finalize(self, _drop_engine, leader, engine_id, self.batch.device)

    def warm_up(self, limits: StepLimits, max_logprobs: int) -> None:
        with self._together("warm_up", limits, max_logprobs):
            super().warm_up(limits, max_logprobs)

    def add_requests(self, requests: Sequence[NewRequest]) -> None:
        with self._together("add_requests", requests):
            super().add_requests(requests)

    def add_pages(self, pages: Sequence[NewPage]) -> None:
        with self._together("add_pages", pages):
            super().add_pages(pages)

    def add_snapshots(self, snapshots: Sequence[NewSnapshot]) -> None:
        with self._together("add_snapshots", snapshots):
            super().add_snapshots(snapshots)

    def notify(self, event: RequestEvent, request: RequestInfo) -> None:
        if self.leader.ended.done():  # the engine frees its requests after a failure
            super().notify(event, request)
            return
        with self._together("notify", event, request):
            super().notify(event, request)

    def time_phases(self, is_on: bool) -> None:
        with self._together("time_phases", is_on):
            super().time_phases(is_on)

    def prepare(
        self, scheduled: SchedulerOutput, cpu_drafts: CpuDrafts, *, runs_cascade: bool
    ) -> PreparedStep:
        with self._together("prepare", scheduled, cpu_drafts, runs_cascade):
            return super().prepare(scheduled, cpu_drafts, runs_cascade=runs_cascade)

    def read_drafts(self, step: PreparedStep) -> list[DraftTree]:
        with self._together("read_drafts"):
            return super().read_drafts(step)

    def prune(self, step: PreparedStep, trees: Sequence[PrunedTree]) -> None:
        with self._together("prune", trees):
            super().prune(step, trees)

    def set_grammar_masks(self, slots: list[int], masks: NDArray[np.int32]) -> None:
        with self._together("set_grammar_masks", slots, masks):
            super().set_grammar_masks(slots, masks)

    def execute(self, step: PreparedStep) -> AsyncOutput:
        with self._together("execute"):
            return super().execute(step)

    def on_rank_failure(self, callback: Callable[[str], object]) -> None:
        self.leader.ended.add_done_callback(lambda ended: callback(str(ended.result())))

    def wait_for(self, output: AsyncOutput) -> None:
        super().wait_for(output)
        self.leader.raise_if_ended()  # aborted collectives finish too, with wrong values

    @contextlib.contextmanager
    def _together(self, method: str, *arguments: object) -> Iterator[None]:
        # Ctrl-C waits for the call's end, so that the ranks stay in step and can go on.
        with interrupts.deferred(), self.leader.together(Call(self._engine_id, method, arguments)):
            yield


def _drop_engine(leader: Leader, engine_id: int, device: torch.device) -> None:
    """Overlap can leave a step in flight, whose collectives would never end without the others."""
    try:
        if not leader.ended.done():
            DeviceEvent(device, time.perf_counter).synchronize()
    finally:
        leader.drop_engine(engine_id)


class FollowingRunner:
    """Takes a `LeadingRunner`'s calls, which leave out the step that is under way."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self.warm_up = runner.warm_up
        self.add_requests = runner.add_requests
        self.add_pages = runner.add_pages
        self.add_snapshots = runner.add_snapshots
        self.notify = runner.notify
        self.time_phases = runner.time_phases
        self.set_grammar_masks = runner.set_grammar_masks

    def prepare(
        self, scheduled: SchedulerOutput, cpu_drafts: CpuDrafts, runs_cascade: bool
    ) -> None:
        self._step = self._runner.prepare(scheduled, cpu_drafts, runs_cascade=runs_cascade)

    def read_drafts(self) -> None:
        self._runner.read_drafts(self._step)

    def prune(self, trees: Sequence[PrunedTree]) -> None:
        self._runner.prune(self._step, trees)

    def execute(self) -> None:
        self._runner.execute(self._step)
