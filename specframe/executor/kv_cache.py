"""Sizing and allocating the paged KV cache."""

from collections.abc import Sequence

import torch

from specframe.contract.context import Target
from specframe.core.cache_spec import KVShape
from specframe.core.math_utils import cdiv
from specframe.errors import SpecframeError

_CPU_CACHED_TOKENS = 32768  # or a full context: on the CPU, a cached page is memory in use


def default_num_pages(
    target: Target,
    shapes: Sequence[KVShape],
    *,
    available_bytes: float,
    page_size: int,
    max_num_seqs: int,
    lookahead: int,
) -> int:
    """Enough for every slot at full length, or as many as fit."""
    values_per_token = sum(2 * shape.num_heads * shape.head_dim for shape in shapes)
    num_fitting = int(available_bytes // (values_per_token * page_size * target.dtype.itemsize))
    if num_fitting < 1:
        raise SpecframeError(f"no memory is left on {target.device} for the KV cache")
    return min(num_fitting, max_num_seqs * cdiv(target.max_model_len + lookahead, page_size))


def max_evictable_pages(target: Target, *, num_pages: int, page_size: int) -> int:
    """How many pages the prefix cache may keep that no request uses."""
    if target.device.type == "cuda":
        return num_pages
    return cdiv(max(_CPU_CACHED_TOKENS, target.max_model_len), page_size)


def allocate_kv_cache(
    target: Target, shapes: Sequence[KVShape], *, num_pages: int, page_size: int
) -> list[torch.Tensor]:
    """A [2, heads, (1 + num_pages) * page_size, head_dim] tensor a layer. Page 0 is all zeros."""
    num_rows = (1 + num_pages) * page_size
    try:
        layers = [
            torch.empty(2, num_heads, num_rows, head_dim, dtype=target.dtype, device=target.device)
            for num_heads, head_dim in shapes
        ]
    except RuntimeError:
        raise SpecframeError(f"num_pages {num_pages} does not fit on {target.device}") from None
    for layer in layers:
        layer[:, :, :page_size] = 0
    return layers
