"""Gated DeltaNet in PyTorch, one request and one position at a time."""

import itertools

import torch
import torch.nn.functional as F

from specframe_kernels.decoder.paged_rows import PagedRows
from specframe_kernels.delta_net.operands import DeltaNetCache, DeltaNetWeights, max_replayed

L2_NORM_EPS = 1e-6


def delta_net_reference(
    inputs: torch.Tensor, rows: PagedRows, cache: DeltaNetCache, weights: DeltaNetWeights
) -> torch.Tensor:
    outputs = [
        _run_request(inputs[start:end], start, rows, cache, weights)
        for group in rows.groups
        for start, end in itertools.pairwise(group.starts.tolist())
    ]
    return torch.cat(outputs).to(inputs.dtype)


def _run_request(
    inputs: torch.Tensor,
    start: int,
    rows: PagedRows,
    cache: DeltaNetCache,
    weights: DeltaNetWeights,
) -> torch.Tensor:
    recurrent = rows.recurrent
    assert recurrent is not None
    slot = int(rows.slots[start])
    entry = int(recurrent.entries[slot])
    first = int(rows.positions[start])
    end = first + len(inputs)
    history = weights.conv.shape[0] - 1
    ring_len = cache.inputs.shape[1]
    begin = max(int(cache.num_committed[entry]), first - max_replayed(cache, weights), 0)
    begin = min(begin, first)
    num_committed = min(int(recurrent.lengths[slot]), end)

    earlier = torch.arange(begin - history, first, device=inputs.device)
    buffered = cache.inputs[entry, earlier % ring_len].where(earlier[:, None] >= 0, 0)
    window = torch.cat([buffered, inputs])  # from position `begin - history` on

    def save(into: int, state: torch.Tensor, position: int) -> None:
        kept = torch.arange(position - history, min(position - history + ring_len, end))
        cache.states[into] = state
        cache.inputs[into, kept % ring_len] = window[kept - (begin - history)]
        cache.num_committed[into] = position

    snapshots = None if recurrent.snapshots is None else recurrent.snapshots[slot].tolist()
    state = cache.states[entry].clone() if first else torch.zeros_like(cache.states[entry])
    if num_committed == begin:
        save(entry, state, begin)
    outputs = []
    features = _features(window.to(state.dtype), weights, state.shape)
    for position, (query, key, value, beta, decay) in enumerate(zip(*features, strict=True), begin):
        state = state * decay
        state = torch.addcmul(state, key.mT, beta * (value - key @ state))
        outputs.append(query @ state)
        if position + 1 == num_committed:
            save(entry, state, position + 1)
        ends_page = (position + 1) % rows.page_size == 0
        if ends_page and snapshots and (snapshot := snapshots[position // rows.page_size]):
            save(snapshot, state, position + 1)
    return torch.stack(outputs[first - begin :]).squeeze(2)


def _features(
    window: torch.Tensor, weights: DeltaNetWeights, state_shape: torch.Size
) -> tuple[torch.Tensor, ...]:
    """Query, key, value, beta and decay, each [positions, value heads, 1, its size]."""
    value_heads, key_dim, value_dim = state_shape
    taps, channels = weights.conv.shape
    count = len(window) - taps + 1
    conv = weights.conv.to(window.dtype)
    convolved = window[:count, :channels] * conv[0]
    for tap in range(1, taps):
        convolved.addcmul_(window[tap : tap + count, :channels], conv[tap])
    query_key, value = F.silu(convolved).tensor_split([channels - value_heads * value_dim], dim=1)
    query_key = query_key.unflatten(1, (2, -1, key_dim))
    query_key = query_key * (query_key.square().sum(3, keepdim=True) + L2_NORM_EPS).rsqrt()
    query, key = query_key.repeat_interleave(value_heads // query_key.shape[2], dim=2).unbind(1)
    b, a = window[taps - 1 :, channels:].chunk(2, dim=1)
    decay = torch.exp(-weights.decay_rate * F.softplus(a + weights.decay_bias))
    parts = (query * key_dim**-0.5, key, value, b.sigmoid(), decay)
    return tuple(part.reshape(count, value_heads, 1, -1) for part in parts)
