"""Our paged attention, plugged into transformers' attention interface.

A step's rows go through a transformers model as one sequence of T tokens, with no mask and no
cache of its own. Its attention layers then call `_attend`, which knows whose rows they are.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface

from specframe.core.cache_spec import KVShape
from specframe_kernels.decoder.attention import paged_attention
from specframe_kernels.decoder.paged_rows import PagedRows
from specframe_kernels.decoder.rotary import rope_and_cache
from specframe_kernels.launch import uses_triton

IMPLEMENTATION = "specframe"


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """One attention call of a model's forward pass."""

    kv_shape: KVShape
    sliding_window: int | None


@dataclass(kw_only=True)
class _ForwardPass:
    rows: PagedRows
    calls: Iterator[tuple[AttentionSpec, torch.Tensor]]  # each with its KV layer

    @functools.cached_property
    def unrotated_rows(self) -> PagedRows:
        """The same KV indices, with every RoPE position 0."""
        rows = self.rows
        kv_indices = rows.positions if rows.kv_indices is None else rows.kv_indices
        return replace(rows, positions=torch.zeros_like(rows.positions), kv_indices=kv_indices)


_current: ContextVar[_ForwardPass] = ContextVar("forward_pass")


@contextmanager
def attending(
    rows: PagedRows, specs: Sequence[AttentionSpec], kv_layers: Sequence[torch.Tensor]
) -> Iterator[None]:
    """Within this, the nth attention call follows the nth spec and uses the nth KV layer."""
    token = _current.set(_ForwardPass(rows=rows, calls=zip(specs, kv_layers, strict=True)))
    try:
        yield
    finally:
        _current.reset(token)


def scratch_kv_layers(
    rows: PagedRows, specs: Sequence[AttentionSpec], dtype: torch.dtype
) -> list[torch.Tensor]:
    """A KV cache for `rows` from `PagedRows.whole_texts`."""
    num_pages = 1 + len(rows.positions)
    shapes = [(2, spec.kv_shape.num_heads, num_pages, spec.kv_shape.head_dim) for spec in specs]
    return [rows.positions.new_zeros(shape, dtype=dtype) for shape in shapes]


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """[1, heads, T, d] in, [1, T, heads, d] out."""
    forward_pass = _current.get()
    spec, cache = next(forward_pass.calls)
    key_dim = key.shape[-1]
    value_dim = value.shape[-1]
    query, key, value = (_as_rows(each, cache) for each in (query, key, value))
    attended = paged_attention(
        _write_kv(forward_pass, cache, query=query, key=key, value=value),
        forward_pass.rows,
        cache,
        spec.sliding_window,
        scale=key_dim**-0.5 if scaling is None else scaling,
        softcap=softcap,
    )
    return attended[None, ..., :value_dim].contiguous(), None


def _as_rows(heads: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
    """[1, heads, T, d] as [T, heads, d], in the cache's width and dtype."""
    # Latent attention has values narrower than its keys; padding with zeros changes no result.
    if missing := cache.shape[-1] - heads.shape[-1]:
        heads = F.pad(heads, (0, missing))
    return heads[0].transpose(0, 1).to(cache.dtype)


def _write_kv(
    forward_pass: _ForwardPass,
    cache: torch.Tensor,
    *,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
) -> torch.Tensor:
    """Store the keys and values, and return the queries, contiguous.

    The model has applied its own RoPE, so the kernel that writes the cache rotates by an angle
    of 0. It needs an even width. `PagedRows.write` takes any, but waits for the device.
    """
    head_dim = cache.shape[-1]
    if not uses_triton(cache) or head_dim % 2:
        forward_pass.rows.write(cache, key, value)
        return query.contiguous()
    # Both come before `qkv`: the kernel reads them without waiting for its predecessor.
    rows = forward_pass.unrotated_rows
    cos_sin_cache = _zero_angles(head_dim, cache.device)
    qkv = torch.cat([query, key, value], dim=1)
    return rope_and_cache(qkv, rows, cache, cos_sin_cache, norms=None)


@functools.cache
def _zero_angles(head_dim: int, device: torch.device) -> torch.Tensor:
    """[1, 2, d / 2]: a cos/sin cache for position 0 alone."""
    angles = torch.zeros(1, head_dim // 2, dtype=torch.float32, device=device)
    return torch.stack([angles.cos(), angles.sin()], dim=1)


AttentionInterface.register(IMPLEMENTATION, _attend)
