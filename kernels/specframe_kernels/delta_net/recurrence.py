"""The gated delta rule, for prefill, decode and verification alike."""

import torch
import triton
import triton.language as tl

from specframe_kernels.decoder.paged_rows import PagedRows
from specframe_kernels.delta_net.convolution import compute_features, save_inputs
from specframe_kernels.delta_net.operands import (
    DeltaNetCache,
    DeltaNetWeights,
    first_to_run,
    locate_request,
    max_replayed,
    request_operands,
)
from specframe_kernels.delta_net.reference import delta_net_reference
from specframe_kernels.delta_net.state_slices import (
    VALUES_PER_PROGRAM,
    Slices,
    load_state,
    load_vector,
    num_slices,
    own_values,
    read_state,
    store_state,
    update_state,
)
from specframe_kernels.launch import Pointer, Scalar, await_inputs, launch, only_if, uses_triton

_UNROLL = tl.constexpr(2)  # on an H200, 4 was no faster for a prefill and slower for a batch
_NUM_STAGES = tl.constexpr(3)
_PAGES_PER_SCAN = 128


def delta_net(
    inputs: torch.Tensor, rows: PagedRows, cache: DeltaNetCache, weights: DeltaNetWeights
) -> torch.Tensor:
    """[T, value heads, value dim] from `inputs` [T, q | k | v | b | a], whose rows are dense.

    The groups of `rows` must be causal. A row is committed if its position is within its slot's
    length, and a request whose first row is at position 0 starts from an empty state.
    """
    if not uses_triton(inputs):
        return delta_net_reference(inputs, rows, cache, weights)
    assert rows.recurrent is not None
    _, value_heads, key_dim, value_dim = cache.states.shape
    channels = weights.conv.shape[1]
    out = inputs.new_empty(len(inputs), value_heads, value_dim)
    for group in rows.groups:
        launch(
            _recurrence_kernel,
            (triton.cdiv(value_dim, VALUES_PER_PROGRAM.value), value_heads, len(group.starts) - 1),
            features=compute_features(inputs, rows, group, cache, weights),
            first_row=group.first_row,
            out=out,
            states=cache.states,
            state_stride=cache.states.stride(0),
            counts=cache.num_committed,
            count_stride=cache.num_committed.stride(0),
            lengths=rows.recurrent.lengths,
            snapshots=rows.recurrent.snapshots,
            table_stride=rows.page_table.stride(0),
            **request_operands(rows, group),
            PAGE_SIZE=rows.page_size,
            KEY_HEADS=(channels - value_heads * value_dim) // (2 * key_dim),
            VALUE_HEADS=value_heads,
            KEY_DIM=key_dim,
            VALUE_DIM=value_dim,
            MAX_REPLAYED=max_replayed(cache, weights),
            SLICES=num_slices(key_dim),
            PAGES_PER_SCAN=_PAGES_PER_SCAN,
            num_warps=1,
        )
        save_inputs(inputs, rows, group, cache, weights)
    return out


@triton.jit
def _stop_at_snapshot(
    snapshots: Pointer, begin: Scalar, stop: Scalar, PAGE_SIZE: tl.constexpr, PAGES: tl.constexpr
) -> tuple[Scalar, Scalar]:
    """A stop up to `stop` that passes no snapshot, and the entry of the snapshot there, or 0."""
    page = begin // PAGE_SIZE + tl.arange(0, PAGES)
    page_end = (page + 1) * PAGE_SIZE
    entries = tl.load(snapshots + page, mask=page_end <= stop, other=0)
    last_scanned = (begin // PAGE_SIZE + PAGES) * PAGE_SIZE
    stop = tl.minimum(stop, tl.min(tl.where(entries > 0, page_end, last_scanned)))
    return stop, tl.max(tl.where(page_end == stop, entries, 0)).to(tl.int64)


@triton.jit
def _advance(
    state: Slices,
    features: Pointer,
    out: Pointer,
    begin: Scalar,
    end: Scalar,
    first: Scalar,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    UNROLL: tl.constexpr,
) -> Slices:
    """`state` after the positions `begin` to `end`, a multiple of `UNROLL` of them.

    `features` and `out` point at position 0.
    """
    KEY_CHANNELS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUE_CHANNELS: tl.constexpr = VALUE_HEADS * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEY_CHANNELS + VALUE_CHANNELS
    WIDTH: tl.constexpr = CHANNELS + 2 * VALUE_HEADS
    head = tl.program_id(1)
    is_value = own_values() < VALUE_DIM
    query_column = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM
    value_columns = head * VALUE_DIM + own_values()
    for position in tl.range(begin, end, UNROLL, num_stages=_NUM_STAGES):
        rows = features + tl.cast(position, tl.int64) * WIDTH
        out_rows = out + tl.cast(position, tl.int64) * VALUE_CHANNELS + value_columns
        for step in tl.static_range(UNROLL):
            row = rows + step * WIDTH
            query = load_vector(row + query_column, KEY_DIM, len(state))
            key = load_vector(row + query_column + KEY_CHANNELS, KEY_DIM, len(state))
            value = tl.load(row + value_columns + 2 * KEY_CHANNELS, mask=is_value, other=0.0)
            beta = tl.load(row + head + CHANNELS)
            decay = tl.load(row + head + (CHANNELS + VALUE_HEADS))
            # The state is read before it decays, so that the decay fills the wait for the sum.
            delta = beta * tl.fma(-decay, read_state(state, key), value)
            state = update_state(state, decay, key, delta)
            output = read_state(state, query)
            is_own = only_if(position + step >= first, is_value)
            tl.store(out_rows + step * VALUE_CHANNELS, output, mask=is_own)
    return state


@triton.jit(
    do_not_specialize=["first_row", "table_stride"],
    do_not_specialize_on_alignment=["starts", "slots", "positions"],
)
def _recurrence_kernel(
    features: Pointer,
    first_row: Scalar,
    out: Pointer,
    states: Pointer,
    state_stride: Scalar,
    counts: Pointer,
    count_stride: Scalar,
    lengths: Pointer,
    snapshots: Pointer,
    table_stride: Scalar,
    starts: Pointer,
    slots: Pointer,
    positions: Pointer,
    entries: Pointer,
    PAGE_SIZE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    MAX_REPLAYED: tl.constexpr,
    SLICES: tl.constexpr,
    PAGES_PER_SCAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program keeps a few columns of one head's state in registers, and walks the positions."""
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * (VALUE_DIM + 2)
    request = tl.program_id(2)
    start, first, end, slot, entry = locate_request(request, starts, slots, positions, entries)
    begin = first_to_run(tl.load(counts + entry * count_stride), first, MAX_REPLAYED)
    num_committed = tl.minimum(tl.load(lengths + slot), end)
    states += tl.program_id(1) * KEY_DIM * VALUE_DIM
    state = load_state(states + entry * state_stride, first > 0, KEY_DIM, VALUE_DIM, SLICES)
    features += (start - first_row + (request + 1) * MAX_REPLAYED - first) * WIDTH
    out += (start - first) * VALUE_HEADS * VALUE_DIM
    await_inputs(PDL)  # the kernel before wrote `features`, and no running request's entry

    # It stops wherever the state is stored, so that the loop over positions has no branch.
    while begin < end:
        stop = tl.where(begin < num_committed, num_committed, end)
        if snapshots is not None:
            own_snapshots = snapshots + slot * table_stride
            stop, snapshot = _stop_at_snapshot(
                own_snapshots, begin, stop, PAGE_SIZE, PAGES_PER_SCAN
            )
        for unroll in tl.static_range(_UNROLL, 0, 1 - _UNROLL):  # `_UNROLL`, and then 1
            reached = stop - (stop - begin) % unroll
            if begin < reached:
                state = _advance(
                    state,
                    features,
                    out,
                    begin,
                    reached,
                    first,
                    KEY_HEADS,
                    VALUE_HEADS,
                    KEY_DIM,
                    VALUE_DIM,
                    unroll,
                )
            begin = reached
        if stop == num_committed:
            store_state(states + entry * state_stride, state, KEY_DIM, VALUE_DIM)
        if snapshots is not None:  # noqa: SIM102 (the outer test is made at compile time)
            if snapshot > 0:
                store_state(states + snapshot * state_stride, state, KEY_DIM, VALUE_DIM)
