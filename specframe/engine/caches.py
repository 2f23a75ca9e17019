"""Sizing and allocating every layer's cache, from what the layers declare."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from specframe.config.settings import Settings
from specframe.contract.context import Target
from specframe.core.cache_spec import CacheSpec, KVShape, RecurrentShape
from specframe.engine.target import token_budget
from specframe.executor.input_batch import InputBatch
from specframe.executor.kv_cache import allocate_kv_cache, default_num_pages, max_evictable_pages
from specframe.executor.memory_budget import MemoryBudget
from specframe.executor.recurrent_states import RecurrentStates, StatePoolSize, size_state_pool
from specframe.logs import log
from specframe.scheduler.page_allocator import PageAllocator
from specframe.scheduler.state_snapshots import StateSnapshots
from specframe.spec_decode.cascade import SpecComponents


@dataclass(frozen=True, kw_only=True)
class Caches:
    target_layers: list[torch.Tensor]
    pages: PageAllocator
    snapshots: StateSnapshots | None  # for prefix caching with recurrent layers


def allocate_caches(
    settings: Settings,
    target: Target,
    *,
    spec: SpecComponents,
    batch: InputBatch,
    cache_specs: Sequence[Sequence[CacheSpec]],
    target_kv: list[torch.Tensor],
    memory: MemoryBudget,
) -> Caches:
    """`cache_specs` has the target's, then each drafter's. They all share one page table.

    This fills each drafter's `kv_layers`, and `target_kv` unless an earlier engine has.
    """
    page_size = settings.page_size
    max_tree_rows = batch.max_num_seqs * (1 + spec.largest_tree.num_nodes)
    max_decode_rows = max(batch.max_chain_rows, max_tree_rows)
    available_bytes = functools.partial(
        memory.cache_bytes,
        token_budget=token_budget(settings, target.device),
        max_decode_rows=max_decode_rows,
    )
    caches_prefixes = _caches_prefixes(settings, spec)
    kv_shapes = [[each for each in specs if isinstance(each, KVShape)] for specs in cache_specs]
    recurrent_shapes = [x for specs in cache_specs for x in specs if isinstance(x, RecurrentShape)]
    _warn_of_unused_utilization(settings, target)

    state_layers = []
    snapshots = None
    if recurrent_shapes:
        size = size_state_pool(
            target,
            recurrent_shapes,
            available_bytes=available_bytes(),
            max_drafts=batch.max_query_len - 1,
            with_snapshots=caches_prefixes,
        )
        _say_what_states_limit(settings, batch, size, with_snapshots=caches_prefixes)
        batch.states = RecurrentStates(
            size, target, lengths=batch.token_table.lengths, page_table=batch.page_table
        )
        state_layers = [batch.states.allocate(shape) for shape in recurrent_shapes]
        if size.num_snapshots:
            snapshots = StateSnapshots(size.snapshot_entries, page_size)
    can_restore_prefixes = snapshots is not None or not recurrent_shapes

    num_pages = settings.num_pages or default_num_pages(
        target,
        [shape for shapes in kv_shapes for shape in shapes],
        available_bytes=available_bytes(),
        page_size=page_size,
        max_num_seqs=settings.max_num_seqs,
        lookahead=spec.device_drafters.lookahead.num_rows(spec.largest_tree.num_nodes),
    )
    pool = {"num_pages": num_pages, "page_size": page_size}
    target_kv[:] = target_kv or allocate_kv_cache(target, kv_shapes[0], **pool)
    draft_shapes = [shape for shapes in kv_shapes[1:] for shape in shapes]
    paged = iter(target_kv + allocate_kv_cache(target, draft_shapes, **pool))
    recurrent = iter(state_layers)
    target_layers, *draft_layers = (
        [next(paged if isinstance(each, KVShape) else recurrent) for each in specs]
        for specs in cache_specs
    )
    for entry, layers in zip(spec.entries, draft_layers, strict=True):
        entry.context.kv_layers.extend(layers)

    num_evictable = 0
    if caches_prefixes and can_restore_prefixes:
        num_evictable = max_evictable_pages(target, **pool)
    return Caches(
        target_layers=target_layers,
        pages=PageAllocator(**pool, max_evictable_pages=num_evictable),
        snapshots=snapshots,
    )


def _caches_prefixes(settings: Settings, spec: SpecComponents) -> bool:
    name = next((entry.name for entry in spec.entries if entry.needs_whole_prompts), None)
    if settings.enable_prefix_caching and name is not None:
        message = "prefix caching is off: this mode must see every prompt token"
        _say(settings, "enable_prefix_caching", message, mode=name)
        return False
    return settings.enable_prefix_caching


def _warn_of_unused_utilization(settings: Settings, target: Target) -> None:
    if settings.gpu_memory_utilization is None:
        return
    if target.device.type != "cuda":
        log.warning("gpu_memory_utilization has no effect on the CPU")
    elif settings.num_pages:
        log.warning("num_pages sizes the KV cache, and gpu_memory_utilization does not")


def _say_what_states_limit(
    settings: Settings, batch: InputBatch, size: StatePoolSize, *, with_snapshots: bool
) -> None:
    if size.num_running < batch.max_num_seqs:
        message = "the memory for recurrent states limits the batch"
        _say(settings, "max_num_seqs", message, max_num_seqs=size.num_running)
    if with_snapshots and not size.num_snapshots:
        message = "prefix caching is off: no memory is left for snapshots of recurrent states"
        _say(settings, "enable_prefix_caching", message)


def _say(settings: Settings, overruled: str, message: str, **fields: object) -> None:
    """A warning if the user gave the setting that is overruled."""
    say = log.warning if overruled in settings.model_fields_set else log.info
    say(message, **fields)
