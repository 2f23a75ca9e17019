"""The model runner: it turns a `SchedulerOutput` into padded device inputs, and launches them."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from specframe.contract.drafter import DraftTree
from specframe.contract.resources import RequestInfo
from specframe.contract.step_data import Drafts
from specframe.core.mapping import Mapping
from specframe.executor.async_output import AsyncOutput, scores_to_cpu
from specframe.executor.cuda_graphs import GraphCache
from specframe.executor.deferred_update import DeferredUpdate
from specframe.executor.device_step import DeviceStep
from specframe.executor.input_batch import InputBatch, NewRequest, SlotBuffer
from specframe.executor.padding_steps import PaddingStep, PaddingSteps, StepLimits
from specframe.executor.padding_uploads import warm_up_uploads
from specframe.executor.prefill_inputs import PrefillPacker
from specframe.executor.sampling_variants import ExactVariants, ServingVariants
from specframe.executor.step_launcher import StepLauncher
from specframe.executor.step_shapes import StepShape, StepShapes
from specframe.executor.timing import Clock, DeviceEvent, PhaseTimer
from specframe.executor.tree_step import TreeResources, TreeStep
from specframe.models.base import CausalModel
from specframe.scheduler.output import NewPage, NewSnapshot, SchedulerOutput
from specframe.spec_decode.cascade import RequestEvent, SpecComponents
from specframe.spec_decode.cpu_drafters import CpuDrafts
from specframe.spec_decode.draft_buffers import DraftBuffers
from specframe.spec_decode.tree_buffers import TreeBuffers
from specframe.spec_decode.trees import DraftSize, PrunedTree
from specframe_kernels import Features
from specframe_kernels.decoder.kv_commit import KVLayers


@dataclass(frozen=True, kw_only=True)
class PreparedStep:
    scheduled: SchedulerOutput
    launcher: StepLauncher
    start: DeviceEvent
    num_warm_ups: int  # of the graph cache, before this step
    needs_grammar_masks: bool

    @property
    def query_len(self) -> int:
        return self.launcher.shape.query_len

    @property
    def can_prune(self) -> bool:
        """Not if the drafts were sampled for the rejection rule: dropping one would bias it."""
        drafts = self.launcher.state.drafts
        return drafts is not None and drafts.probs is None


class ModelRunner:
    def __init__(
        self,
        *,
        mapping: Mapping,
        model: CausalModel,
        kv_layers: list[torch.Tensor],
        spec: SpecComponents,
        batch: InputBatch,
        deferred_update: DeferredUpdate | None,
        graphs: GraphCache | None,
        prefill_graph_rows: Sequence[int],
        kv_capacity: int,
        clock: Clock,
    ) -> None:
        self.model = model
        self.kv_layers = kv_layers
        self.batch = batch
        self.graphs = graphs
        self.timer: PhaseTimer | None = None  # if set, decode steps are timed by phase
        self._mapping = mapping
        self._spec = spec
        self._deferred_update = deferred_update
        self._clock = clock
        self._prefill_packer = PrefillPacker(batch, prefill_graph_rows if graphs else [])
        self._shapes = StepShapes(
            spec=spec,
            batch=batch,
            prefill_packer=self._prefill_packer,
            uses_graphs=graphs is not None,
        )
        self._variants: ExactVariants | ServingVariants = ExactVariants(batch.vocab_size)
        self._decode_slots = SlotBuffer(batch)
        self._drafter_slots = SlotBuffer(batch)
        self._draft_buffers = DraftBuffers(
            max_num_seqs=batch.max_num_seqs,
            max_chain_rows=batch.max_chain_rows,
            max_nodes=spec.largest_tree.num_nodes,
            vocab_size=batch.vocab_size,
            device=batch.device,
        )
        self._tree_resources = None
        if spec.largest_tree.num_nodes:
            buffers = TreeBuffers(
                max_num_seqs=batch.max_num_seqs,
                max_nodes=spec.largest_tree.num_nodes,
                num_drafters=len(spec.entries),
                device=batch.device,
            )
            self._tree_resources = TreeResources(
                buffers=buffers, target_kv=KVLayers(kv_layers), kv_capacity=kv_capacity
            )
        if graphs is not None and mapping.group is not None:
            weakref.finalize(self, _drop_graphs, graphs, mapping)

    @property
    def num_deferred_steps(self) -> int:
        """How many of a request's last positions may still lack the draft model's KV."""
        return self._deferred_update.num_deferred_steps if self._deferred_update else 0

    def capture_graphs(self, limits: StepLimits) -> None:
        """Capture greedy steps of every size. Others are captured when used."""
        if self.graphs is None:
            return
        self._run_on_padding(self._padding_steps(limits).greedy())
        if self._deferred_update is not None and self._spec.device_drafters.capturable:
            self._deferred_update.warm_up(self.graphs, max_rows=limits.token_budget)

    def warm_up(self, limits: StepLimits, max_logprobs: int) -> None:
        """Compile and capture all that a later step can need."""
        max_logprobs = min(max_logprobs, self.batch.vocab_size)
        warm_up_uploads(self.batch)
        steps = self._padding_steps(limits)
        self._run_on_padding(steps.for_serving(max_logprobs))
        if self._deferred_update is not None:
            self._deferred_update.reset([self.batch.padding_slot])
            self._deferred_update.warm_up(self.graphs, max_rows=math.inf)
        self._variants = ServingVariants(steps.common_shapes(), max_logprobs)
        if self.graphs is not None:
            self.graphs.is_complete = True
        DeviceEvent(self.batch.device, self._clock).synchronize()

    def add_requests(self, requests: Sequence[NewRequest]) -> None:
        self.batch.add_requests(requests)
        if self._deferred_update is not None:
            self._deferred_update.reset([each.admitted.slot for each in requests])

    def add_pages(self, pages: Sequence[NewPage]) -> None:
        self.batch.add_pages(pages)

    def add_snapshots(self, snapshots: Sequence[NewSnapshot]) -> None:
        assert self.batch.states is not None
        self.batch.states.add_snapshots(snapshots)

    def notify(self, event: RequestEvent, request: RequestInfo) -> None:
        self._spec.notify(event, request, with_cpu_drafters=self._mapping.rank == 0)

    def on_rank_failure(self, callback: Callable[[str], object]) -> None:
        """A runner that is alone has no other rank."""

    def time_phases(self, is_on: bool) -> None:
        self.timer = PhaseTimer(self.batch.device, self._clock) if is_on else None

    def split(self, scheduled: SchedulerOutput) -> list[SchedulerOutput]:
        """The batches to launch. A prefill runs apart from trees, or if both then get graphs."""
        if not scheduled.decode_ids:
            return [scheduled] if scheduled.prefills else []
        fits_a_graph = self._prefill_packer.graph_size(scheduled.prefills) is not None
        if not (fits_a_graph or (scheduled.prefills and scheduled.num_nodes)):
            return [scheduled]
        return [replace(scheduled, prefills=[]), replace(scheduled, decode_ids=[], decode_slots=[])]

    def prepare(
        self, scheduled: SchedulerOutput, cpu_drafts: CpuDrafts, *, runs_cascade: bool
    ) -> PreparedStep:
        """Without `runs_cascade`, the scheduled rows are for the requests' own drafts alone."""
        num_warm_ups = self.graphs.num_warm_ups if self.graphs else 0
        defers_update = bool(self._deferred_update and self._deferred_update.before_step(scheduled))
        start = DeviceEvent(self.batch.device, self._clock)
        needed = self._shapes.choose(scheduled, cpu_drafts, runs_cascade=runs_cascade)._replace(
            defers_update=defers_update, timer=None if scheduled.prefills else self.timer
        )
        shape = self._variants.covering(needed, is_eager=not self._has_graph(needed, scheduled))
        return PreparedStep(
            scheduled=scheduled,
            launcher=self._launcher(shape, scheduled, cpu_drafts),
            start=start,
            num_warm_ups=num_warm_ups,
            needs_grammar_masks=Features.CONSTRAINED in needed.features,
        )

    def read_drafts(self, step: PreparedStep) -> list[DraftTree]:
        """Run the drafters now and wait for their tokens, on which grammar masks depend."""
        step.launcher.launch("draft")
        drafts = step.launcher.state.drafts
        num_decodes = len(step.scheduled.decode_ids)
        if drafts is None:
            return [DraftTree([], [])] * num_decodes
        chain = range(-1, drafts.tokens.shape[1] - 1)
        all_parents = [chain] * num_decodes if drafts.parents is None else drafts.parents.tolist()
        trees = []
        for tokens, parents in zip(drafts.tokens[:num_decodes].tolist(), all_parents, strict=False):
            num_drafts = len(tokens) - tokens.count(-1)  # the padding comes last
            trees.append(DraftTree(tokens[:num_drafts], parents[:num_drafts]))
        return trees

    def prune(self, step: PreparedStep, trees: Sequence[PrunedTree]) -> None:
        """After `read_drafts`: leave the step only these drafts, in as few rows as fit them."""
        shape = step.launcher.shape
        needed = DraftSize(
            num_nodes=max(len(tree.nodes) for tree in trees) if shape.num_nodes else 0,
            depth=max(tree.depth for tree in trees),
        )
        size = self._shapes.fit(needed, step.scheduled)
        drafts = None
        if self._tree_resources is not None and size.num_nodes:
            self._tree_resources.buffers.prune(
                trees,
                batch_size=shape.batch_size,
                old_nodes=shape.num_nodes,
                new_nodes=size.num_nodes,
            )
        elif size.depth:
            drafts = self._draft_buffers.prune(trees, shape.batch_size, size.depth)
        shape = shape._replace(num_drafts=size.depth, num_nodes=size.num_nodes)
        step.launcher.replace_drafts(self._device_step(shape, step.scheduled), drafts)

    def set_grammar_masks(self, slots: list[int], masks: NDArray[np.int32]) -> None:
        self.batch.set_grammar_masks(slots, masks)

    def execute(self, step: PreparedStep) -> AsyncOutput:
        scheduled = step.scheduled
        shape = step.launcher.shape
        self._spec.worker.execute(step.launcher)
        prefill_slots = [chunk.slot for chunk in scheduled.prefills if chunk.is_last]
        slot_groups = [slots for slots in (scheduled.decode_slots, prefill_slots) if slots]
        is_replay = self.graphs is None or self.graphs.num_warm_ups == step.num_warm_ups
        return AsyncOutput(
            groups=[output.to_cpu() for output in step.launcher.outputs()[: len(slot_groups)]],
            num_logprobs=[[self.batch.num_logprobs[x] for x in slots] for slots in slot_groups],
            scored_chunks=list(map(scores_to_cpu, step.launcher.state.scored_chunks)),
            size=DraftSize(num_nodes=shape.num_nodes, depth=shape.num_drafts),
            has_valid_timing=is_replay and not scheduled.prefills,
            start=step.start,
            end=DeviceEvent(self.batch.device, self._clock),
        )

    def wait_for(self, output: AsyncOutput) -> None:
        output.end.synchronize()

    def _padding_steps(self, limits: StepLimits) -> PaddingSteps:
        return PaddingSteps(
            spec=self._spec,
            batch=self.batch,
            shapes=self._shapes,
            prefill_packer=self._prefill_packer,
            can_defer_update=self._deferred_update is not None,
            limits=limits,
        )

    def _run_on_padding(self, steps: Sequence[PaddingStep]) -> None:
        # Largest first, so that the smaller graphs fit in the memory that it leaves.
        for shape, chunks in sorted(steps, key=lambda step: step.num_rows, reverse=True):
            padding = SchedulerOutput(num_drafts=shape.num_drafts, prefills=list(chunks))
            for _ in ("compile", "capture") if self._has_graph(shape, padding) else ("compile",):
                launcher = self._launcher(shape, padding, [])
                self._spec.worker.execute(launcher)
            for output in launcher.outputs():
                output.to_cpu()  # which sets pinned memory aside

    def _has_graph(self, shape: StepShape, scheduled: SchedulerOutput) -> bool:
        return self.graphs is not None and (not scheduled.prefills or bool(shape.prefill_size))

    def _launcher(
        self, shape: StepShape, scheduled: SchedulerOutput, cpu_drafts: CpuDrafts
    ) -> StepLauncher:
        drafts = self._upload_drafts(shape, cpu_drafts)
        return StepLauncher(self._device_step(shape, scheduled), self.graphs, drafts)

    def _upload_drafts(self, shape: StepShape, cpu_drafts: CpuDrafts) -> Drafts | None:
        """Returns the chains. Trees are still to be merged on the device."""
        if not (shape.num_drafts and (self._spec.cpu_drafters or shape.has_request_drafts)):
            return None
        if self._tree_resources is None or not shape.num_nodes:
            return self._draft_buffers.upload(cpu_drafts, shape.batch_size, shape.num_drafts)
        self._tree_resources.buffers.upload(
            cpu_drafts, batch_size=shape.batch_size, num_nodes=shape.num_nodes
        )
        return None

    def _device_step(self, shape: StepShape, scheduled: SchedulerOutput) -> DeviceStep:
        """Uploads the slots and the prefill chunks."""
        make_step: Callable[..., DeviceStep] = DeviceStep
        if self._tree_resources is not None and shape.num_nodes:
            make_step = functools.partial(TreeStep, resources=self._tree_resources)
        prefill = None
        if scheduled.prefills or shape.prefill_size:
            prefill = self._prefill_packer.pack(
                scheduled.prefills,
                first_row=shape.batch_size * shape.query_len,
                size=shape.prefill_size,
            )
        decode_slots = self._decode_slots.fill(scheduled.decode_slots, shape.batch_size)
        drafter_slots = decode_slots
        if self._spec.device_drafters.entries:
            drafter_slots = self._drafter_slots.fill(scheduled.decode_slots, shape.batch_size)
        return make_step(
            mapping=self._mapping,
            model=self.model,
            kv_layers=self.kv_layers,
            spec=self._spec,
            batch=self.batch,
            draft_buffers=self._draft_buffers,
            deferred_update=self._deferred_update,
            shape=shape,
            decode_slots=decode_slots,
            drafter_slots=drafter_slots,
            prefill=prefill,
            uses_graphs=self._has_graph(shape, scheduled),
        )


def _drop_graphs(graphs: GraphCache, kept_alive: Mapping) -> None:
    """The group must outlive them: NCCL's teardown blocks while a graph holds one of its calls."""
    graphs.clear()
