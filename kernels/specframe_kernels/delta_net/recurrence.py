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
from specframe_kernels.launch import Pointer, Scalar, await_inputs, launch, uses_triton

# These fix the order of a sum, so they must not depend on the batch.
_VALUES_PER_PROGRAM = 16
_NUM_WARPS = 1
_NUM_STAGES = 3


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
    channels = weights.conv.shape[0]
    out = inputs.new_empty(len(inputs), value_heads, value_dim)
    for group in rows.groups:
        launch(
            _recurrence_kernel,
            (triton.cdiv(value_dim, _VALUES_PER_PROGRAM), value_heads, len(group.starts) - 1),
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
            KEYS=triton.next_power_of_2(key_dim),
            VALUES=_VALUES_PER_PROGRAM,
            STAGES=_NUM_STAGES,
            num_warps=_NUM_WARPS,
        )
        save_inputs(inputs, rows, group, cache, weights)
    return out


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
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program keeps a few columns of one head's state in registers, and walks the positions."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    head = tl.program_id(1)
    request = tl.program_id(2)
    start, first, end, slot, entry = locate_request(request, starts, slots, positions, entries)
    begin = first_to_run(tl.load(counts + entry * count_stride), first, MAX_REPLAYED)
    num_committed = tl.minimum(tl.load(lengths + slot), end)
    keys = tl.arange(0, KEYS)
    values = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    is_key = keys < KEY_DIM
    is_value = values < VALUE_DIM
    inside = is_key[:, None] & is_value[None, :]
    states += (head * KEY_DIM + keys[:, None]) * VALUE_DIM + values[None, :]
    state = tl.load(states + entry * state_stride, mask=inside, other=0.0)
    state = tl.where(first > 0, state, 0.0)
    query_columns = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + keys
    value_columns = head * VALUE_DIM + values
    row_offset = start - first_row + (request + 1) * MAX_REPLAYED - first
    await_inputs(PDL)  # the kernel before wrote `features`, and no running request's entry

    for position in tl.range(begin, end, num_stages=STAGES):
        row = features + (row_offset + position) * (CHANNELS + 2 * VALUE_HEADS)
        query = tl.load(row + query_columns, mask=is_key, other=0.0)
        key = tl.load(row + KEY_HEADS * KEY_DIM + query_columns, mask=is_key, other=0.0)
        value = tl.load(row + 2 * KEY_HEADS * KEY_DIM + value_columns, mask=is_value, other=0.0)
        beta = tl.load(row + CHANNELS + head)
        state *= tl.load(row + CHANNELS + VALUE_HEADS + head)
        delta = beta * (value - tl.sum(state * key[:, None], axis=0))
        state += key[:, None] * delta[None, :]
        output = tl.sum(state * query[:, None], axis=0)
        if position >= first:
            own_row = out + (start + position - first) * VALUE_HEADS * VALUE_DIM
            tl.store(own_row + value_columns, output, mask=is_value)
        if position + 1 == num_committed:
            tl.store(states + entry * state_stride, state, mask=inside)
        if snapshots is not None:  # noqa: SIM102 (the outer test is made at compile time)
            if (position + 1) % PAGE_SIZE == 0:
                snapshot = tl.load(snapshots + slot * table_stride + position // PAGE_SIZE)
                if snapshot > 0:
                    tl.store(states + snapshot.to(tl.int64) * state_stride, state, mask=inside)
