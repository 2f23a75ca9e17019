"""Start-up: from settings to a ready engine. Whatever can be refused is, before weights load."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from specframe.config.settings import Settings
from specframe.contract.context import Target
from specframe.contract.metadata import SpecMetadata
from specframe.core.cache_spec import CacheSpec, RecurrentShape
from specframe.distributed.leader import Leader
from specframe.engine.caches import allocate_caches
from specframe.engine.engine import Engine
from specframe.engine.input_processor import InputProcessor
from specframe.engine.ranks import ranks_per_device
from specframe.engine.target import resolve_target, token_budget
from specframe.errors import SpecframeError, first_line
from specframe.executor.cuda_graphs import CudaGraphBackend, GraphBackend, GraphCache
from specframe.executor.deferred_update import DeferredUpdate
from specframe.executor.device import device_context
from specframe.executor.input_batch import InputBatch, padded_max_len
from specframe.executor.memory_budget import MemoryBudget
from specframe.executor.model_runner import ModelRunner
from specframe.executor.prefill_inputs import prefill_graph_rows
from specframe.executor.timing import Clock
from specframe.layers.recurrent_cache import affordable_drafts
from specframe.logs import log
from specframe.models.base import CausalModel
from specframe.models.registry import load_model
from specframe.scheduler.scheduler import Scheduler
from specframe.spec_decode.cascade import SpecComponents, build_spec_components
from specframe.spec_decode.draft_length import AdaptiveLength, DraftLengthPolicy, FixedLength
from specframe.spec_decode.request_drafts import (
    CPU_ROW_COSTS,
    GPU_ROW_COSTS,
    MAX_REQUEST_DRAFTS,
    RequestDraftPlanner,
)
from specframe.spec_decode.resolve import ResolvedMode, without_trees

_FREE_GPU_ROWS = 64  # up to here, a step's time goes to reading the weights


def _cuda_graphs(device: torch.device) -> GraphBackend | None:
    return CudaGraphBackend(device) if device.type == "cuda" else None


@dataclass(frozen=True, kw_only=True)
class Platform:
    """What the engine takes from its machine. Tests pass simulated ones."""

    clock: Clock = time.perf_counter
    graph_backend: Callable[[torch.device], GraphBackend | None] = _cuda_graphs


@dataclass
class LoadedTarget:
    """The target's weights and KV cache, for engines that take turns on them.

    The first engine that is built with it loads whatever is missing.
    """

    target: Target | None = None
    memory: MemoryBudget | None = None  # from before the weights were loaded
    model: CausalModel | None = None
    kv_layers: list[torch.Tensor] = field(default_factory=list)
    warns_of_small_pool: bool = True
    leader: Leader | None = None  # of the ranks that hold the other shards
    engine_id: int | None = None  # by which they know an engine that uses them


def build_engine(
    settings: Settings,
    cascade: Sequence[ResolvedMode],
    *,
    loaded: LoadedTarget | None = None,
    platform: Platform | None = None,
    make_runner: Callable[..., ModelRunner] = ModelRunner,
) -> Engine:
    """One rank's engine, where `loaded.target` says which. `start_engine` starts them all."""
    loaded = loaded or LoadedTarget()
    target = loaded.target or resolve_target(settings)
    loaded.target = target
    try:
        with torch.no_grad(), device_context(target.device):
            return _build(
                settings,
                cascade,
                target=target,
                loaded=loaded,
                platform=platform or Platform(),
                make_runner=make_runner,
            )
    except torch.OutOfMemoryError as error:
        cause = first_line(error).split(" If reserved")[0]
        raise SpecframeError(f"{settings.model} does not fit on {target.device}: {cause}") from None


def _build(
    settings: Settings,
    cascade: Sequence[ResolvedMode],
    *,
    target: Target,
    loaded: LoadedTarget,
    platform: Platform,
    make_runner: Callable[..., ModelRunner],
) -> Engine:
    started = time.perf_counter()
    checkpoint = target.checkpoint
    budget = token_budget(settings, target.device)
    needs = [mode.needs(target) for mode in cascade]
    metadata = [mode_metadata for mode_metadata, _ in needs]
    recurrent_shapes = _recurrent_shapes(target, metadata)
    if recurrent_shapes:
        cascade = without_trees(cascade, reason="recurrent layers roll back along one path")
    is_adaptive = bool(cascade) and cascade[0].config.adaptive

    # All weights and buffers come before the KV cache, which takes the memory that is left.
    memory, model = _load_once(settings, target, loaded)
    batch = _input_batch(
        target,
        cascade,
        metadata,
        recurrent_shapes=recurrent_shapes,
        page_size=settings.page_size,
    )
    spec = build_spec_components(
        list(zip(cascade, metadata, strict=True)),
        target=target,
        model=model,
        token_table=batch.token_table,
    )
    deferred_update = None
    if is_adaptive and spec.device_drafters.deferrable:
        deferred_update = DeferredUpdate(target=target, batch=batch, drafters=spec.device_drafters)
    draft_cache_specs: list[Sequence[CacheSpec]] = [
        mode_metadata.kv_shapes or model.kv_shapes[-1:] * num_layers
        for mode_metadata, num_layers in needs
    ]
    caches = allocate_caches(
        settings,
        target,
        spec=spec,
        batch=batch,
        cache_specs=[model.cache_specs, *draft_cache_specs],
        target_kv=loaded.kv_layers,
        memory=memory,
    )
    pages = caches.pages

    graphs = _graph_cache(settings, target, platform) if model.capturable else None
    runner = make_runner(
        mapping=target.mapping,
        model=model,
        kv_layers=caches.target_layers,
        spec=spec,
        batch=batch,
        deferred_update=deferred_update,
        graphs=graphs,
        prefill_graph_rows=prefill_graph_rows(checkpoint.config.hidden_size, budget),
        kv_capacity=pages.capacity,
        clock=platform.clock,
    )
    input_processor = InputProcessor(
        checkpoint,
        min(target.max_model_len, pages.capacity),
        tool_call_parser=settings.tool_call_parser,
        reasoning_parser=settings.reasoning_parser,
        seed=settings.seed,
    )
    engine = Engine(
        input_processor=input_processor,
        scheduler=Scheduler(
            pages,
            snapshots=caches.snapshots,
            max_num_seqs=batch.max_num_running,
            token_budget=budget,
            lookahead=spec.device_drafters.lookahead,
        ),
        runner=runner,
        spec=spec,
        draft_length=_draft_length_policy(
            spec, target.device, is_adaptive=is_adaptive, max_rows=budget
        ),
        planner=_request_draft_planner(spec, batch, uses_graphs=graphs is not None),
        clock=platform.clock,
    )
    engine.capture_graphs()

    if pages.capacity < target.max_model_len and loaded.warns_of_small_pool:
        log.warning("the KV pool limits a request's length", max_model_len=pages.capacity)
    _log_ready(target, cascade, kv_tokens=pages.capacity, seconds=time.perf_counter() - started)
    return engine


def _load_once(
    settings: Settings, target: Target, loaded: LoadedTarget
) -> tuple[MemoryBudget, CausalModel]:
    """Whatever `loaded` lacks is made now, and kept there for later engines."""
    loaded.memory = loaded.memory or MemoryBudget(
        target,
        settings.gpu_memory_utilization,
        num_sharing=ranks_per_device(settings, target.device),
    )
    loaded.model = loaded.model or load_model(
        target.checkpoint,
        target.dtype,
        target.device,
        padded_max_len(target.max_model_len, settings.page_size),
        reproducible=target.reproducible,
        mapping=target.mapping,
    )
    return loaded.memory, loaded.model


def _graph_cache(settings: Settings, target: Target, platform: Platform) -> GraphCache | None:
    """Ranks that share a GPU get none, since they talk over gloo, which waits for the device."""
    shares_gpu = target.device.type == "cuda" and ranks_per_device(settings, target.device) > 1
    if settings.enforce_eager or shares_gpu:
        return None
    backend = platform.graph_backend(target.device)
    return None if backend is None else GraphCache(backend)


def _recurrent_shapes(target: Target, metadata: Sequence[SpecMetadata]) -> set[RecurrentShape]:
    """Of the target, and of any draft model."""
    specs = [*target.cache_specs_of(target.checkpoint), *(x for m in metadata for x in m.kv_shapes)]
    return {spec for spec in specs if isinstance(spec, RecurrentShape)}


def _input_batch(
    target: Target,
    cascade: Sequence[ResolvedMode],
    metadata: Sequence[SpecMetadata],
    *,
    recurrent_shapes: set[RecurrentShape],
    page_size: int,
) -> InputBatch:
    """With room for the largest drafts of the cascade, and of the requests."""
    max_drafts = max((each.num_speculative_tokens for each in metadata), default=0)
    affordable = [max(affordable_drafts(x, target.dtype), max_drafts) for x in recurrent_shapes]
    return InputBatch(
        target,
        max_drafts=max_drafts,
        max_nodes=(cascade[0].config.max_total_draft_tokens or 0) if cascade else 0,
        max_request_drafts=min([MAX_REQUEST_DRAFTS, *affordable]),
        num_lookahead_tokens=max((each.num_lookahead_tokens for each in metadata), default=0),
        page_size=page_size,
    )


def _draft_length_policy(
    spec: SpecComponents, device: torch.device, *, is_adaptive: bool, max_rows: int
) -> DraftLengthPolicy:
    max_nodes, max_drafts = spec.largest_tree
    if not is_adaptive:
        return FixedLength(max_drafts, max_nodes)
    free_rows = _FREE_GPU_ROWS if device.type == "cuda" else 0
    return AdaptiveLength(max_drafts, max_nodes, free_rows=free_rows, max_rows=max_rows)


def _request_draft_planner(
    spec: SpecComponents, batch: InputBatch, *, uses_graphs: bool
) -> RequestDraftPlanner:
    max_drafts = batch.max_request_drafts
    if spec.has_own_sampler:  # it may have been built for the configured length
        max_drafts = min(max_drafts, spec.max_drafts)
    costs = GPU_ROW_COSTS if batch.device.type == "cuda" else CPU_ROW_COSTS
    return RequestDraftPlanner(max_drafts=max_drafts, costs=costs, uses_graphs=uses_graphs)


def _log_ready(
    target: Target, cascade: Sequence[ResolvedMode], *, kv_tokens: int, seconds: float
) -> None:
    log.info(
        "ready",
        model=target.checkpoint.name,
        mode="+".join(mode.name for mode in cascade) or "plain",
        device=str(target.device),
        dtype=str(target.dtype).removeprefix("torch."),
        **({"ranks": target.mapping.size} if target.mapping.group else {}),
        kv_tokens=kv_tokens,
        seconds=round(seconds, 1),
    )
