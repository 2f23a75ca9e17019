"""The engine. Callers use `add`, `step`, `abort` and `stats`, mostly through an `EngineLoop`."""

import copy
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from specframe import interrupts
from specframe.engine.drafting import collect_cpu_drafts, plan_request_drafts
from specframe.engine.grammar_masks import apply_masks
from specframe.engine.in_flight import InFlightStep
from specframe.engine.input_processor import InputProcessor
from specframe.engine.outputs import EngineStats
from specframe.engine.request import EngineRequest
from specframe.engine.step_limits import step_limits
from specframe.executor.async_output import SampledTokens
from specframe.executor.device import device_context
from specframe.executor.input_batch import NewRequest
from specframe.executor.model_runner import ModelRunner
from specframe.executor.timing import Clock, PhaseTimer
from specframe.scheduler.output import AdmittedRequest, SchedulerOutput
from specframe.scheduler.scheduler import Scheduler
from specframe.spec_decode.cascade import RequestEvent, SpecComponents
from specframe.spec_decode.draft_length import DraftLengthPolicy
from specframe.spec_decode.metrics import SpecDecodeStats
from specframe.spec_decode.request_drafts import (
    NO_REQUEST_DRAFTS,
    RequestDraftPlan,
    RequestDraftPlanner,
)
from specframe.spec_decode.trees import DraftSize


class Engine:
    """Not thread-safe: `LLM` shares one between callers through a `SharedEngine`."""

    def __init__(
        self,
        *,
        input_processor: InputProcessor,
        scheduler: Scheduler,
        runner: ModelRunner,
        spec: SpecComponents,
        draft_length: DraftLengthPolicy,
        planner: RequestDraftPlanner,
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
        self.draft_sizes: Counter[DraftSize] = Counter()  # of the decode steps, as scheduled
        self._clock = clock
        self._planner = planner
        self._requests: dict[int, EngineRequest] = {}  # waiting or running
        self._self_drafting: dict[int, EngineRequest] = {}  # those with a prediction or a grammar
        self._in_flight: deque[InFlightStep] = deque()
        self._spec_stats = SpecDecodeStats(spec.entries)

    @property
    def has_requests(self) -> bool:
        return bool(self._requests)

    @property
    def has_first_use_costs(self) -> bool:
        """Whether a step can have to compile a kernel or to capture a graph."""
        return self.device.type == "cuda" or self.runner.graphs is not None

    @property
    def drafts_trees(self) -> bool:
        return self.spec.largest_tree.num_nodes > 0

    def add(self, request: EngineRequest) -> None:
        if not request.is_finished:
            self._requests[request.id] = request
            if request.prediction is not None or request.grammar is not None:
                self._self_drafting[request.id] = request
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
    def capture_graphs(self) -> None:
        """Those of greedy steps. Others are captured when they are used."""
        self.runner.capture_graphs(step_limits(self.scheduler, self.draft_length, self._planner))

    @torch.inference_mode()
    def warm_up(self, max_logprobs: int) -> int:
        """Compile and capture all that a later step can need. Gives the number of graphs."""
        limits = step_limits(self.scheduler, self.draft_length, self._planner)
        with device_context(self.device):
            self.runner.warm_up(limits, max_logprobs)
        return self.runner.graphs.num_graphs if self.runner.graphs else 0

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
        self.runner.time_phases(True)
        assert self.runner.timer is not None
        try:
            yield self.runner.timer
        finally:
            self.runner.time_phases(False)

    @contextmanager
    def without_learning(self) -> Iterator[None]:
        """The draft length policy forgets the steps in this block."""
        policy = self.draft_length
        self.draft_length = copy.deepcopy(policy)
        try:
            yield
        finally:
            self.draft_length = policy

    def on_rank_failure(self, callback: Callable[[str], object]) -> None:
        """Call back with the cause, on any thread, if another tensor-parallel rank ends."""
        self.runner.on_rank_failure(callback)

    def _step(self) -> list[EngineRequest]:
        size, decodes_only = self.draft_length.choose(len(self.scheduler.running))
        runs_cascade = size.depth > 0
        # CPU drafts and token masks follow each request's latest tokens, so they rule out overlap.
        drafts_on_cpu = runs_cascade and bool(self.spec.cpu_drafters)
        updated = self._process_outputs(leave_in_flight=0) if drafts_on_cpu else []
        plan = self._plan_request_drafts(size, drafts_on_cpu=drafts_on_cpu)
        if plan.drafts and self._in_flight:  # promising on older tokens, and so worth the wait
            updated = self._process_outputs(leave_in_flight=0)
            plan = self._plan_request_drafts(size, drafts_on_cpu=drafts_on_cpu)
        if plan.drafts:
            size = DraftSize.chain(plan.length)
            decodes_only = False

        started = self._clock()
        scheduled = self.scheduler.schedule(
            size.depth, num_nodes=size.num_nodes, decodes_only=decodes_only
        )
        if scheduled.decode_ids:
            granted = DraftSize(num_nodes=scheduled.num_nodes, depth=scheduled.num_drafts)
            self.draft_sizes[granted] += 1
        self._update_batch(scheduled)
        batches = self.runner.split(scheduled)
        for batch in batches:
            self._launch(batch, plan, runs_cascade=runs_cascade)
        self.scheduler.num_deferred_steps = self.runner.num_deferred_steps

        if not self.overlap or drafts_on_cpu or plan.drafts or self._needs_masks():
            return updated + self._process_outputs(leave_in_flight=0)
        if batches:
            seconds = self._clock() - started if len(batches) == 1 else 0.0
            self._in_flight[-len(batches)].overlapped_seconds = seconds
        return updated + self._process_outputs(leave_in_flight=len(batches))

    def _plan_request_drafts(self, size: DraftSize, *, drafts_on_cpu: bool) -> RequestDraftPlan:
        if not self._self_drafting:
            return NO_REQUEST_DRAFTS
        return plan_request_drafts(
            self._planner,
            size,
            requests=self._self_drafting,
            running=self.scheduler.running,
            stalls_overlap=self.overlap and not (drafts_on_cpu or self._needs_masks()),
        )

    def _update_batch(self, scheduled: SchedulerOutput) -> None:
        for request_id, slot in scheduled.preempted:
            self._notify("on_preempt", self._requests[request_id], slot)
        self.draft_length.add_requests(len(scheduled.admitted))
        if scheduled.new_pages:
            self.runner.add_pages(scheduled.new_pages)
        if scheduled.admitted:
            self._add_to_batch(scheduled.admitted)
        if scheduled.new_snapshots:
            self.runner.add_snapshots(scheduled.new_snapshots)

    def _add_to_batch(self, all_admitted: list[AdmittedRequest]) -> None:
        pairs = [(admitted, self._requests[admitted.request_id]) for admitted in all_admitted]
        self.runner.add_requests(
            [NewRequest(admitted, each.sampling, each.num_logprobs) for admitted, each in pairs]
        )
        for admitted, request in pairs:
            self._notify("on_admit", request, admitted.slot)

    def _needs_masks(self) -> bool:
        running = self.scheduler.running
        return any(self._requests[request_id].sampling.constrained for request_id in running)

    def _launch(
        self, batch: SchedulerOutput, plan: RequestDraftPlan, *, runs_cascade: bool
    ) -> None:
        with interrupts.allowed():  # a kernel may have to compile, or a drafter may hang
            started = self._clock()
            cpu_drafts = collect_cpu_drafts(
                batch,
                plan,
                drafters=self.spec.cpu_drafters if runs_cascade else [],
                requests=self._requests,
            )
            cpu_draft_seconds = self._clock() - started if cpu_drafts else 0.0
            step = self.runner.prepare(batch, cpu_drafts, runs_cascade=runs_cascade)
            if step.needs_grammar_masks:
                apply_masks(self.runner, step, self._requests)
            output = self.runner.execute(step)
        running = self.scheduler.running
        in_flight = InFlightStep(
            output=output,
            scheduled=batch,
            allocations=[running[request_id] for request_id in batch.sampled_ids],
            has_request_drafts=bool(plan.drafts),
            cpu_draft_seconds=cpu_draft_seconds,
        )
        self._in_flight.append(in_flight)
        if self.runner.timer is not None and output.has_valid_timing:
            self.runner.wait_for(output)
            self.runner.timer.add_step(["target", *step.launcher.phases], cpu_draft_seconds)

    def _process_outputs(self, *, leave_in_flight: int) -> list[EngineRequest]:
        updated = []
        while len(self._in_flight) > leave_in_flight:
            updated += self._process_output(self._in_flight.popleft())
        return updated

    def _process_output(self, step: InFlightStep) -> list[EngineRequest]:
        """Append a step's tokens to their requests, and free those that have finished."""
        self.runner.wait_for(step.output)
        started = self._clock()
        for chunk, logprobs in step.output.read_prompt_logprobs():
            if chunk.request_id in self._requests:  # they hold even if it has been preempted
                self._requests[chunk.request_id].add_prompt_logprobs(chunk.scored, logprobs)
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
        if not step.has_request_drafts:
            self._learn_from(step, delivered, output_seconds=self._clock() - started)
        for request in updated:
            if request.is_finished:
                self._free(request)
        return updated

    def _learn_from(
        self, step: InFlightStep, delivered: list[SampledTokens], *, output_seconds: float
    ) -> None:
        if self._self_drafting and step.scheduled.num_drafts and not step.scheduled.prefills:
            self._planner.record_cascade([sampled.num_accepted for sampled in delivered])
        if step.output.has_valid_timing:
            step.record_cost(
                self.draft_length,
                delivered,
                output_seconds=output_seconds,
                has_device_drafters=bool(self.spec.device_drafters.entries),
                is_gpu=self.device.type == "cuda",
            )

    def _free(self, request: EngineRequest) -> None:
        """Release a finished request's slot and pages. Its full pages go to the prefix cache."""
        assert request.output.result is not None
        reason = request.output.result.finish_reason
        if reason != "error":
            self.scheduler.cache_pages(request.id)
        self._requests.pop(request.id, None)
        self._self_drafting.pop(request.id, None)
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
                self.runner.notify(event, request.info(slot))
