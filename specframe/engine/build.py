"""Start-up: from settings to a ready engine. Whatever can be refused is, before weights load."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from specframe.config.settings import Settings
from specframe.contract.context import Target
from specframe.core.cache_spec import KVShape
from specframe.engine.engine import Engine
from specframe.engine.input_processor import InputProcessor
from specframe.engine.target import resolve_target, token_budget
from specframe.errors import SpecframeError, first_line
from specframe.executor.cuda_graphs import CudaGraphBackend, GraphBackend, GraphCache
from specframe.executor.deferred_update import DeferredUpdate
from specframe.executor.device import device_context
from specframe.executor.input_batch import InputBatch, padded_max_len
from specframe.executor.kv_cache import allocate_kv_cache, default_num_pages, max_evictable_pages
from specframe.executor.model_runner import ModelRunner
from specframe.executor.timing import Clock
from specframe.logs import log
from specframe.models.base import CausalModel
from specframe.models.registry import load_model
from specframe.scheduler.page_allocator import PageAllocator
from specframe.scheduler.scheduler import Scheduler
from specframe.spec_decode.cascade import SpecComponents, build_spec_components
from specframe.spec_decode.draft_length import AdaptiveLength, FixedLength
from specframe.spec_decode.request_drafts import (
    CPU_ROW_COSTS,
    GPU_ROW_COSTS,
    MAX_REQUEST_DRAFTS,
    RequestDraftPlanner,
)
from specframe.spec_decode.resolve import ResolvedMode

# Launching a layer from Python takes as long as the GPU needs for about this many rows times the
# square of the hidden size. A larger prefill gains nothing from a graph, and would pay for padding.
_PREFILL_GRAPH_WORK = 4e9
_MAX_PREFILL_GRAPH_ROWS = 4096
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
    model: CausalModel | None = None
    kv_layers: list[torch.Tensor] = field(default_factory=list)
    warns_of_small_pool: bool = True


def build_engine(
    settings: Settings,
    cascade: Sequence[ResolvedMode],
    *,
    loaded: LoadedTarget | None = None,
    platform: Platform | None = None,
) -> Engine:
    loaded = loaded or LoadedTarget()
    target = loaded.target or resolve_target(settings)
    loaded.target = target
    try:
        with torch.no_grad(), device_context(target.device):
            return _build(settings, cascade, target, loaded, platform or Platform())
    except torch.OutOfMemoryError as error:
        cause = first_line(error).split(" If reserved")[0]
        raise SpecframeError(f"{settings.model} does not fit on {target.device}: {cause}") from None


def _build(
    settings: Settings,
    cascade: Sequence[ResolvedMode],
    target: Target,
    loaded: LoadedTarget,
    platform: Platform,
) -> Engine:
    started = time.perf_counter()
    checkpoint = target.checkpoint
    budget = token_budget(settings, target.device)
    needs = [mode.needs(target) for mode in cascade]
    metadata = [mode_metadata for mode_metadata, _ in needs]
    max_drafts = max((each.num_speculative_tokens for each in metadata), default=0)
    max_nodes = (cascade[0].config.max_total_draft_tokens or 0) if cascade else 0
    is_adaptive = bool(cascade) and cascade[0].config.adaptive

    # All weights and buffers come before the KV cache, which takes the memory that is left.
    model = loaded.model or load_model(
        checkpoint,
        target.dtype,
        target.device,
        padded_max_len(target.max_model_len, settings.page_size),
        reproducible=target.reproducible,
    )
    loaded.model = model
    batch = InputBatch(
        target,
        max_drafts=max_drafts,
        max_nodes=max_nodes,
        max_request_drafts=MAX_REQUEST_DRAFTS,
        num_lookahead_tokens=max((each.num_lookahead_tokens for each in metadata), default=0),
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
    draft_kv_shapes = [
        list(mode_metadata.kv_shapes or model.kv_shapes[-1:] * num_layers)
        for mode_metadata, num_layers in needs
    ]
    pages = _allocate_kv_caches(settings, loaded, spec, batch, draft_kv_shapes)

    can_capture = model.capturable and not settings.enforce_eager
    graph_backend = platform.graph_backend(target.device) if can_capture else None
    graph_rows = int(_PREFILL_GRAPH_WORK / checkpoint.config.hidden_size**2) // 32 * 32
    runner = ModelRunner(
        model=model,
        kv_layers=loaded.kv_layers,
        spec=spec,
        batch=batch,
        deferred_update=deferred_update,
        graphs=None if graph_backend is None else GraphCache(graph_backend),
        max_prefill_graph_rows=min(graph_rows, _MAX_PREFILL_GRAPH_ROWS, budget),
        kv_capacity=pages.capacity,
        clock=platform.clock,
    )
    draft_length = FixedLength(max_drafts, max_nodes)
    if is_adaptive:
        free_rows = _FREE_GPU_ROWS if target.device.type == "cuda" else 0
        draft_length = AdaptiveLength(max_drafts, max_nodes, free_rows=free_rows, max_rows=budget)
    with torch.inference_mode():
        runner.capture_graphs(draft_length.sizes, budget)

    kv_tokens = pages.capacity
    if kv_tokens < target.max_model_len and loaded.warns_of_small_pool:
        log.warning("the KV pool limits a request's length", max_model_len=kv_tokens)
    log.info(
        "ready",
        model=checkpoint.name,
        mode="+".join(mode.name for mode in cascade) or "plain",
        device=str(target.device),
        dtype=str(target.dtype).removeprefix("torch."),
        kv_tokens=kv_tokens,
        seconds=round(time.perf_counter() - started, 1),
    )
    return Engine(
        input_processor=InputProcessor(checkpoint, min(target.max_model_len, kv_tokens)),
        scheduler=Scheduler(
            pages,
            max_num_seqs=batch.max_num_seqs,
            token_budget=budget,
            lookahead=spec.device_drafters.lookahead,
        ),
        runner=runner,
        spec=spec,
        draft_length=draft_length,
        planner=_request_draft_planner(spec, batch, uses_graphs=graph_backend is not None),
        clock=platform.clock,
    )


def _request_draft_planner(
    spec: SpecComponents, batch: InputBatch, *, uses_graphs: bool
) -> RequestDraftPlanner:
    max_drafts = batch.max_request_drafts
    if spec.has_own_sampler:  # it may have been built for the configured length
        max_drafts = min(max_drafts, spec.max_drafts)
    costs = GPU_ROW_COSTS if batch.device.type == "cuda" else CPU_ROW_COSTS
    return RequestDraftPlanner(max_drafts=max_drafts, costs=costs, uses_graphs=uses_graphs)


def _allocate_kv_caches(
    settings: Settings,
    loaded: LoadedTarget,
    spec: SpecComponents,
    batch: InputBatch,
    draft_kv_shapes: Sequence[list[KVShape]],
) -> PageAllocator:
    """The target's and each drafter's KV layers. They all share one page table."""
    assert loaded.target is not None
    assert loaded.model is not None
    target = loaded.target
    page_size = settings.page_size
    max_tree_rows = batch.max_num_seqs * (1 + spec.largest_tree.num_nodes)
    num_pages = settings.num_pages or default_num_pages(
        target,
        [shape for shapes in (loaded.model.kv_shapes, *draft_kv_shapes) for shape in shapes],
        page_size=page_size,
        max_num_seqs=settings.max_num_seqs,
        token_budget=token_budget(settings, target.device),
        max_decode_rows=max(batch.max_chain_rows, max_tree_rows),
        lookahead=spec.device_drafters.lookahead.num_rows(spec.largest_tree.num_nodes),
    )
    loaded.kv_layers = loaded.kv_layers or allocate_kv_cache(
        target, loaded.model.kv_shapes, num_pages=num_pages, page_size=page_size
    )
    for entry, shapes in zip(spec.entries, draft_kv_shapes, strict=True):
        layers = allocate_kv_cache(target, shapes, num_pages=num_pages, page_size=page_size)
        entry.context.kv_layers.extend(layers)

    num_evictable = 0
    if _caches_prefixes(settings, spec):
        num_evictable = max_evictable_pages(target, num_pages=num_pages, page_size=page_size)
    return PageAllocator(
        num_pages=num_pages, page_size=page_size, max_evictable_pages=num_evictable
    )


def _caches_prefixes(settings: Settings, spec: SpecComponents) -> bool:
    name = next((entry.name for entry in spec.entries if entry.needs_whole_prompts), None)
    if settings.enable_prefix_caching and name is not None:
        say = log.warning if "enable_prefix_caching" in settings.model_fields_set else log.info
        say("prefix caching is off: this mode must see every prompt token", mode=name)
        return False
    return settings.enable_prefix_caching
