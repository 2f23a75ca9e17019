"""The causal convolution before the recurrence, and the ring buffer of inputs that it reads."""

import torch
import triton
import triton.language as tl

from specframe_kernels.decoder.paged_rows import PagedRows, RowGroup
from specframe_kernels.delta_net.operands import (
    DeltaNetCache,
    DeltaNetWeights,
    first_to_run,
    locate_request,
    max_replayed,
    request_operands,
)
from specframe_kernels.delta_net.reference import L2_NORM_EPS
from specframe_kernels.launch import Pointer, Scalar, Tile, await_inputs, launch

_ROWS_PER_PROGRAM = 4
_SAVED_COLUMNS_PER_PROGRAM = 256
_UNALIGNED = ["starts", "slots", "positions"]


def compute_features(
    inputs: torch.Tensor,
    rows: PagedRows,
    group: RowGroup,
    cache: DeltaNetCache,
    weights: DeltaNetWeights,
) -> torch.Tensor:
    """[q | k | v | beta | decay] in float32. `max_replayed` rows precede each request's own.

    A snapshot that falls among these positions gets its inputs and its count here.
    """
    assert rows.recurrent is not None
    _, value_heads, key_dim, value_dim = cache.states.shape
    taps, channels = weights.conv.shape
    value_channels = value_heads * value_dim
    normed_heads = (channels - value_channels) // key_dim
    block = triton.next_power_of_2(max(key_dim, 2 * value_heads))
    replayed = max_replayed(cache, weights)
    num_requests = len(group.starts) - 1
    features = cache.states.new_empty(group.num_rows + num_requests * replayed, inputs.shape[1])
    row_tiles = triton.cdiv(replayed + group.max_rows, _ROWS_PER_PROGRAM)
    launch(
        _features_kernel,
        (row_tiles, normed_heads + triton.cdiv(value_channels, block) + 1, num_requests),
        inputs=inputs,
        input_stride=inputs.stride(0),
        features=features,
        first_row=group.first_row,
        ring=cache.inputs,
        ring_stride=cache.inputs.stride(0),
        counts=cache.num_committed,
        count_stride=cache.num_committed.stride(0),
        conv=weights.conv,
        decay_rate=weights.decay_rate,
        decay_bias=weights.decay_bias,
        snapshots=rows.recurrent.snapshots,
        table_stride=rows.page_table.stride(0),
        **request_operands(rows, group),
        EPS=L2_NORM_EPS,
        PAGE_SIZE=rows.page_size,
        NORMED_HEADS=normed_heads,
        KEY_DIM=key_dim,
        VALUE_HEADS=value_heads,
        CHANNELS=channels,
        TAPS=taps,
        MAX_REPLAYED=replayed,
        ROWS=_ROWS_PER_PROGRAM,
        BLOCK=block,
        num_warps=1,
    )
    return features


def save_inputs(
    inputs: torch.Tensor,
    rows: PagedRows,
    group: RowGroup,
    cache: DeltaNetCache,
    weights: DeltaNetWeights,
) -> None:
    """Keep what the next pass may read, and count the positions that this one has committed."""
    assert rows.recurrent is not None
    _, ring_len, width = cache.inputs.shape
    launch(
        _save_inputs_kernel,
        (triton.cdiv(width, _SAVED_COLUMNS_PER_PROGRAM), ring_len, len(group.starts) - 1),
        inputs=inputs,
        input_stride=inputs.stride(0),
        ring=cache.inputs,
        ring_stride=cache.inputs.stride(0),
        counts=cache.num_committed,
        count_stride=cache.num_committed.stride(0),
        lengths=rows.recurrent.lengths,
        **request_operands(rows, group),
        WIDTH=width,
        TAPS=weights.conv.shape[0],
        COLUMNS=_SAVED_COLUMNS_PER_PROGRAM,
        num_warps=1,
    )


@triton.jit
def _gates(raw: Tile, column: Tile, rate: Pointer, bias: Pointer, HEADS: tl.constexpr) -> Tile:
    """[beta | decay] from [b | a]."""
    is_decay = (column >= HEADS) & (column < 2 * HEADS)
    shifted = raw + tl.load(bias + column - HEADS, mask=is_decay, other=0.0)
    # softplus(x) = max(x, 0) + log(1 + small), by a series where the sum would lose `small`.
    small = tl.exp(-tl.abs(shifted))
    tail = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    softplus = tl.maximum(shifted, 0.0) + tail
    decay = tl.exp(-tl.load(rate + column - HEADS, mask=is_decay, other=0.0) * softplus)
    return tl.where(is_decay, decay, tl.sigmoid(raw))


@triton.jit(
    do_not_specialize=["first_row", "table_stride"], do_not_specialize_on_alignment=_UNALIGNED
)
def _features_kernel(
    inputs: Pointer,
    input_stride: Scalar,
    features: Pointer,
    first_row: Scalar,
    ring: Pointer,
    ring_stride: Scalar,
    counts: Pointer,
    count_stride: Scalar,
    conv: Pointer,
    decay_rate: Pointer,
    decay_bias: Pointer,
    snapshots: Pointer,
    table_stride: Scalar,
    starts: Pointer,
    slots: Pointer,
    positions: Pointer,
    entries: Pointer,
    EPS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    NORMED_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    MAX_REPLAYED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes a few positions of one part: a q or k head, a block of v, or the gates."""
    WIDTH: tl.constexpr = CHANNELS + 2 * VALUE_HEADS
    RING_LEN: tl.constexpr = MAX_REPLAYED + TAPS - 1
    part = tl.program_id(1)
    request = tl.program_id(2)
    start, first, end, slot, entry = locate_request(request, starts, slots, positions, entries)
    tile_first = first - MAX_REPLAYED + tl.program_id(0) * ROWS
    is_gates = part == tl.num_programs(1) - 1
    first_channel = tl.minimum(part, NORMED_HEADS) * KEY_DIM
    first_channel += tl.maximum(part - NORMED_HEADS, 0) * BLOCK
    first_channel = tl.where(is_gates, CHANNELS, first_channel)
    end_channel = tl.where(part < NORMED_HEADS, first_channel + KEY_DIM, CHANNELS)
    end_channel = tl.where(is_gates, WIDTH, end_channel)
    column = tl.arange(0, BLOCK)[None, :]
    # In runs of 4, which suit the float32 store too, so that no value changes its thread.
    channel = tl.max_contiguous(first_channel + column, [1, 4])
    await_inputs(PDL)
    begin = first_to_run(tl.load(counts + entry * count_stride), first, MAX_REPLAYED)
    if tile_first >= end or tile_first + ROWS <= begin:
        return

    position = tile_first + tl.arange(0, ROWS)[:, None]
    is_run = (position >= begin) & (position < end)
    wanted = is_run & (channel < end_channel)
    ring_rows: tl.tuple = ()
    window: tl.tuple = ()  # the inputs under each tap
    for tap in tl.static_range(TAPS):
        source = position - (TAPS - 1) + tap
        ring_rows += (ring + (source + RING_LEN) % RING_LEN * WIDTH,)
        input_row = inputs + (start + source - first) * input_stride
        stored = tl.where(source < first, ring_rows[tap] + entry * ring_stride, input_row)
        window += (tl.load(stored + channel, mask=wanted & (source >= 0), other=0.0),)
    if snapshots is not None:
        ends_page = is_run & ((position + 1) % PAGE_SIZE == 0)
        page_snapshots = snapshots + slot * table_stride + position // PAGE_SIZE
        snapshot = tl.load(page_snapshots, mask=ends_page, other=0)

    if is_gates:
        result = _gates(
            window[TAPS - 1].to(tl.float32), column, decay_rate, decay_bias, VALUE_HEADS
        )
    else:
        result = tl.zeros([ROWS, BLOCK], tl.float32)
        for tap in tl.static_range(TAPS):
            factor = tl.load(conv + tap * CHANNELS + channel, mask=channel < CHANNELS, other=0.0)
            result = tl.fma(window[tap].to(tl.float32), factor.to(tl.float32), result)
        result *= tl.sigmoid(result)
        if part < NORMED_HEADS:
            scale = tl.where(2 * part < NORMED_HEADS, KEY_DIM**-0.5, 1.0)
            result *= scale * tl.rsqrt(tl.sum(result * result, axis=1, keep_dims=True) + EPS)
    row = start - first_row + (request + 1) * MAX_REPLAYED + position - first
    tl.store(features + row * WIDTH + channel, result, mask=wanted)

    if snapshots is not None:  # noqa: SIM102 (the outer test is made at compile time)
        if tl.max(snapshot) > 0:
            tl.store(counts + snapshot.to(tl.int64) * count_stride, position + 1, mask=snapshot > 0)
            for tap in tl.static_range(1, TAPS):
                kept = ring_rows[tap] + snapshot.to(tl.int64) * ring_stride + channel
                tl.store(kept, window[tap], mask=wanted & (snapshot > 0))


@triton.jit(do_not_specialize_on_alignment=_UNALIGNED)
def _save_inputs_kernel(
    inputs: Pointer,
    input_stride: Scalar,
    ring: Pointer,
    ring_stride: Scalar,
    counts: Pointer,
    count_stride: Scalar,
    lengths: Pointer,
    starts: Pointer,
    slots: Pointer,
    positions: Pointer,
    entries: Pointer,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    request = tl.program_id(2)
    start, first, end, slot, entry = locate_request(request, starts, slots, positions, entries)
    num_committed = tl.minimum(tl.load(lengths + slot), end)
    position = num_committed - (TAPS - 1) + tl.program_id(1)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    await_inputs(PDL)
    if tl.program_id(0) == 0 and tl.program_id(1) == 0:
        tl.store(counts + entry * count_stride, num_committed)
    if position >= first and position < end:
        values = tl.load(
            inputs + (start + position - first) * input_stride + column, column < WIDTH
        )
        ring += entry * ring_stride + position % tl.num_programs(1) * WIDTH
        tl.store(ring + column, values, mask=column < WIDTH)
