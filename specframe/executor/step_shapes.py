"""Choosing a step's padded shape."""

import functools
import operator
from typing import NamedTuple

from specframe.executor.cuda_graphs import CaptureSizes
from specframe.executor.input_batch import InputBatch
from specframe.executor.prefill_inputs import PrefillPacker, PrefillSize
from specframe.executor.timing import PhaseTimer
from specframe.scheduler.output import SchedulerOutput
from specframe.spec_decode.cascade import SpecComponents
from specframe.spec_decode.cpu_drafters import CpuDrafts
from specframe.spec_decode.draft_length import graph_lengths
from specframe.spec_decode.trees import DraftSize, tree_sizes
from specframe_kernels import Features


class StepShape(NamedTuple):
    """All that a captured graph depends on, and so its key."""

    batch_size: int  # decoding requests, padding included
    num_drafts: int  # the length of a chain, or the depth of a tree
    num_nodes: int = 0  # of a tree
    features: Features = Features.GREEDY
    num_logprobs: int | None = None
    drafts_on_device: bool = False
    has_request_drafts: bool = False  # from a prediction or a grammar
    defers_update: bool = False
    prefill_size: PrefillSize | None = None
    timer: PhaseTimer | None = None

    @property
    def query_len(self) -> int:
        """The target's rows for each decoding request."""
        return 1 + (self.num_nodes or self.num_drafts)


class StepShapes:
    def __init__(
        self,
        *,
        spec: SpecComponents,
        batch: InputBatch,
        prefill_packer: PrefillPacker,
        uses_graphs: bool,
    ) -> None:
        self._spec = spec
        self._batch = batch
        self._prefill_packer = prefill_packer
        self._uses_graphs = uses_graphs
        self.batch_sizes = CaptureSizes(batch.max_num_running)
        self._chain_lengths = sorted(
            {*graph_lengths(spec.max_drafts), *graph_lengths(batch.max_request_drafts)}
        )
        self._tree_sizes = tree_sizes(spec.largest_tree)

    def choose(
        self, scheduled: SchedulerOutput, cpu_drafts: CpuDrafts, *, runs_cascade: bool
    ) -> StepShape:
        batch_size = len(scheduled.decode_slots)
        if self._is_padded(scheduled):
            batch_size = self.batch_sizes.round_up(batch_size)
        has_request_drafts = any(each and each[0].is_from_request for each in cpu_drafts)
        drafts_on_device = runs_cascade and self._needs_device_drafts(scheduled, cpu_drafts)
        if has_request_drafts and self._is_padded(scheduled):  # it was planned for a graph
            size = DraftSize.chain(scheduled.num_drafts)
        else:
            size = self._size_for(scheduled, cpu_drafts, drafts_on_device=drafts_on_device)

        slots = scheduled.sampled_slots
        features = {self._batch.features[slot] for slot in slots}
        logprob_counts = {self._batch.num_logprobs[slot] for slot in slots}
        return StepShape(
            batch_size=batch_size,
            num_drafts=size.depth,
            num_nodes=size.num_nodes,
            features=functools.reduce(operator.or_, features, Features.GREEDY),
            num_logprobs=max(
                (count for count in logprob_counts if count is not None), default=None
            ),
            drafts_on_device=drafts_on_device,
            has_request_drafts=has_request_drafts,
            prefill_size=self._prefill_packer.graph_size(scheduled.prefills),
        )

    def fit(self, needed: DraftSize, scheduled: SchedulerOutput) -> DraftSize:
        """The smallest size that holds `needed` and has a graph, within what was scheduled."""
        num_nodes, depth = needed
        if self._is_padded(scheduled):
            if num_nodes:
                fitting = (
                    x for x in self._tree_sizes if x.num_nodes >= num_nodes and x.depth >= depth
                )
                num_nodes, depth = next(fitting, self._tree_sizes[-1])
            else:
                depth = next(length for length in self._chain_lengths if length >= depth)
        limit = DraftSize(num_nodes=scheduled.num_nodes, depth=scheduled.num_drafts)
        return DraftSize(num_nodes=num_nodes, depth=depth).within(limit)

    def sizes_within(self, scheduled: DraftSize) -> list[DraftSize]:
        """All that `fit` can return for a padded step."""
        if scheduled.num_nodes:
            sizes = [DraftSize.chain(0), *self._tree_sizes]
        else:
            sizes = list(map(DraftSize.chain, self._chain_lengths))
        return list(dict.fromkeys(size.within(scheduled) for size in sizes))

    def _is_padded(self, scheduled: SchedulerOutput) -> bool:
        return self._uses_graphs and not scheduled.prefills

    def _size_for(
        self, scheduled: SchedulerOutput, cpu_drafts: CpuDrafts, *, drafts_on_device: bool
    ) -> DraftSize:
        """The scheduled size, or a smaller one if the drafts cannot fill that."""
        depth = max((draft.depth for drafts in cpu_drafts for draft in drafts), default=0)
        num_nodes = 0
        if drafts_on_device:
            depth = max(depth, self._spec.device_drafters.max_drafts)
            num_nodes = scheduled.num_nodes
        elif depth and scheduled.num_nodes:
            num_nodes = max(sum(len(draft.token_ids) for draft in each) for each in cpu_drafts)
        return self.fit(DraftSize(num_nodes=num_nodes, depth=depth), scheduled)

    def _needs_device_drafts(self, scheduled: SchedulerOutput, cpu_drafts: CpuDrafts) -> bool:
        """Not if every request has a chain from the CPU that is earlier in the cascade."""
        entries = self._spec.device_drafters.entries
        if not (scheduled.num_drafts and scheduled.decode_ids and entries):
            return False
        if scheduled.num_nodes or not cpu_drafts:
            return True
        return any(
            not drafts or drafts[0].drafter_index > entries[0].index for drafts in cpu_drafts
        )
