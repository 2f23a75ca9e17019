"""Attention over a paged KV cache, with a causal, bidirectional or tree mask.

It is batch-invariant: `attention_splits` fixes the order of a row's sums, whichever kernel serves
it. A small batch spreads the context's splits over programs (split-KV) and merges them in a reduce
kernel; a large one does both in one program.
"""

import torch

from specframe_kernels.decoder import attention_hopper, attention_portable
from specframe_kernels.decoder.attention_reference import paged_attention_reference
from specframe_kernels.decoder.attention_splits import PartialStates, reduce_splits, splits_to_cover
from specframe_kernels.decoder.paged_rows import PagedRows, RowGroup
from specframe_kernels.launch import MULTIPROCESSORS, uses_triton

_PROGRAMS_TO_FILL_THE_GPU = 2 * MULTIPROCESSORS
_MAX_ROWS_TO_SPLIT = 512  # bounds the memory of the partial results

MAX_QUERY_HEADS_PER_KV_HEAD = 64


def paged_attention(
    queries: torch.Tensor,
    rows: PagedRows,
    cache: torch.Tensor,
    window: int | None = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    enable_pdl: bool = True,
) -> torch.Tensor:
    """[T, heads, d] from queries of that shape and `cache` [2, kv_heads, pages * page_size, d].

    A row sees what its group's mask allows, if that is fewer than `window` positions away. Scores
    are multiplied by a positive `scale`, by default 1 / sqrt(d), and squashed to within `softcap`.
    With `enable_pdl`, `rows` and the KV of earlier positions are read early, so no kernel that
    still runs may write them.
    """
    scale = scale or queries.shape[-1] ** -0.5
    if not uses_triton(queries):
        return paged_attention_reference(
            queries, rows, cache, window=window, scale=scale, softcap=softcap
        )
    out = torch.empty_like(queries)
    splits = splits_to_cover(rows.page_table.shape[1] * rows.page_size)
    for group in rows.groups:
        split_programs = min(_programs_per_tile(queries, group, cache), splits)
        partial = PartialStates.empty(queries, group, splits) if split_programs > 1 else None
        if window is None and softcap is None and attention_hopper.serves(queries, group):
            attention_hopper.attend(
                out,
                queries,
                rows,
                group,
                cache,
                partial=partial,
                split_programs=split_programs,
                scale=scale,
                enable_pdl=enable_pdl,
            )
        else:
            attention_portable.attend(
                out,
                queries,
                rows,
                group,
                cache,
                partial=partial,
                split_programs=split_programs,
                window=window,
                scale=scale,
                softcap=softcap,
                enable_pdl=enable_pdl,
            )
        if partial:
            reduce_splits(out, partial, rows, group)
    return out


def _programs_per_tile(queries: torch.Tensor, group: RowGroup, cache: torch.Tensor) -> int:
    """How many programs must share each tile of rows to fill the GPU."""
    if group.num_rows > _MAX_ROWS_TO_SPLIT:
        return 1
    tiles = (len(group.starts) - 1) * attention_portable.tiles_per_request(queries, group, cache)
    programs = tiles * cache.shape[1]
    if programs >= 0.45 * _PROGRAMS_TO_FILL_THE_GPU:  # a split would gain less than merging costs
        return 1
    return _PROGRAMS_TO_FILL_THE_GPU // programs
