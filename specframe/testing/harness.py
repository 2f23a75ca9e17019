"""The test harness: it runs a mode on the tiny model, and records all that the mode drafts."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from specframe.config.settings import Settings
from specframe.config.validation import resolve_aliases, validate
from specframe.contract.drafter import Drafter
from specframe.contract.resources import RequestInfo
from specframe.contract.step_data import Advance, DraftBatch, Drafts, LogitsOf
from specframe.engine.build import LoadedTarget, Platform, build_engine
from specframe.engine.engine import Engine
from specframe.engine.loop import EngineLoop
from specframe.engine.outputs import Output
from specframe.engine.request import EngineRequest
from specframe.engine.target import resolve_target
from specframe.registry.plugin import Plugin
from specframe.spec_decode.cascade_entry import CascadeEntry
from specframe.spec_decode.cpu_drafters import CpuDraft
from specframe.spec_decode.draft_batch import ChainDraftBatch, TreeDraftBatch
from specframe.spec_decode.faults import FaultLog
from specframe.spec_decode.resolve import ResolvedMode
from specframe.spec_decode.trees import DraftSize
from specframe.testing.cases import Case
from specframe.testing.tiny import save_tiny_target, save_untrained_head

_PREFIX = "speculative_config."


@dataclass(frozen=True, kw_only=True)
class DraftInput:
    """All that a request's drafts may depend on."""

    seed: int | None
    token_ids: tuple[int, ...]
    size: DraftSize


@dataclass(kw_only=True)
class DraftRecord:
    """What was drafted for one request in one step."""

    drafts: list[int]
    parents: list[int] | None = None  # of a tree
    logits: list[torch.Tensor] = field(default_factory=list)  # for each level, [rows, any width]
    probs: torch.Tensor | None = None

    def __str__(self) -> str:
        return f"{self.drafts}" + (f" with the parents {self.parents}" if self.parents else "")


DraftRecords = dict[DraftInput, DraftRecord]


class Harness:
    def __init__(
        self, plugin: Plugin, options: Mapping[str, Any], folder: Path, platform: Platform
    ) -> None:
        self.plugin = plugin
        self.platform = platform
        save_tiny_target(folder / "target")
        self._settings: dict[str, Any] = {
            "model": str(folder / "target"),
            "dtype": "float32",
            "device": "cpu",
            "max_num_seqs": 16,
            "page_size": 4,
            "num_pages": 256,
        }
        target = resolve_target(validate(Settings, self._settings))
        self._loaded = LoadedTarget(target)
        config_class = plugin.mode.config_class
        self._options = resolve_aliases(config_class, options, _PREFIX)
        self._options |= {"method": plugin.mode.name, "adaptive": False}
        # A real head would not fit the tiny model.
        if model := config_class.model_fields.get("model"):
            if plugin.implements("get_spec_trainable_head"):
                save_untrained_head(plugin, target, folder / "head")
                self._options["model"] = str(folder / "head")
            elif model.is_required() or "model" in self._options:
                self._options["model"] = self._settings["model"]
        self.config = self.config_with()
        shared_state = plugin.mode.shared_state
        self.shares_state = shared_state(self.config) if callable(shared_state) else shared_state
        self.fault_logs: list[FaultLog] = []  # of every engine started
        self.solo_records = functools.cache(lambda case: self.start().record(case))

    def config_with(self, **options: Any) -> Any:
        return validate(self.plugin.mode.config_class, self._options | options, _PREFIX)

    def start(
        self,
        config: Any = None,
        *,
        is_plain: bool = False,
        platform: Platform | None = None,
        **overrides: Any,
    ) -> "EngineUnderTest":
        """Build a new engine, with a new drafter."""
        settings = validate(Settings, self._settings | overrides)
        loaded = LoadedTarget(warns_of_small_pool=False)
        if "device" not in overrides:
            loaded.target = self._loaded.target
            loaded.model = self._loaded.model
        mode = ResolvedMode(
            name=self.plugin.mode.name, plugin=self.plugin, config=config or self.config
        )
        engine = build_engine(
            settings, [] if is_plain else [mode], loaded=loaded, platform=platform
        )
        if "device" not in overrides:
            self._loaded.model = loaded.model
        self.fault_logs += [entry.faults for entry in engine.spec.entries]
        return EngineUnderTest(engine)


class EngineUnderTest:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._requests: dict[int, EngineRequest] = {}  # by id
        self._requests_by_slot: dict[int, EngineRequest] = {}

    @property
    def entry(self) -> CascadeEntry:
        return self.engine.spec.entries[0]

    def run(
        self, case: Case, *, abort_after: int | None = None, preempt_every: int | None = None
    ) -> list[Output]:
        """`abort_after` and `preempt_every` count steps."""
        process = self.engine.input_processor.process
        requests = [process(x.prompt, case.params(x), is_chat=False) for x in case.requests]
        self._requests = {request.id: request for request in requests}
        with EngineLoop(self.engine, requests) as loop:
            for num_steps, _ in enumerate(loop):
                if num_steps == abort_after:
                    break
                if preempt_every and num_steps % preempt_every == 0:
                    self.engine.preempt_all()
        return [request.output.result for request in requests if request.output.result]

    def record(self, case: Case, *, preempt_every: int | None = None) -> DraftRecords:
        records: DraftRecords = {}
        drafter = self.entry.drafter
        if isinstance(drafter, Drafter):
            draft = functools.partial(self._record_draft, records, drafter.draft)
            recording = overriding(drafter, "draft", draft)
        else:
            (cpu_drafter,) = self.engine.spec.cpu_drafters
            propose = functools.partial(_record_proposal, records, cpu_drafter.propose)
            recording = overriding(cpu_drafter, "propose", propose)
        manager = self.entry.context.resource_manager
        on_admit = functools.partial(self._record_slot, manager.on_admit)
        with recording, overriding(manager, "on_admit", on_admit):
            self.run(case, preempt_every=preempt_every)
        return records

    def _record_slot(self, on_admit: Callable[[RequestInfo], None], request: RequestInfo) -> None:
        self._requests_by_slot[request.slot] = self._requests[request.id]
        on_admit(request)

    def _record_draft(
        self, records: DraftRecords, draft: Callable[[DraftBatch], Drafts], batch: DraftBatch
    ) -> Drafts:
        with _recording_logits(batch) as levels:
            drafts = draft(batch)
        size = DraftSize(num_nodes=batch.max_nodes or 0, depth=batch.k)
        proposed = drafts
        if isinstance(batch, TreeDraftBatch):
            proposed = batch._trees.tree_grown_for(drafts) or drafts
        for row, slot in enumerate(batch.slots.tolist()):
            count = None if proposed.counts is None else max(int(proposed.counts[row]), 0)
            tokens = proposed.tokens[row, :count].tolist()
            records[_draft_input(self._requests_by_slot[slot], size)] = DraftRecord(
                drafts=tokens[: [*tokens, -1].index(-1)] if proposed.parents is None else tokens,
                parents=None if proposed.parents is None else proposed.parents[row].tolist(),
                logits=[logits.unflatten(0, (len(batch.slots), -1))[row] for logits in levels],
                probs=None if drafts.probs is None else drafts.probs[row].clone(),
            )
        return drafts


@contextmanager
def _recording_logits(batch: DraftBatch) -> Iterator[list[torch.Tensor]]:
    """The logits of each level that is drafted in the block."""
    assert isinstance(batch, ChainDraftBatch)
    levels: list[torch.Tensor] = []
    sample = batch._backend.sample
    grow = batch.grow

    def recorded(logits: torch.Tensor) -> torch.Tensor:
        levels.append(logits.clone())
        return logits

    def recording_sample(logits: torch.Tensor, *others: Any) -> Drafts:
        return sample(recorded(logits), *others)

    def recording_grow(
        states: torch.Tensor, advance: Advance, logits: LogitsOf, **options: Any
    ) -> Drafts:
        return grow(states, advance, lambda x: recorded(logits(x)), **options)

    with overriding(batch._backend, "sample", recording_sample):
        if isinstance(batch, TreeDraftBatch):  # which samples its levels apart from the backend
            with overriding(batch, "grow", recording_grow):
                yield levels
        else:
            yield levels


def overriding(instance: object, method: str, function: object) -> AbstractContextManager[Any]:
    """Replace a method on this one instance, which may be frozen, for the length of a block."""
    return mock.patch.dict(vars(instance), {method: function})


def _record_proposal(
    records: DraftRecords,
    propose: Callable[[EngineRequest, DraftSize], CpuDraft | None],
    request: EngineRequest,
    size: DraftSize,
) -> CpuDraft | None:
    draft = propose(request, size)
    records[_draft_input(request, size)] = DraftRecord(
        drafts=draft.token_ids if draft else [],
        parents=list(draft.parents) if draft and size.num_nodes else None,
    )
    return draft


def _draft_input(request: EngineRequest, size: DraftSize) -> DraftInput:
    seed = request.sampling.seed if request.sampling.temperature else None
    return DraftInput(seed=seed, token_ids=tuple(request.token_ids), size=size)
