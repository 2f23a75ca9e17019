"""The engine. Callers use `add`, `step`, `abort` and `stats`, mostly through an `EngineLoop`."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from specframe import interrupts
from specframe.contract.drafter import DraftTree
from specframe.engine.input_processor import InputProcessor
from specframe.engine.outputs import EngineStats
from specframe.engine.request import EngineRequest
from specframe.executor.async_output import AsyncOutput, SampledTokens
from specframe.executor.device import device_context
from specframe.executor.model_runner import CpuDrafts, ModelRunner, PreparedStep
from specframe.executor.timing import Clock, PhaseTimer
from specframe.scheduler.output import SchedulerOutput
from specframe.scheduler.request import Allocation
from specframe.scheduler.scheduler import Scheduler
from specframe.spec_decode.cascade import RequestEvent, SpecComponents
from specframe.spec_decode.cpu_drafters import propose_on_cpu
from specframe.spec_decode.draft_length import FixedLength, length_for_cpu_drafts
from specframe.spec_decode.metrics import SpecDecodeStats
from specframe.spec_decode.trees import DraftSize


@dataclass(kw_only=True)
class _InFlightStep:
    output: AsyncOutput
    scheduled: SchedulerOutput
    allocations: list[Allocation]  # of the requests that it samples for
    cpu_draft_seconds: float
    # The CPU's time to schedule and launch it, if the CPU then went on without waiting for it.
    overlapped_seconds: float | None = None


class Engine:
    """Not thread-safe: `LLM` shares one between callers through a `SharedEngine`."""

    def __init__(
        self,
        *,
        input_processor: InputProcessor,
        scheduler: Scheduler,
        runner: ModelRunner,
        spec: SpecComponents,
        draft_length: FixedLength,
        clock: Clock,
    ) -> None:
        self.input_processor = input_processor
        self.scheduler = scheduler
        self.runner = runner
        self.spec = spec
        self.draft_length = draft_length
        self.device = runner.batch.device
        self.max_num_seqs = scheduler.max_num_seqs
        # Overlap scheduling: a step is launched before the results of the last one are read.
        self.overlap = self.device.type == "cuda"
        self.num_steps = 0
        self._clock = clock
        self._requests: dict[int, EngineRequest] = {}  # waiting or running
        self._in_flight: deque[_InFlightStep] = deque()
        self._spec_stats = SpecDecodeStats(spec.entries)

    @property
    def has_requests(self) -> bool:
        return bool(self._requests)

    def add(self, request: EngineRequest) -> None:
        if not request.is_finished:
            self._requests[request.id] = request
            self.scheduler.add(request)

    def abort(self, request: EngineRequest) -> None:
        if not request.is_finished:
            request.output.finish("abort")
        self._free(request)

    def stats(self) -> EngineStats:
        return EngineStats(
            num_running=len(self.scheduler.running),
            num_waiting=len(self.scheduler.waiting),
            num_pages=self.scheduler.pages.num_pages,
            num_free_pages=self.scheduler.pages.num_free,
            num_preemptions=self.scheduler.num_preemptions,
            draft_counts=self._spec_stats.counts(),
        )

    @torch.inference_mode()
    def step(self) -> list[EngineRequest]:
        """Advance by one step, and return the requests whose output grew or ended."""
        try:
            with device_context(self.device):
                return self._step()
        except BaseException:
            self._recover()
            raise
        finally:
            self.num_steps += 1

    def preempt_all(self) -> None:
        while self.scheduler.running:
            request_id, slot = self.scheduler.preempt_newest()
            self._notify("on_preempt", self._requests[request_id], slot)

    @contextmanager
    def timing_phases(self) -> Iterator[PhaseTimer]:
        """Time each phase of the decode steps in this block, which slows them down."""
        self.runner.timer = PhaseTimer(self.device, self._clock)
        try:
            yield self.runner.timer
        finally:
            self.runner.timer = None

    def _step(self) -> list[EngineRequest]:
        choice = self.draft_length.choose(len(self.scheduler.running))
        # CPU drafters and token masks read each request's latest tokens, so they rule out overlap.
        drafts_on_cpu = bool(choice.k and self.spec.cpu_drafters)
        updated = self._process_outputs(leave_in_flight=0) if drafts_on_cpu else []

        started = self._clock()
        scheduled = self.scheduler.schedule(
            choice.k, num_nodes=choice.num_nodes, decodes_only=choice.decodes_only
        )
        self._update_batch(scheduled)
        batches = self.runner.split(scheduled)
        for batch in batches:
            with interrupts.allowed():  # a kernel may have to compile, or a drafter may hang
                cpu_drafts, cpu_draft_seconds = self._draft_on_cpu(batch)
                step = self.runner.prepare(batch, cpu_drafts)
                if step.needs_grammar_masks:
                    self._mask_for_grammars(step)
                output = self.runner.execute(step)
            self._add_in_flight(step, output, cpu_draft_seconds)
        self.scheduler.num_deferred_steps = self.runner.num_deferred_steps

        if not self.overlap or drafts_on_cpu or self._needs_masks():
            return updated + self._process_outputs(leave_in_flight=0)
        if batches:
            seconds = self._clock() - started if len(batches) == 1 else 0.0
            self._in_flight[-len(batches)].overlapped_seconds = seconds
        return self._process_outputs(leave_in_flight=len(batches))

    def _update_batch(self, scheduled: SchedulerOutput) -> None:
        for request_id, slot in scheduled.preempted:
            self._notify("on_preempt", self._requests[request_id], slot)
        self.draft_length.add_requests(len(scheduled.admitted))
        self.runner.batch.add_pages(scheduled.new_pages)
        for admitted in scheduled.admitted:
            request = self._requests[admitted.request_id]
            self.runner.add_request(admitted, request.sampling, request.num_logprobs)
            self._notify("on_admit", request, admitted.slot)

    def _draft_on_cpu(self, batch: SchedulerOutput) -> tuple[CpuDrafts, float]:
        """The drafts, and the seconds that they took."""
        drafters = self.spec.cpu_drafters
        if not (drafters and batch.num_drafts):
            return [], 0.0
        started = self._clock()
        requests = [self._requests[request_id] for request_id in batch.decode_ids]
        size = DraftSize(num_nodes=batch.num_nodes, depth=batch.num_drafts)
        drafts = [propose_on_cpu(drafters, request, size) for request in requests]
        return drafts, self._clock() - started

    def _needs_masks(self) -> bool:
        running = self.scheduler.running
        return any(self._requests[request_id].sampling.constrained for request_id in running)

    def _mask_for_grammars(self, step: PreparedStep) -> None:
        """The one place where a launch waits for the device: the masks depend on the drafts."""
        batch = step.scheduled
        drafts = dict(zip(batch.decode_ids, self.runner.read_drafts(step), strict=False))
        masks = {}
        for request_id, slot in zip(batch.sampled_ids, batch.sampled_slots, strict=True):
            request = self._requests[request_id]
            if request.sampling.constrained:
                tree = drafts.get(request_id, DraftTree([], []))
                masks[slot] = request.masks(tree, step.query_len)
        self.runner.set_grammar_masks(list(masks), np.stack(list(masks.values())))

    def _add_in_flight(
        self, step: PreparedStep, output: AsyncOutput, cpu_draft_seconds: float
    ) -> None:
        running = self.scheduler.running
        in_flight = _InFlightStep(
            output=output,
            scheduled=step.scheduled,
            allocations=[running[request_id] for request_id in step.scheduled.sampled_ids],
            cpu_draft_seconds=cpu_draft_seconds,
        )
        self._in_flight.append(in_flight)
        if self.runner.timer is not None and output.has_valid_timing:
            output.end.synchronize()
            self.runner.timer.add_step(["target", *step.launcher.phases], cpu_draft_seconds)

    def _process_outputs(self, *, leave_in_flight: int) -> list[EngineRequest]:
        updated = []
        while len(self._in_flight) > leave_in_flight:
            updated += self._process_output(self._in_flight.popleft())
        return updated

    def _process_output(self, step: _InFlightStep) -> list[EngineRequest]:
        """Append a step's tokens to their requests, and free those that have finished."""
        step.output.end.synchronize()
        started = self._clock()
        num_decodes = len(step.scheduled.decode_ids)
        updated = []
        delivered = []
        results = zip(step.allocations, step.output.read(), strict=True)
        for index, (allocation, sampled) in enumerate(results):
            is_decode = index < num_decodes
            self.scheduler.complete_step(allocation, step.scheduled.num_drafts * is_decode)
            if not self.scheduler.is_current(allocation):
                continue
            request = self._requests[allocation.request.id]
            num_accepted = request.append(sampled)
            if sampled.tree is not None:
                self._spec_stats.record_tree(sampled.tree, num_accepted)
            else:
                self._spec_stats.record_chain(
                    drafter_index=sampled.drafter_index,
                    num_drafted=sampled.num_drafted,
                    num_accepted=num_accepted,
                    fault=sampled.draft_fault,
                )
            updated.append(request)
            delivered.append(sampled)
            if not (is_decode or request.is_finished):
                self.scheduler.cache_pages(request.id)
        self._spec_stats.warn_of_low_acceptance()
        if step.output.has_valid_timing:
            self._record_cost(step, delivered, output_seconds=self._clock() - started)
        for request in updated:
            if request.is_finished:
                self._free(request)
        return updated

    def _record_cost(
        self, step: _InFlightStep, delivered: list[SampledTokens], output_seconds: float
    ) -> None:
        device_seconds = step.output.end.seconds_since(step.output.start)
        if step.overlapped_seconds is None:
            seconds = step.cpu_draft_seconds + device_seconds + output_seconds
        else:
            seconds = max(device_seconds, step.overlapped_seconds + output_seconds)
        batch_size = len(step.allocations)
        if step.output.size.num_nodes:
            trees = [sampled.tree for sampled in delivered if sampled.tree is not None]
            self.draft_length.record_trees(batch_size, step.output.size, seconds, trees)
            return
        k = step.scheduled.num_drafts
        if not self.spec.device_drafters.entries:
            k = length_for_cpu_drafts(
                scheduled=k,
                verified=step.output.size.depth,
                cpu_seconds=step.cpu_draft_seconds,
                stalls_overlap=self.device.type == "cuda",
            )
        accepted = [sampled.num_accepted for sampled in delivered]
        self.draft_length.record(batch_size, k, seconds, accepted)

    def _free(self, request: EngineRequest) -> None:
        """Release a finished request's slot and pages. Its full pages go to the prefix cache."""
        assert request.output.result is not None
        reason = request.output.result.finish_reason
        if reason != "error":
            self.scheduler.cache_pages(request.id)
        self._requests.pop(request.id, None)
        if allocation := self.scheduler.free(request.id):
            event: RequestEvent = "on_finish" if reason in ("stop", "length") else "on_abort"
            self._notify(event, request, allocation.slot)

    def _recover(self) -> None:
        """After an error or an interrupt the device may be ahead of the CPU, so recompute."""
        self._in_flight.clear()
        for request in list(self._requests.values()):
            if request.is_finished:
                self._free(request)
        self.preempt_all()

    def _notify(self, event: RequestEvent, request: EngineRequest, slot: int) -> None:
        if self.spec.entries:
            with torch.inference_mode():  # an abort comes from outside the step
                self.spec.notify(event, request.info(slot))
