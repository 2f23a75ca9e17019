"""Causal attention in 16 bits on Hopper. It gives the bits of `attention_portable`, faster.

It is written in Gluon, Triton's lower level, since it needs warps with different roles. A producer
warpgroup copies keys and values from their pages into a ring in shared memory. One or two consumer
warpgroups each attend for 64 lanes, where a lane is one query head of one row.

A stage of the ring holds a tile's keys and the values of the tile before. A consumer starts both
matrix products of a stage together, and computes the tile's softmax while the second still runs.
"""

from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from specframe_kernels.decoder.attention_splits import (
    EMPTY,
    PartialStates,
    attention_operands,
    merge,
    normalize,
    share_of_splits,
    softmax_step,
    split_start,
)
from specframe_kernels.decoder.lazy_rescale import rescale_if_needed
from specframe_kernels.decoder.paged_rows import PagedRows, RowGroup
from specframe_kernels.decoder.ring import async_load, next_stage
from specframe_kernels.launch import Pointer, Scalar, Tile, await_inputs, is_hopper, launch

_KEYS = gl.constexpr(64)  # in a tile, as in the portable kernel
_LANES = gl.constexpr(64)  # of a consumer
_ROW_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16 bytes a thread
_SCORE_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _KEYS.value, 16]))


class _Tiling(NamedTuple):
    """No field changes a result."""

    consumers: int
    stages: int
    total_in_registers: bool  # else the merged splits are in shared memory
    rescales_lazily: bool  # which saves arithmetic, and needs registers to spare
    registers: int  # for a thread, on average. The consumers get what the producer leaves
    producer_registers: int


def serves(queries: torch.Tensor, group: RowGroup) -> bool:
    is_causal = group.ancestors is None and not group.is_bidirectional
    has_tiling = queries.element_size() == 2 and queries.shape[2] in (64, 128, 256)
    return is_causal and has_tiling and is_hopper(queries.device)


def attend(
    out: torch.Tensor,
    queries: torch.Tensor,
    rows: PagedRows,
    group: RowGroup,
    cache: torch.Tensor,
    *,
    partial: PartialStates | None,
    split_programs: int,
    scale: float,
    enable_pdl: bool,
) -> None:
    """Write `out`, or with `partial` the splits' states, which `split_programs` then share."""
    _, heads, head_dim = queries.shape
    kv_heads = cache.shape[1]
    lanes = group.max_rows * heads // kv_heads
    tiling = _choose_tiling(head_dim, lanes, split_kv=partial is not None)
    tiles = triton.cdiv(lanes, tiling.consumers * _LANES.value)
    launch(
        _hopper_attention_kernel,
        (tiles * kv_heads, len(group.starts) - 1, split_programs),
        **attention_operands(out, queries, rows, group, cache, partial=partial, scale=scale),
        CONSUMERS=tiling.consumers,
        STAGES=tiling.stages,
        TOTAL_IN_REGISTERS=tiling.total_in_registers,
        RESCALES_LAZILY=tiling.rescales_lazily,
        PRODUCER_REGISTERS=tiling.producer_registers,
        maxnreg=tiling.registers,
        enable_pdl=enable_pdl,
    )


def _choose_tiling(head_dim: int, lanes: int, *, split_kv: bool) -> _Tiling:
    if head_dim == 256:  # one consumer's tiles fill both its registers and shared memory
        return _Tiling(
            consumers=1,
            stages=3 if split_kv else 2,
            total_in_registers=split_kv,
            rescales_lazily=False,
            registers=248,
            producer_registers=96,
        )
    if split_kv or lanes <= _LANES.value:  # bound by memory: two programs share a multiprocessor
        return _Tiling(
            consumers=1,
            stages=3,
            total_in_registers=True,
            rescales_lazily=False,
            registers=128,
            producer_registers=40,
        )
    return _Tiling(
        consumers=2,
        stages=4,
        total_in_registers=True,
        rescales_lazily=True,
        registers=168,
        producer_registers=40,
    )


class _Ring(NamedTuple):
    """Shared memory, each by stage. The barriers say that a stage is full, or free again."""

    key_tiles: Tile
    value_tiles: Tile
    filled: Tile
    emptied: Tile


class _Work(NamedTuple):
    """One program's share of a request and a KV head."""

    first_lane: Scalar
    lanes: Scalar  # of the whole request
    first_position: Scalar  # of the request's first row
    first_split: Scalar
    first_tile: Scalar  # of keys
    end: Scalar  # of its keys


class _Results(NamedTuple):
    """Pointers to the request's first lane. With split-KV, the states go to `sums` and `terms`."""

    out: Pointer
    sums: Pointer
    terms: Pointer
    splits: Scalar


class _Job(NamedTuple):
    """What the consumers of a program have in common."""

    ring: _Ring
    work: _Work
    queries: Pointer
    results: _Results
    scale: Scalar


class _Progress(NamedTuple):
    """What a consumer carries from one tile of keys to the next."""

    stage: Scalar
    phase: Scalar  # of the stage's barriers, which flips with each lap of the ring
    split: Scalar
    split_end: Scalar
    row_max: Tile
    row_sum: Tile
    acc: Tile  # still lacks the last tile: it is due `acc * rescale + probs @ values`
    keeps_acc: Scalar  # not if that tile started a split
    rescale: Tile
    probs: Tile
    total: Tile  # the state of the splits before


@gluon.jit(
    do_not_specialize=["splits", "first_row", "cache_rows", "table_stride"],
    do_not_specialize_on_alignment=["positions", "slots", "starts"],
)
def _hopper_attention_kernel(
    out: Pointer,
    partial_sums: Pointer,
    partial_terms: Pointer,
    splits: Scalar,
    first_row: Scalar,
    queries: Pointer,
    key_cache: Pointer,
    value_cache: Pointer,
    cache_rows: Scalar,
    positions: Pointer,
    slots: Pointer,
    starts: Pointer,
    page_table: Pointer,
    table_stride: Scalar,
    scale: Scalar,
    PAGE_SIZE: gl.constexpr,
    HEADS: gl.constexpr,
    KV_HEADS: gl.constexpr,
    DIM: gl.constexpr,
    CONSUMERS: gl.constexpr,
    STAGES: gl.constexpr,
    TOTAL_IN_REGISTERS: gl.constexpr,
    RESCALES_LAZILY: gl.constexpr,
    PRODUCER_REGISTERS: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """One program: a tile of one request's lanes for one KV head, over one run of splits."""
    GROUP: gl.constexpr = HEADS // KV_HEADS
    kv_head = gl.program_id(0) % KV_HEADS
    # The last tiles have the most keys, so they start first.
    first_lane = (gl.num_programs(0) - 1 - gl.program_id(0)) // KV_HEADS * CONSUMERS * _LANES
    start = gl.load(starts + gl.program_id(1))
    lanes = (gl.load(starts + gl.program_id(1) + 1) - start) * GROUP
    if first_lane >= lanes:
        await_inputs(PDL)
        return
    first_position = gl.load(positions + start)
    pages = page_table + gl.load(slots + start) * table_stride
    end = first_position + gl.cdiv(gl.minimum(first_lane + CONSUMERS * _LANES, lanes), GROUP)
    end = gl.maximum(end, 1)  # the consumers wait for at least one tile
    first_split = gl.to_tensor(0)
    if partial_sums is not None:
        first_split, end = share_of_splits(gl.program_id(2), gl.num_programs(2), end)
        if split_start(first_split) >= end:
            await_inputs(PDL)
            return
        entry = ((start - first_row) * HEADS + kv_head * GROUP).to(gl.int64) * splits
        partial_sums += entry * DIM
        partial_terms += entry * 2
    work = _Work(
        first_lane=first_lane,
        lanes=lanes,
        first_position=first_position,
        first_split=first_split,
        first_tile=split_start(first_split) // _KEYS,
        end=end,
    )

    dtype: gl.constexpr = queries.dtype.element_ty
    swizzled: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16)
    ring = _Ring(
        key_tiles=gl.allocate_shared_memory(dtype, [STAGES, _KEYS, DIM], swizzled),
        value_tiles=gl.allocate_shared_memory(dtype, [STAGES, _KEYS, DIM], swizzled),
        filled=gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        emptied=gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.filled.index(stage), count=128)  # each of the producer's threads
        mbarrier.init(ring.emptied.index(stage), count=CONSUMERS)

    head_offset = kv_head.to(gl.int64) * cache_rows * DIM
    lane_offset = (start.to(gl.int64) * HEADS + kv_head * GROUP) * DIM
    keys = key_cache + head_offset
    values = value_cache + head_offset
    queries += lane_offset
    results = _Results(out=out + lane_offset, sums=partial_sums, terms=partial_terms, splits=splits)
    job = _Job(ring=ring, work=work, queries=queries, results=results, scale=scale)
    if CONSUMERS == 1:
        gl.warp_specialize(
            [
                (_consume, (job, 0, HEADS, GROUP, TOTAL_IN_REGISTERS, RESCALES_LAZILY, PDL)),
                (_produce, (ring, work, keys, values, pages, PAGE_SIZE, PDL)),
            ],
            worker_num_warps=[4],
            worker_num_regs=[PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (job, 0, HEADS, GROUP, TOTAL_IN_REGISTERS, RESCALES_LAZILY, PDL)),
                (_consume, (job, 1, HEADS, GROUP, TOTAL_IN_REGISTERS, RESCALES_LAZILY, PDL)),
                (_produce, (ring, work, keys, values, pages, PAGE_SIZE, PDL)),
            ],
            worker_num_warps=[4, 4],
            worker_num_regs=[232, PRODUCER_REGISTERS],
        )


@gluon.jit
def _produce(
    ring: _Ring,
    work: _Work,
    keys: Pointer,
    values: Pointer,
    pages: Pointer,
    PAGE_SIZE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    DIM: gl.constexpr = ring.key_tiles.shape[2]
    dims = gl.arange(0, DIM, gl.SliceLayout(0, _ROW_LAYOUT))[None, :]
    position = work.first_tile * _KEYS + gl.arange(0, _KEYS, gl.SliceLayout(1, _ROW_LAYOUT))
    page = gl.load(pages + position.to(gl.uint32) // PAGE_SIZE, position < work.end, 0)
    cache_row = gl.zeros_like(position)
    stage = gl.to_tensor(0)
    phase = gl.to_tensor(1)  # a new barrier counts as having completed this phase
    for tile in range(work.first_tile, gl.cdiv(work.end, _KEYS) + 1):
        mbarrier.wait(ring.emptied.index(stage), phase)
        if (tile + 1) * _KEYS > work.first_position:  # the kernel before wrote the rows' own KV
            await_inputs(PDL)
        # What lies past the last row may be anything, NaN included, so zeros are copied instead.
        if tile > work.first_tile:
            source = values + cache_row.to(gl.int64)[:, None] * DIM + dims
            async_load(
                ring.value_tiles.index(stage), source, (position - _KEYS < work.end)[:, None]
            )
        if tile * _KEYS < work.end:
            cache_row = page * PAGE_SIZE + (position.to(gl.uint32) % PAGE_SIZE).to(gl.int32)
            following = position + _KEYS  # whose pages arrive while this tile is being copied
            page = gl.load(pages + following.to(gl.uint32) // PAGE_SIZE, following < work.end, 0)
            source = keys + cache_row.to(gl.int64)[:, None] * DIM + dims
            async_load(ring.key_tiles.index(stage), source, (position < work.end)[:, None])
        async_copy.mbarrier_arrive(ring.filled.index(stage), increment_count=False)
        position += _KEYS
        stage, phase = next_stage(ring.filled, stage, phase)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _consume(
    job: _Job,
    INDEX: gl.constexpr,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    TOTAL_IN_REGISTERS: gl.constexpr,
    RESCALES_LAZILY: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    ring, work, queries, results, scale = job
    DIM: gl.constexpr = ring.key_tiles.shape[2]
    SUM_LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    first_lane = work.first_lane + INDEX * _LANES
    row_head, is_query = _lanes(first_lane, work.lanes, HEADS, GROUP, _ROW_LAYOUT)
    dims = gl.arange(0, DIM, gl.SliceLayout(0, _ROW_LAYOUT))[None, :]
    offsets = row_head.to(gl.int64)[:, None] * DIM + dims
    await_inputs(PDL)
    query = gl.allocate_shared_memory(ring.key_tiles.dtype, [_LANES, DIM], ring.key_tiles.layout)
    query.store(gl.load(queries + offsets, is_query[:, None], 0.0))
    fence_async_shared()

    zeros = gl.zeros([_LANES, DIM], gl.float32, SUM_LAYOUT)
    if TOTAL_IN_REGISTERS:
        total_sums = zeros
    else:
        total_sums = gl.allocate_shared_memory(
            gl.float32, [_LANES, DIM], gl.SwizzledSharedLayout(8, 1, 4, [1, 0]), zeros
        )
    row_max = gl.full([_LANES, 1], EMPTY, gl.float32, _SCORE_LAYOUT)
    row_sum = gl.zeros_like(row_max)
    total = (
        gl.convert_layout(row_max, SUM_LAYOUT),
        gl.convert_layout(row_sum, SUM_LAYOUT),
        total_sums,
    )
    lane = first_lane + gl.arange(0, _LANES, gl.SliceLayout(1, _SCORE_LAYOUT))
    position = (work.first_position + lane // GROUP)[:, None]
    entries = _lanes(first_lane, work.lanes, HEADS, GROUP, SUM_LAYOUT)

    # The first stage has only keys.
    mbarrier.wait(ring.filled.index(0), phase=0)
    scores = warpgroup_mma_wait(0, deps=[_start_scores(query, ring.key_tiles.index(0))])
    mbarrier.arrive(ring.emptied.index(0))
    scores = _hide_later_keys(scores, work.first_tile, position)
    row_max, row_sum, probs, rescale = softmax_step(scores, scale, row_max, row_sum)
    mbarrier.wait(ring.filled.index(1), phase=0)
    progress = _Progress(
        stage=gl.to_tensor(1),
        phase=gl.to_tensor(0),
        split=work.first_split,
        split_end=split_start(work.first_split + 1),
        row_max=row_max,
        row_sum=row_sum,
        acc=zeros,
        keeps_acc=gl.to_tensor(False),
        rescale=rescale,
        probs=probs,
        total=total,
    )
    tiles = gl.cdiv(work.end, _KEYS)
    seen_by_all = (work.first_position + first_lane // GROUP + 1) // _KEYS
    first_masked = gl.minimum(gl.maximum(seen_by_all, work.first_tile + 1), tiles)
    for tile in range(work.first_tile + 1, first_masked):
        progress = _attend_tile(progress, tile, job, query, entries, None, RESCALES_LAZILY)
    for tile in range(first_masked, tiles):
        progress = _attend_tile(progress, tile, job, query, entries, position, RESCALES_LAZILY)

    # The last stage has only values.
    acc = warpgroup_mma_wait(0, deps=[_start_sums(progress, ring, RESCALES_LAZILY)])
    state = _state(progress, acc)
    if results.sums is None:
        # The queries' memory is free now, and turns the result into whole rows.
        query.store(normalize(merge(_load_total(progress), state)).to(query.dtype))
        gl.store(results.out + offsets, query.load(_ROW_LAYOUT), is_query[:, None])
    else:
        _store_state(results, entries, progress.split, state)


@gluon.jit
def _attend_tile(
    progress: _Progress,
    tile: Scalar,
    job: _Job,
    query: Tile,
    entries: Tile,
    position: Tile,
    RESCALES_LAZILY: gl.constexpr,
) -> _Progress:
    """This tile's softmax, and the last tile's values. Without `position`, no key is hidden."""
    ring = job.ring
    pending_scores = _start_scores(query, ring.key_tiles.index(progress.stage))
    pending_sums = _start_sums(progress, ring, RESCALES_LAZILY)
    scores = warpgroup_mma_wait(1, deps=[pending_scores])
    if position is not None:
        scores = _hide_later_keys(scores, tile, position)
    starts_split = tile * _KEYS == progress.split_end
    row_max = gl.where(starts_split, EMPTY, progress.row_max)
    row_sum = gl.where(starts_split, 0.0, progress.row_sum)
    row_max, row_sum, probs, rescale = softmax_step(scores, job.scale, row_max, row_sum)
    rescale = gl.where(starts_split, 1.0, rescale)  # those sums will be dropped anyway
    # This wait is a loop, which also keeps the assembler from moving the next above the softmax.
    stage, phase = next_stage(ring.filled, progress.stage, progress.phase)
    mbarrier.wait(ring.filled.index(stage), phase)
    acc, probs = warpgroup_mma_wait(0, deps=[pending_sums, probs])
    mbarrier.arrive(ring.emptied.index(progress.stage))

    split = progress.split
    split_end = progress.split_end
    total = progress.total
    if starts_split:
        if job.results.sums is None:
            total = _keep_total(progress, merge(_load_total(progress), _state(progress, acc)))
        else:
            _store_state(job.results, entries, split, _state(progress, acc))
        split += 1
        split_end = split_start(split + 1)
    return _Progress(
        stage=stage,
        phase=phase,
        split=split,
        split_end=split_end,
        row_max=row_max,
        row_sum=row_sum,
        acc=acc,
        keeps_acc=~starts_split,
        rescale=rescale,
        probs=probs,
        total=total,
    )


@gluon.jit
def _lanes(
    first_lane: Scalar,
    lanes: Scalar,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> tuple[Tile, Tile]:
    """For each of a consumer's lanes, its index among [rows, heads], and whether it has a query."""
    lane = first_lane + gl.arange(0, _LANES, gl.SliceLayout(1, LAYOUT))
    return lane // GROUP * HEADS + lane % GROUP, lane < lanes


@gluon.jit
def _start_scores(query: Tile, keys: Tile) -> Tile:
    unused = gl.zeros([_LANES, _KEYS], gl.float32, _SCORE_LAYOUT)
    return warpgroup_mma(query, keys.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _start_sums(progress: _Progress, ring: _Ring, RESCALES_LAZILY: gl.constexpr) -> Tile:
    LAYOUT: gl.constexpr = progress.acc.type.layout
    rescale = gl.convert_layout(progress.rescale, LAYOUT)
    acc = rescale_if_needed(progress.acc, rescale) if RESCALES_LAZILY else progress.acc * rescale
    probs = progress.probs.to(ring.value_tiles.dtype)
    probs = gl.convert_layout(probs, gl.DotOperandLayout(0, LAYOUT, k_width=2))
    values = ring.value_tiles.index(progress.stage)
    return warpgroup_mma(probs, values, acc, use_acc=progress.keeps_acc, is_async=True)


@gluon.jit
def _hide_later_keys(scores: Tile, tile: Scalar, position: Tile) -> Tile:
    key = gl.arange(0, _KEYS, gl.SliceLayout(0, _SCORE_LAYOUT))[None, :]
    return gl.where(key <= position - tile * _KEYS, scores, -float("inf"))


@gluon.jit
def _state(progress: _Progress, acc: Tile) -> Tile:
    LAYOUT: gl.constexpr = acc.type.layout
    row_max = gl.convert_layout(progress.row_max, LAYOUT)
    return row_max, gl.convert_layout(progress.row_sum, LAYOUT), acc


@gluon.jit
def _load_total(progress: _Progress) -> Tile:
    row_max, row_sum, sums = progress.total
    if isinstance(sums, gl.shared_memory_descriptor):
        return row_max, row_sum, sums.load(row_max.type.layout)
    else:
        return row_max, row_sum, sums


@gluon.jit
def _keep_total(progress: _Progress, total: Tile) -> Tile:
    sums = progress.total[2]
    if isinstance(sums, gl.shared_memory_descriptor):
        sums.store(total[2])
        return total[0], total[1], sums
    else:
        return total


@gluon.jit
def _store_state(results: _Results, entries: Tile, split: Scalar, state: Tile) -> None:
    row_max, row_sum, acc = state
    row_head, is_query = entries
    DIM: gl.constexpr = acc.shape[1]
    entry = row_head * results.splits + split
    # The reductions only drop an axis. With it, a thread would store each number 32 times.
    gl.store(results.terms + entry * 2, gl.max(row_max, axis=1), is_query)
    gl.store(results.terms + entry * 2 + 1, gl.max(row_sum, axis=1), is_query)
    dims = gl.arange(0, DIM, gl.SliceLayout(0, acc.type.layout))[None, :]
    gl.store(results.sums + entry[:, None] * DIM + dims, acc, is_query[:, None])
