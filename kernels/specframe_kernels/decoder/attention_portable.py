"""Attention with any mask, in any dtype and on any card.

A tree node gets the bits that it would get in a chain. The splits before the tree are shared by a
request's rows. For the rest, each node has a program of its own, which gathers the node's ancestors
into the lanes of their positions.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from specframe_kernels.decoder.attention_splits import (
    EMPTY,
    PartialStates,
    attention_operands,
    merge,
    normalize,
    padded_head_dim,
    softmax_step,
    split_of,
    split_start,
)
from specframe_kernels.decoder.paged_rows import MAX_TREE_ROWS, PagedRows, RowGroup
from specframe_kernels.launch import (
    MULTIPROCESSORS,
    Pointer,
    Scalar,
    Tile,
    await_inputs,
    is_hopper,
    launch,
    shared_memory_bytes,
)

_TREE_ROWS = tl.constexpr(MAX_TREE_ROWS)
_MAX_NODE_PROGRAMS_BESIDE_SPLITS = MULTIPROCESSORS  # more run faster in a launch of their own


class _Tiling(NamedTuple):
    queries: int
    keys: int
    stages: int
    warps: int = 4


def attend(
    out: torch.Tensor,
    queries: torch.Tensor,
    rows: PagedRows,
    group: RowGroup,
    cache: torch.Tensor,
    *,
    partial: PartialStates | None,
    split_programs: int,
    window: int | None,
    scale: float,
    softcap: float | None,
    enable_pdl: bool,
) -> None:
    """Write `out`, or with `partial` the splits' states, which `split_programs` then share."""
    _, heads, head_dim = queries.shape
    kv_heads = cache.shape[1]
    is_tree = group.ancestors is not None
    split_kv = partial is not None
    tiling = _choose_tiling(queries, cache)
    tiles = tiles_per_request(queries, group, cache)
    rows_per_tile = tiling.queries // (heads // kv_heads)
    if is_tree:  # even tiles leave few node programs without a row
        rows_per_tile = triton.cdiv(group.max_rows, tiles)
        partial = partial or PartialStates.empty(queries, group, splits=1)
    operands = attention_operands(out, queries, rows, group, cache, partial=partial, scale=scale)

    def run(tiling: _Tiling, *, split_programs: int, node_programs: int) -> None:
        launch(
            _attention_kernel,
            ((len(group.starts) - 1) * tiles, kv_heads, split_programs + node_programs),
            **operands,
            ancestors=group.ancestors,
            tiles=tiles,
            rows_per_tile=rows_per_tile,
            split_programs=split_programs,
            BIDIRECTIONAL=group.is_bidirectional,
            WINDOW=window or 0,
            WINDOW_FROM_START=group.window_from_start,
            SOFTCAP=math.log2(math.e) * (softcap or 0),
            SPLIT_KV=split_kv,
            HAS_SPLITS=split_programs > 0,
            HAS_NODES=node_programs > 0,
            PADDED_DIM=padded_head_dim(head_dim),
            QUERIES=tiling.queries,
            KEYS=tiling.keys,
            num_stages=tiling.stages,
            num_warps=tiling.warps,
            enable_pdl=enable_pdl,
        )

    if not is_tree:
        run(tiling, split_programs=split_programs, node_programs=0)
    elif split_kv and group.num_rows * kv_heads <= _MAX_NODE_PROGRAMS_BESIDE_SPLITS:
        run(tiling, split_programs=split_programs, node_programs=rows_per_tile)
    else:  # without split-KV, the nodes go on from the merged prefix that the first launch stores
        run(tiling, split_programs=split_programs, node_programs=0)
        node_tiling = _choose_node_tiling(tiling, queries, heads // kv_heads)
        run(node_tiling, split_programs=0, node_programs=rows_per_tile)


def tiles_per_request(queries: torch.Tensor, group: RowGroup, cache: torch.Tensor) -> int:
    group_size = queries.shape[1] // cache.shape[1]
    return triton.cdiv(group.max_rows, _choose_tiling(queries, cache).queries // group_size)


def _choose_tiling(queries: torch.Tensor, cache: torch.Tensor) -> _Tiling:
    """The tile depends on the model and the card alone: another would reduce in another order."""
    shared = shared_memory_bytes(queries.device)
    group_size = queries.shape[1] // cache.shape[1]
    padded_dim = padded_head_dim(queries.shape[2])
    row_bytes = padded_dim * queries.element_size()
    for keys in (64, 32, 16):  # the largest with which queries, keys and values fit
        lanes = max(keys, triton.next_power_of_2(group_size))
        if (lanes + 2 * keys) * row_bytes <= shared:
            break
    # Two stages make one buffer of keys and values, since a page is looked up before it is read.
    # Buffers hide the memory's latency, and must leave room for other programs beside this one.
    tile_bytes = keys * row_bytes
    buffers = min((shared // tile_bytes - 2) // 2, 3 if padded_dim <= 64 else 2)
    is_pipelined = keys == 64 and tile_bytes <= 16384
    return _Tiling(queries=lanes, keys=keys, stages=2 * buffers - 1 if is_pipelined else 1)


def _choose_node_tiling(tiling: _Tiling, queries: torch.Tensor, group_size: int) -> _Tiling:
    """A tree node fills few of a tile's lanes, so one warp takes it where that keeps the bits.

    On Hopper each warp of the full tile holds 16 whole rows of 16-bit scores, as a lone warp does.
    Four times as many such programs fit on the GPU.
    """
    has_warp_rows = queries.element_size() == 2 and is_hopper(queries.device)
    if has_warp_rows and group_size <= 16 and queries.shape[-1] <= 128:
        return tiling._replace(queries=16, stages=1, warps=1)
    return tiling


@triton.jit
def _empty_state(QUERIES: tl.constexpr, DIM: tl.constexpr) -> Tile:
    return (
        tl.full([QUERIES, 1], EMPTY, tl.float32),
        tl.zeros([QUERIES, 1], tl.float32),
        tl.zeros([QUERIES, DIM], tl.float32),
    )


@triton.jit
def _store_state(
    sums: Pointer, terms: Pointer, entry: Tile, state: Tile, is_query: Tile, DIM: tl.constexpr
) -> None:
    dims = tl.arange(0, state[2].shape[1])[None, :]
    tl.store(terms + entry * 2, state[0], mask=is_query)
    tl.store(terms + entry * 2 + 1, state[1], mask=is_query)
    tl.store(sums + entry * DIM + dims, state[2], mask=is_query & (dims < DIM))


@triton.jit
def _load_state(
    sums: Pointer, terms: Pointer, entry: Tile, dims: Tile, is_query: Tile, DIM: tl.constexpr
) -> Tile:
    return (
        tl.load(terms + entry * 2, is_query, EMPTY),
        tl.load(terms + entry * 2 + 1, is_query, 0.0),
        tl.load(sums + entry * DIM + dims, is_query & (dims < DIM), 0.0),
    )


@triton.jit
def _visible(
    key_position: Tile,
    query_position: Tile,
    end: Scalar,
    window_end: Tile,
    BIDIRECTIONAL: tl.constexpr,
    WINDOW: tl.constexpr,
    WINDOW_FROM_START: tl.constexpr,
) -> Tile:
    """Which keys [1, K] each query [Q, 1] sees, of those before `end`."""
    visible = key_position <= (end - 1 if BIDIRECTIONAL else query_position)
    if WINDOW:
        visible &= key_position > window_end - WINDOW
        if BIDIRECTIONAL and not WINDOW_FROM_START:
            visible &= key_position < query_position + WINDOW
    return visible


@triton.jit
def _cache_rows(pages: Pointer, kv_indices: Tile, mask: Tile, PAGE_SIZE: tl.constexpr) -> Tile:
    page = tl.load(pages + kv_indices // PAGE_SIZE, mask=mask, other=0)
    return page.to(tl.int64) * PAGE_SIZE + kv_indices % PAGE_SIZE


@triton.jit
def _popcount(bits: Tile) -> Tile:
    """Of uint64. The compiler makes one instruction of it; the interpreter lacks libdevice's."""
    bits -= (bits >> 1) & 0x5555555555555555
    bits = (bits & 0x3333333333333333) + ((bits >> 2) & 0x3333333333333333)
    bits = (bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0F
    return ((bits * 0x0101010101010101) >> 56).to(tl.int32)


@triton.jit
def _path_rows(pages: Pointer, base: Scalar, mask: Scalar, PAGE_SIZE: tl.constexpr) -> Tile:
    """The cache rows of a node and its ancestors, each in lane (its position % 64)."""
    depths = (tl.arange(0, _TREE_ROWS) - base) & (_TREE_ROWS - 1)
    # A binary search: the ancestor at depth n is the last bit with at most n set bits below it.
    bit = tl.zeros([_TREE_ROWS], tl.int32)
    for step in tl.static_range(5, -1, -1):
        candidate = bit + (1 << step)
        below = _popcount(mask << (-candidate + _TREE_ROWS).to(tl.uint64))
        bit = tl.where(below <= depths, candidate, bit)
    return _cache_rows(pages, base + bit, depths < _popcount(mask), PAGE_SIZE)


@triton.jit
def _lanes_of_tile(lanes: Tile, first_key: Scalar, KEYS: tl.constexpr) -> Tile:
    """Of lanes by position % 64, the `KEYS` from position `first_key` on."""
    if KEYS == _TREE_ROWS:
        return lanes
    else:
        return tl.gather(lanes, (first_key + tl.arange(0, KEYS)) % _TREE_ROWS, 0)


@triton.jit(
    do_not_specialize=[
        "splits",
        "first_row",
        "cache_rows",
        "tiles",
        "rows_per_tile",
        "split_programs",
        "table_stride",
    ],
    do_not_specialize_on_alignment=["positions", "slots", "starts", "ancestors"],
)
def _attention_kernel(
    out: Pointer,
    partial_sums: Pointer,
    partial_terms: Pointer,
    splits: Scalar,
    first_row: Scalar,
    positions: Pointer,
    queries: Pointer,
    key_cache: Pointer,
    value_cache: Pointer,
    cache_rows: Scalar,
    slots: Pointer,
    starts: Pointer,
    ancestors: Pointer,
    tiles: Scalar,
    rows_per_tile: Scalar,
    split_programs: Scalar,
    page_table: Pointer,
    table_stride: Scalar,
    scale: Scalar,
    BIDIRECTIONAL: tl.constexpr,
    WINDOW: tl.constexpr,
    WINDOW_FROM_START: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SPLIT_KV: tl.constexpr,
    HAS_SPLITS: tl.constexpr,
    HAS_NODES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program: a tile of one request's rows, with all the query heads of one KV head.

    Along the grid's last axis, the first `split_programs` share the tile's splits. In a tree they
    stop at the split that holds `base`, and each later program takes one node from there on.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TREE: tl.constexpr = ancestors is not None
    # Such nodes read nothing of the launch before, the splits', and so can run beside it. That
    # launch has itself waited for the queries and the cache.
    AWAITS_LATE: tl.constexpr = SPLIT_KV and not HAS_SPLITS
    request = tl.program_id(0) // tiles
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    request_end = tl.load(starts + request + 1)
    tile_start = tl.load(starts + request) + tl.program_id(0) % tiles * rows_per_tile
    tile_rows = tl.minimum(request_end - tile_start, rows_per_tile)
    if TREE:
        is_node = split >= split_programs if HAS_SPLITS and HAS_NODES else HAS_NODES
        if is_node:
            tile_start += split - split_programs
            tile_rows = tl.minimum(tile_rows - (split - split_programs), 1)
    if tile_rows <= 0:
        await_inputs(PDL)
        return

    lanes = tl.arange(0, QUERIES)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    is_query = lanes // GROUP < tile_rows
    row_head = (tile_start + lanes // GROUP).to(tl.int64) * HEADS + kv_head * GROUP + lanes % GROUP
    first_entry = (row_head - first_row * HEADS) * splits
    pages = page_table + tl.load(slots + tile_start) * table_stride
    first_position = tl.load(positions + tile_start)
    split_step = split_programs
    if TREE:
        query_position = tl.load(positions + tile_start + lanes // GROUP, mask=is_query, other=0)
        mask = tl.load(ancestors + tile_start - first_row).to(tl.uint64)
        base = first_position - _popcount(mask) + 1
        tree_split = split_of(base)
        path_rows = tl.zeros([_TREE_ROWS], tl.int64)
        if is_node:
            path_rows = _path_rows(pages, base, mask, PAGE_SIZE)
            split = tree_split
            split_step = 1
            end = first_position + 1
        else:
            first_position = base  # no row of the tile is earlier
            end = split_start(tree_split)
        if SPLIT_KV and split_start(split) >= end:
            if not HAS_NODES:  # else it makes room at once for the node programs, which do wait
                await_inputs(PDL)
            return
    else:
        query_position = first_position + lanes // GROUP
        end = first_position + (request_end - tile_start if BIDIRECTIONAL else tile_rows)
    window_end = query_position
    if WINDOW_FROM_START:
        first_position -= tl.program_id(0) % tiles * rows_per_tile
        window_end = first_position
    begin = tl.maximum(first_position - WINDOW + 1, 0) // KEYS * KEYS if WINDOW else 0
    if not AWAITS_LATE:
        await_inputs(PDL)  # the kernel before wrote queries and the cache, but nothing read so far
    query = tl.load(queries + row_head * DIM + dims, mask=is_query & (dims < DIM), other=0.0)

    total = _empty_state(QUERIES, PADDED_DIM)
    if HAS_NODES and not SPLIT_KV:
        total = _load_state(partial_sums, partial_terms, first_entry, dims, is_query, DIM)
    if not SPLIT_KV and WINDOW > 0:
        split = tl.maximum(split, split_of(begin))
    while split_start(split) < end:
        row_max, row_sum, acc = _empty_state(QUERIES, PADDED_DIM)
        # A program that has all the splits takes them in one loop, so that its loads never pause.
        stop = tl.minimum(split_start(split + 1), end) if SPLIT_KV else end
        for first_key in range(tl.maximum(split_start(split), begin), stop, KEYS):
            key_position = first_key + tl.arange(0, KEYS)
            cache_row = _cache_rows(pages, key_position, key_position < end, PAGE_SIZE)
            if TREE:
                on_path = _lanes_of_tile(path_rows, first_key, KEYS)
                cache_row = tl.where(key_position < base, cache_row, on_path)
            offsets = (kv_head.to(tl.int64) * cache_rows + cache_row[:, None]) * DIM + dims
            # What lies past the last row may be anything, NaN included.
            written = (key_position[:, None] < end) & (dims < DIM)
            keys = tl.load(key_cache + offsets, mask=written, other=0.0)
            values = tl.load(value_cache + offsets, mask=written, other=0.0)
            scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
            if SOFTCAP > 0:
                scores = 2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1  # tanh
            visible = _visible(
                key_position=key_position[None, :],
                query_position=query_position,
                end=end,
                window_end=window_end,
                BIDIRECTIONAL=BIDIRECTIONAL,
                WINDOW=WINDOW,
                WINDOW_FROM_START=WINDOW_FROM_START,
            )
            scores = tl.where(visible, scores, -float("inf"))
            row_max, row_sum, probs, rescale = softmax_step(
                scores, SOFTCAP if SOFTCAP > 0 else scale, row_max, row_sum
            )
            acc = tl.dot(probs.to(values.dtype), values, acc * rescale, "ieee")
            if not SPLIT_KV:  # noqa: SIM102 (decided at compile time, unlike the next)
                if first_key + KEYS >= tl.minimum(split_start(split + 1), end):
                    total = merge(total, (row_max, row_sum, acc))
                    row_max, row_sum, acc = _empty_state(QUERIES, PADDED_DIM)
                    split += 1
        if SPLIT_KV:
            if AWAITS_LATE:
                await_inputs(PDL)
            state = (row_max, row_sum, acc)
            _store_state(partial_sums, partial_terms, first_entry + split, state, is_query, DIM)
            split += split_step
    if not SPLIT_KV:
        if TREE and HAS_SPLITS:
            _store_state(partial_sums, partial_terms, first_entry, total, is_query, DIM)
        else:
            result = normalize(total)
            tl.store(out + row_head * DIM + dims, result, mask=is_query & (dims < DIM))
