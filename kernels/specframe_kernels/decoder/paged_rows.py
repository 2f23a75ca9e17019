"""The rows of one forward pass: their RoPE positions, KV indices and attention masks."""

import functools
import itertools
import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
import triton

from specframe_kernels.launch import uses_triton

MAX_TREE_ROWS = 64  # the bits of an ancestor mask
_ROWS_PER_MASK = 256  # a longer prefill chunk is attended in blocks, which bounds its memory


class RowGroup(NamedTuple):
    """Requests that share an attention launch and a kind of mask.

    Causal, by default: a request's rows are at consecutive positions, which are their KV indices.

    Bidirectional: the same rows, but each also sees its request's later rows. A sliding window
    reaches equally far both ways.

    With `window_from_start`, the rows of either kind share their first row's sliding window, and
    it hides none of them from another.

    Tree, with `ancestors`: a row sees every KV index below its request's `base`, and index base + j
    if bit j of its mask is set. Its own bit is the highest, and its position is base + (the number
    of set bits) - 1. Its ancestors may have been written by an earlier forward pass.

    In a bidirectional or tree group, every request has `max_rows` rows.
    """

    starts: torch.Tensor  # [requests + 1] int32: request i has rows starts[i] to starts[i + 1]
    first_row: int
    num_rows: int
    max_rows: int  # of any one request
    ancestors: torch.Tensor | None = None  # [num_rows] int64, contiguous, from `first_row` on
    is_bidirectional: bool = False
    window_from_start: bool = False


@dataclass(frozen=True, kw_only=True)
class TreeRows:
    """The same number of tree nodes for each request. All are [rows], and int32 but the last."""

    tokens: torch.Tensor  # within the vocabulary
    slots: torch.Tensor
    positions: torch.Tensor
    kv_indices: torch.Tensor
    ancestors: torch.Tensor  # int64, as in `RowGroup`


class RecurrentSlots(NamedTuple):
    """Where each slot's recurrent state lies. All are int32, and entry 0 stands for none."""

    lengths: torch.Tensor  # [slots]: a row at a later position is a draft, and may be rolled back
    entries: torch.Tensor  # [slots]
    # Shaped like the page table: the entry that gets a copy of the state at each page's end.
    snapshots: torch.Tensor | None = None


@dataclass(kw_only=True)
class RequestKeys:
    """What the reference attention needs of one request."""

    rows: range
    pages: torch.Tensor | slice  # that hold every KV index which a row sees
    # [rows, keys]: how many positions away each key is, or a negative number if it is hidden. Of a
    # long causal chunk, only the last block of rows.
    distances: torch.Tensor
    _blocks: dict[object, list[tuple[slice, torch.Tensor]]] = field(default_factory=dict)

    def read(self, cache: torch.Tensor, page_size: int) -> torch.Tensor:
        """The request's pages, as [2, kv_heads, KV indices, d]."""
        paged = cache.view(2 * cache.shape[1], -1, page_size * cache.shape[3])
        pages = self.pages
        own = paged[:, pages] if isinstance(pages, slice) else paged.index_select(1, pages)
        return own.view(*cache.shape[:2], -1, cache.shape[3])

    def blocks(
        self, repeats: int, window: int | None, dtype: torch.dtype
    ) -> list[tuple[slice, torch.Tensor]]:
        """Blocks of rows, each with its additive mask [repeats * rows, keys]. Layers share them."""
        key = (repeats, window, dtype)
        if key not in self._blocks:
            hidden = (self.distances < 0) | (self.distances >= (window or math.inf))
            mask = torch.where(hidden, -math.inf, 0).to(dtype).repeat(repeats, 1, 1)
            size = len(self.distances)
            blocks = self._blocks.setdefault(key, [])
            # A causal mask depends on distances alone, so each block's is a corner of the last's.
            for end in reversed(range(self.rows.stop, self.rows.start, -size)):
                start = max(end - size, self.rows.start)
                corner = mask[:, start - end :, self.rows.stop - end :]
                blocks.append((slice(start, end), corner.flatten(0, 1)))
        return self._blocks[key]


@dataclass(frozen=True)
class PagedRows:
    """T rows; those of one request are adjacent.

    Page 0 stands in wherever a request has no page. It reads as zeros and is never written, so
    padding and look-ahead rows need no care. For plugins: `slots`, `positions` and `shifted`.
    """

    slots: torch.Tensor  # [T] int32
    positions: torch.Tensor  # [T] int32: for RoPE and sliding windows
    groups: tuple[RowGroup, ...]
    page_table: torch.Tensor  # [slots, pages per request] int32
    page_size: int
    # [T] int32: where in its request's pages each row's K and V go. None means at its position.
    kv_indices: torch.Tensor | None = None
    recurrent: RecurrentSlots | None = None

    @classmethod
    def whole_texts(cls, count: int, length: int, device: torch.device) -> Self:
        """`count` texts from position 0, in caches of 1 + count * length rows, or count entries."""
        rows = torch.arange(count * length, dtype=torch.int32, device=device)
        starts = torch.arange(count + 1, dtype=torch.int32, device=device) * length
        group = RowGroup(starts=starts, first_row=0, num_rows=count * length, max_rows=length)
        return cls(
            slots=rows // length,
            positions=rows % length,
            groups=(group,),
            page_table=(rows + 1).view(count, length),
            page_size=1,
            recurrent=RecurrentSlots(lengths=starts.diff(), entries=rows[:count]),
        )

    def shifted(self, offset: int) -> Self:
        """The same rows, `offset` positions later."""
        kv_indices = None if self.kv_indices is None else self.kv_indices + offset
        return replace(self, positions=self.positions + offset, kv_indices=kv_indices)

    # The rest serves the reference implementations. On the CPU the count of ops weighs as much as
    # their work, so what is the same in every layer is computed once.

    def write(self, cache: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Store `keys` and `values`, each [T, kv_heads, d], for the rows that have a page."""
        if uses_triton(cache):  # the attention kernel needs finite values: see `rope_and_cache`
            is_finite = values.isfinite()
            keys = keys.where(is_finite, math.nan)
            values = values.where(is_finite, 0)
        new = torch.stack([keys, values])
        has_page, cache_rows = self._written
        cache.index_copy_(
            2, cache_rows, (new if has_page is None else new[:, has_page]).transpose(1, 2)
        )

    def rope_factors(self, cos_sin_cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """RoPE's factors, each [T, 1, rotary dim]: for a head, and with its halves swapped."""
        if cos_sin_cache not in self._rope_factors:
            cos, sin = cos_sin_cache.index_select(0, self.positions).chunk(2, dim=1)
            factors = (torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2))
            self._rope_factors[cos_sin_cache] = factors
        return self._rope_factors[cos_sin_cache]

    @functools.cached_property
    def request_keys(self) -> list[RequestKeys]:
        requests = []
        for group in self.groups:
            for start, end in itertools.pairwise(group.starts.tolist()):
                distances = self._distances(group, start, end)
                num_pages = triton.cdiv(distances.shape[1], self.page_size)
                pages = self.page_table[self.slots[start], :num_pages]
                first = int(pages[0])
                # Pages that lie in order can be read in place.
                in_order = bool((pages.diff() == 1).all())
                where = slice(first, first + len(pages)) if in_order else pages
                requests.append(
                    RequestKeys(rows=range(start, end), pages=where, distances=distances)
                )
        return requests

    def _distances(self, group: RowGroup, start: int, end: int) -> torch.Tensor:
        """`RequestKeys.distances` for the request that has rows `start` to `end`."""
        positions = self.positions[start:end, None]
        if group.ancestors is not None:
            ancestors = group.ancestors[start - group.first_row : end - group.first_row]
            return _tree_distances(positions, ancestors)
        keys = torch.arange(int(positions[-1]) + 1, dtype=torch.int32, device=positions.device)
        if group.window_from_start:
            is_visible = (keys <= positions) | group.is_bidirectional
            return torch.where(is_visible, (positions[0] - keys).clamp(min=0), -1)
        if group.is_bidirectional:
            return (positions - keys).abs()
        return positions[-_ROWS_PER_MASK:] - keys

    @functools.cached_property
    def _rope_factors(self) -> dict[torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
        return {}  # by cos/sin cache: a draft model reads the target's rows with its own

    @functools.cached_property
    def _written(self) -> tuple[torch.Tensor | None, torch.Tensor]:
        """Which rows have a page, if not all do, and those rows' places in the cache."""
        indices = self.positions if self.kv_indices is None else self.kv_indices
        pages = self.page_table[self.slots, indices // self.page_size].long()
        cache_rows = pages * self.page_size + indices % self.page_size
        return (None, cache_rows) if pages.all() else (pages > 0, cache_rows[pages > 0])


def _tree_distances(positions: torch.Tensor, ancestors: torch.Tensor) -> torch.Tensor:
    """[rows, keys] from one request's positions [rows, 1] and ancestor masks [rows]."""
    masks = [mask % 2**MAX_TREE_ROWS for mask in ancestors.tolist()]  # bit 63 is the sign
    base = int(positions[0]) - masks[0].bit_count() + 1
    indices = torch.arange(max(base, MAX_TREE_ROWS), device=positions.device)
    bits = (ancestors[:, None] >> indices[: max(masks).bit_length()]) & 1
    ancestor_positions = base - 1 + bits.cumsum(1)
    in_tree = torch.where(bits.bool(), positions - ancestor_positions, -1)
    return torch.cat([positions - indices[:base], in_tree], dim=1)
