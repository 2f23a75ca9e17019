"""Prefix caching for recurrent layers: snapshots of a request's state at the ends of some pages.

Cached KV pages are of use only as far as a snapshot reaches. The scheduler names the pages that
get one, and the kernels write it when they pass that position.
"""

from collections import OrderedDict
from collections.abc import Sequence

from specframe.core.math_utils import cdiv
from specframe.scheduler.output import NewSnapshot
from specframe.scheduler.prefix_cache import extend_page_hashes
from specframe.scheduler.request import Allocation

# A chat's next turn may drop the end of the generation prompt, such as an opening `<think>`.
_GENERATION_PROMPT_TOKENS = 8


class StateSnapshots:
    """Hands out `entries` of the recurrent cache. When none is free, the oldest is overwritten."""

    def __init__(self, entries: Sequence[int], page_size: int) -> None:
        self._page_size = page_size
        self._entries = entries
        self._free = list(reversed(entries))
        self._cached: OrderedDict[bytes, int] = OrderedDict()  # least recently used first

    def match(self, page_hashes: Sequence[bytes]) -> tuple[int, int | None]:
        """How many of these pages the last snapshot among them covers, and its entry."""
        for column in reversed(range(len(page_hashes))):
            if page_hashes[column] in self._cached:
                self._cached.move_to_end(page_hashes[column])
                return column + 1, self._cached[page_hashes[column]]
        return 0, None

    def for_prefill(self, allocation: Allocation, num_shared_pages: int) -> list[NewSnapshot]:
        """At the prompt's end, and where it parts from an earlier one, as after a system prompt."""
        last_position = allocation.prefill_len - 1
        page_counts = [
            last_position // self._page_size,
            (last_position - _GENERATION_PROMPT_TOKENS) // self._page_size,
            num_shared_pages,
        ]
        return [
            snapshot
            for count in dict.fromkeys(page_counts)
            if count * self._page_size > allocation.num_cached
            for snapshot in self._reserve(allocation, count - 1)
        ]

    def for_decode(
        self, allocation: Allocation, *, num_written: int, max_len: int
    ) -> list[NewSnapshot]:
        """One at a time, at the next page's end that no model can have passed by `max_len`."""
        # A position that was a draft is run once more, by when its entry may be another's.
        changes = [
            NewSnapshot(slot=allocation.slot, column=column, entry=0)
            for column in self.cache(allocation, num_written)
        ]
        column = cdiv(max_len + 1, self._page_size) - 1
        is_reached = (column + 1) * self._page_size < allocation.request.max_len
        if is_reached and not allocation.snapshots:
            changes += self._reserve(allocation, column)
        return changes

    def cache(self, allocation: Allocation, num_written: int) -> list[int]:
        """Cache a request's snapshots within `num_written` positions, and return their columns."""
        request = allocation.request
        num_pages = min(num_written, len(request.token_ids) - 1) // self._page_size
        columns = [column for column in allocation.snapshots if column < num_pages]
        for column in columns:
            extend_page_hashes(request.page_hashes, request.token_ids, self._page_size)
            page_hash = request.page_hashes[column]
            if page_hash in self._cached:
                self._free.append(self._cached.pop(page_hash))
            self._cached[page_hash] = allocation.snapshots.pop(column)
            if (column + 1) * self._page_size >= request.prompt_len:
                if request.answer_snapshot in self._cached:  # superseded, so the first to go
                    self._cached.move_to_end(request.answer_snapshot, last=False)
                request.answer_snapshot = page_hash
        return columns

    def free(self, allocation: Allocation) -> None:
        self._free += allocation.snapshots.values()
        allocation.snapshots.clear()

    def audit(self, allocations: Sequence[Allocation]) -> None:
        reserved = [entry for each in allocations for entry in each.snapshots.values()]
        if sorted([*self._free, *self._cached.values(), *reserved]) != list(self._entries):
            raise AssertionError("a snapshot's entry was lost, or is held twice")

    def _reserve(self, allocation: Allocation, column: int) -> list[NewSnapshot]:
        """Nothing, if running requests have reserved every entry."""
        if not (self._free or self._cached):
            return []
        entry = self._free.pop() if self._free else self._cached.popitem(last=False)[1]
        allocation.snapshots[column] = entry
        return [NewSnapshot(slot=allocation.slot, column=column, entry=entry)]
