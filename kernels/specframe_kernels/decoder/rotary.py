"""QK norm, RoPE and the KV cache write, in one launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from specframe_kernels.decoder.paged_rows import PagedRows
from specframe_kernels.decoder.pointwise import rms_norm_reference
from specframe_kernels.launch import (
    Pointer,
    Scalar,
    Tile,
    launch,
    only_if,
    start_next_and_await_inputs,
    uses_triton,
)

_HEADS_PER_PROGRAM = 16


class QKNorm(NamedTuple):
    weights: torch.Tensor  # [2, head_dim]: for queries, then for keys
    eps: float


def rope_and_cache(
    qkv: torch.Tensor,
    rows: PagedRows,
    cache: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    norms: QKNorm | None,
    *,
    has_gates: bool = False,
) -> torch.Tensor:
    """Store the keys and values of `qkv` [T, heads + 2 * kv_heads, d]; return the queries.

    `cache` is [2, kv_heads, pages * page_size, d]. `cos_sin_cache` is [positions, 2, r / 2]:
    dimension i rotates with dimension i + r / 2, and those from r on stay as they are.
    With `has_gates`, each query head is followed by a head that is skipped.

    The attention kernel multiplies hidden values by a weight of 0, which does not hide a NaN or an
    infinity. So such a value is stored as 0, and its key as NaN: only the rows that see it get NaN.
    """
    num_rows, all_heads, head_dim = qkv.shape
    kv_heads = cache.shape[1]
    heads = (all_heads - 2 * kv_heads) // (1 + has_gates)
    if not uses_triton(qkv):
        if has_gates:
            qkv = torch.cat([qkv[:, : 2 * heads : 2], qkv[:, 2 * heads :]], dim=1)
        return _rope_and_cache_reference(qkv, rows, cache, cos_sin_cache, norms, heads)
    queries = qkv.new_empty(num_rows, heads, head_dim)
    launch(
        _rope_and_cache_kernel,
        (num_rows, triton.cdiv(heads + 2 * kv_heads, _HEADS_PER_PROGRAM)),
        qkv=qkv,
        queries=queries,
        key_cache=cache[0],
        value_cache=cache[1],
        cache_rows=cache.shape[2],
        cos_sin_cache=cos_sin_cache,
        norm_weights=norms.weights if norms else None,
        eps=norms.eps if norms else 0.0,
        slots=rows.slots,
        positions=rows.positions,
        kv_indices=rows.kv_indices,
        page_table=rows.page_table,
        table_stride=rows.page_table.stride(0),
        PAGE_SIZE=rows.page_size,
        HEADS=heads,
        KV_HEADS=kv_heads,
        GATES=heads * has_gates,
        HALF=head_dim // 2,
        ROTARY_HALF=cos_sin_cache.shape[2],
        PADDED_HALF=triton.next_power_of_2(head_dim // 2),
        HEADS_PER_PROGRAM=_HEADS_PER_PROGRAM,
    )
    return queries


def _rope_and_cache_reference(
    qkv: torch.Tensor,
    rows: PagedRows,
    cache: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    norms: QKNorm | None,
    heads: int,
) -> torch.Tensor:
    kv_heads = cache.shape[1]
    qk, values = qkv.split_with_sizes([heads + kv_heads, kv_heads], dim=1)
    if norms is not None:
        parts = zip(qk.tensor_split([heads], dim=1), norms.weights, strict=True)
        qk = torch.cat([rms_norm_reference(part, gain, norms.eps) for part, gain in parts], dim=1)
    cos, sin = rows.rope_factors(cos_sin_cache)
    rotary_dim = cos.shape[2]
    rotating = qk[..., :rotary_dim]
    swapped = rotating.roll(rotary_dim // 2, dims=2)
    rotated = (rotating * cos).addcmul_(swapped, sin).to(qkv.dtype)
    if rotary_dim < qk.shape[2]:
        rotated = torch.cat([rotated, qk[..., rotary_dim:]], dim=2)
    queries, keys = rotated.split_with_sizes([heads, kv_heads], dim=1)
    rows.write(cache, keys, values)
    return queries


@triton.jit
def _to_store(rotated: Tile, value: Tile, is_value: Tile) -> Tile:
    """`value` in value heads and `rotated` in the others, with a bad value's NaN put in its key."""
    is_finite = tl.abs(value) < float("inf")
    return tl.where(
        is_finite, tl.where(is_value, value, rotated), tl.where(is_value, 0.0, float("nan"))
    )


@triton.jit(
    do_not_specialize=["cache_rows", "table_stride"],
    do_not_specialize_on_alignment=["slots", "positions", "kv_indices"],
)
def _rope_and_cache_kernel(
    qkv: Pointer,
    queries: Pointer,
    key_cache: Pointer,
    value_cache: Pointer,
    cache_rows: Scalar,
    cos_sin_cache: Pointer,
    norm_weights: Pointer,
    eps: Scalar,
    slots: Pointer,
    positions: Pointer,
    kv_indices: Pointer,
    page_table: Pointer,
    table_stride: Scalar,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GATES: tl.constexpr,
    HALF: tl.constexpr,
    ROTARY_HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    HEADS_PER_PROGRAM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS_PER_PROGRAM + tl.arange(0, HEADS_PER_PROGRAM))[:, None]
    pair = tl.arange(0, PADDED_HALF)[None, :]
    rotates = pair < ROTARY_HALF
    dims = pair
    to_second = HALF
    if ROTARY_HALF < HALF:  # the other dimensions are paired too, and rotate by an angle of 0
        dims = tl.where(rotates, pair, pair + ROTARY_HALF)
        to_second = tl.where(rotates, ROTARY_HALF, HALF - ROTARY_HALF)
    inside = (head < HEADS + 2 * KV_HEADS) & (pair < HALF)
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS

    position = tl.load(positions + row)
    kv_index = position if kv_indices is None else tl.load(kv_indices + row)
    page = tl.load(page_table + tl.load(slots + row) * table_stride + kv_index // PAGE_SIZE)
    angles = cos_sin_cache + position * 2 * ROTARY_HALF + pair
    cos = tl.load(angles, mask=rotates, other=1.0)
    sin = tl.load(angles + ROTARY_HALF, mask=rotates, other=0.0)
    start_next_and_await_inputs(PDL)  # the kernel before wrote `qkv`, but nothing read so far
    source_head = head + tl.minimum(head, GATES)
    source = qkv + (row * (HEADS + GATES + 2 * KV_HEADS) + source_head) * 2 * HALF + dims
    first = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    second = tl.load(source + to_second, mask=inside, other=0.0).to(tl.float32)
    # The values of a key head's or a value head's KV head, and zeros for a query head.
    values = source + tl.where(is_value, 0, KV_HEADS * 2 * HALF)
    value_first = tl.load(values, mask=inside & ~is_query, other=0.0).to(tl.float32)
    value_second = tl.load(values + to_second, mask=inside & ~is_query, other=0.0).to(tl.float32)

    if norm_weights is not None:
        squares = tl.sum(first * first + second * second, axis=1, keep_dims=True)
        unit = tl.rsqrt(squares / (2 * HALF) + eps)
        gains = norm_weights + tl.where(is_query, 0, 2 * HALF) + dims
        first *= unit * tl.load(gains, mask=inside, other=0.0).to(tl.float32)
        second *= unit * tl.load(gains + to_second, mask=inside, other=0.0).to(tl.float32)
    out_first = _to_store(first * cos - second * sin, value_first, is_value)
    out_second = _to_store(second * cos + first * sin, value_second, is_value)

    kv_head = (head - HEADS - tl.where(is_value, KV_HEADS, 0)).to(tl.int64)
    offset = (
        (kv_head * cache_rows + page.to(tl.int64) * PAGE_SIZE + kv_index % PAGE_SIZE) * 2 * HALF
    )
    cached = tl.where(is_value, value_cache + offset, key_cache + offset)
    destination = tl.where(is_query, queries + (row * HEADS + head) * 2 * HALF, cached) + dims
    wanted = inside & (is_query | only_if(page > 0, inside))
    tl.store(destination, out_first, mask=wanted)
    tl.store(destination + to_second, out_second, mask=wanted)
