"""Building a cascade's drafters, sampler and worker from their plugins' hooks.

A cascade is the list of drafters in `speculative_config`. A single mode is a cascade of one, and
plain decoding is an empty one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import torch

from specframe.contract.context import DraftContext, Target
from specframe.contract.drafter import Drafter, TokenDrafter
from specframe.contract.metadata import SpecMetadata
from specframe.contract.resources import RequestInfo, ResourceManager
from specframe.contract.sampler import Sampler
from specframe.contract.step_data import Drafts
from specframe.contract.worker import FusedWorker, SplitWorker, Worker
from specframe.errors import SpecframeError
from specframe.models.base import CausalModel
from specframe.registry import defaults
from specframe.sampling.samplers import MatchSampler
from specframe.spec_decode.cascade_entry import CascadeEntry
from specframe.spec_decode.cpu_drafters import CpuDrafter
from specframe.spec_decode.device_drafters import DeviceDrafters
from specframe.spec_decode.faults import FaultLog
from specframe.spec_decode.plugin_guards import GuardedSampler, GuardedWorker
from specframe.spec_decode.resolve import ResolvedMode
from specframe.spec_decode.trees import DraftSize
from specframe_kernels import SamplingBatchInfo, Verdict
from specframe_kernels.decoder.token_table import TokenTable

Component = TypeVar("Component")
RequestEvent = Literal["on_admit", "on_preempt", "on_finish", "on_abort"]


@dataclass(frozen=True, kw_only=True)
class SpecComponents:
    entries: list[CascadeEntry]
    cpu_drafters: list[CpuDrafter]
    device_drafters: DeviceDrafters
    sampler: Sampler
    verify: Callable[[torch.Tensor, Drafts, SamplingBatchInfo], Verdict]  # the sampler's, guarded
    worker: Worker

    @property
    def max_drafts(self) -> int:
        return max((entry.max_drafts for entry in self.entries), default=0)

    @property
    def has_own_sampler(self) -> bool:
        """Whether the acceptance rule is a plugin's."""
        return not _is_built_in(self.sampler)

    @property
    def largest_tree(self) -> DraftSize:
        """It has no nodes if the cascade verifies chains."""
        num_nodes = max((entry.max_nodes for entry in self.entries), default=0)
        return DraftSize(num_nodes=num_nodes, depth=self.max_drafts)

    def notify(self, event: RequestEvent, request: RequestInfo, *, with_cpu_drafters: bool) -> None:
        """Tell the resource managers and the CPU drafters that a request gained or lost a slot."""
        for entry in self.entries if with_cpu_drafters else self.device_drafters.entries:
            manager = entry.context.resource_manager
            with entry.faults.contained(manager, event):
                getattr(manager, event)(request)
        for drafter in self.cpu_drafters if with_cpu_drafters else ():
            if event == "on_admit":
                drafter.add_request(request)
            else:
                drafter.remove_request(request)


def build_spec_components(
    cascade: Sequence[tuple[ResolvedMode, SpecMetadata]],
    *,
    target: Target,
    model: CausalModel,
    token_table: TokenTable,
) -> SpecComponents:
    entries: list[CascadeEntry] = []
    samplers: dict[str, Sampler] = {}
    workers: dict[str, Worker] = {}
    for index, (mode, metadata) in enumerate(cascade):
        plugin = mode.plugin
        resource_manager = plugin.call_hook(
            "get_spec_resource_manager",
            ResourceManager,
            config=mode.config,
            target=target,
            metadata=metadata,
        )
        context = DraftContext(
            target=target,
            model=model,
            metadata=metadata,
            resource_manager=resource_manager,
            tokens=token_table.tokens,
            lengths=token_table.lengths,
            kv_layers=[],
        )
        drafter = plugin.call_hook(
            "get_spec_drafter", Drafter, TokenDrafter, config=mode.config, context=context
        )
        is_on_several_ranks = isinstance(drafter, Drafter) and target.mapping.size > 1
        entry = CascadeEntry(
            index=index,
            name=mode.name,
            plugin=plugin,
            config=mode.config,
            context=context,
            drafter=drafter,
            faults=FaultLog(mode.name, is_fatal=is_on_several_ranks),
        )
        entries.append(entry)
        samplers[mode.name] = _build_sampler(mode, context)
        workers[mode.name] = plugin.call_hook(
            "get_spec_worker", Worker, config=mode.config, capturable=entry.capturable
        )
    sampler = _require_equal("samplers", samplers) or MatchSampler()
    verify = sampler.verify
    if not _is_built_in(sampler):
        verify = GuardedSampler(sampler, cascade[0][0].plugin).verify
    return SpecComponents(
        entries=entries,
        cpu_drafters=[
            CpuDrafter(entry, entry.drafter)
            for entry in entries
            if isinstance(entry.drafter, TokenDrafter)
        ],
        device_drafters=DeviceDrafters(entries),
        sampler=sampler,
        verify=verify,
        worker=_choose_worker(entries, workers),
    )


def _is_built_in(sampler: Sampler) -> bool:
    return sampler.__module__ == MatchSampler.__module__


def _build_sampler(mode: ResolvedMode, context: DraftContext) -> Sampler:
    config = mode.config
    sampler = mode.plugin.call_hook("get_spec_sampler", Sampler, config=config, context=context)
    if config.acceptance != "match" and sampler != defaults.get_spec_sampler(config):
        raise SpecframeError(
            f"{mode.name} accepts drafts by its own {type(sampler).__name__}, "
            f"so `acceptance: {config.acceptance}` cannot apply"
        )
    if config.max_total_draft_tokens is not None and sampler != MatchSampler():
        raise SpecframeError(
            f"{mode.name} accepts drafts by its own {type(sampler).__name__}, which verifies "
            "chains only, so it cannot be combined with max_total_draft_tokens"
        )
    return sampler


def _choose_worker(entries: Sequence[CascadeEntry], workers: dict[str, Worker]) -> Worker:
    """A plugin's own worker if there is one. Else the step is split if a device drafter asks."""
    built_in = (FusedWorker, SplitWorker)
    custom = {name: worker for name, worker in workers.items() if type(worker) not in built_in}
    if (worker := _require_equal("workers", custom)) is not None:
        return GuardedWorker(worker, next(x.plugin for x in entries if x.name in custom))
    is_split = any(
        isinstance(entry.drafter, Drafter) and isinstance(workers[entry.name], SplitWorker)
        for entry in entries
    )
    return SplitWorker() if is_split else FusedWorker()


def _require_equal(kind: str, by_mode: dict[str, Component]) -> Component | None:
    """The one component that all the modes agree on, or None if there are no modes."""
    if not by_mode:
        return None
    (first_name, first), *others = by_mode.items()
    for name, other in others:
        if other != first:
            raise SpecframeError(
                f"the cascade has conflicting {kind}: {type(first).__name__} from {first_name} "
                f"and {type(other).__name__} from {name}"
            )
    return first
