"""Continuous batching: which requests run in the next step, and with which KV pages."""

import itertools
from collections import OrderedDict

from specframe.scheduler.lookahead import Lookahead
from specframe.scheduler.output import (
    AdmittedRequest,
    NewPage,
    PreemptedRequest,
    PrefillChunk,
    SchedulerOutput,
)
from specframe.scheduler.page_allocator import PageAllocator
from specframe.scheduler.prefix_cache import extend_page_hashes, new_page_hashes
from specframe.scheduler.request import Allocation, Request
from specframe.scheduler.state_snapshots import StateSnapshots


class Scheduler:
    """First come, first served, with chunked prefill. Decodes go before prefills.

    When pages run out, the newest request is preempted and later recomputed. Any one request fits
    the pool alone, so the oldest always makes progress.
    """

    def __init__(
        self,
        pages: PageAllocator,
        *,
        snapshots: StateSnapshots | None,
        max_num_seqs: int,
        token_budget: int,
        lookahead: Lookahead,
    ) -> None:
        self.pages = pages
        self.max_num_seqs = max_num_seqs
        self.token_budget = token_budget
        self.running: dict[int, Allocation] = {}  # by request id, oldest first
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self.num_preemptions = 0  # for want of pages
        # How many of a request's last positions may still lack the draft model's KV.
        self.num_deferred_steps = 0
        self._snapshots = snapshots
        self._lookahead = lookahead
        self._free_slots = list(reversed(range(max_num_seqs)))

    def add(self, request: Request) -> None:
        self.waiting[request.id] = request

    def schedule(
        self, num_drafts: int, *, num_nodes: int = 0, decodes_only: bool = False
    ) -> SchedulerOutput:
        room = self.room_for_drafts(len(self.running))
        output = SchedulerOutput(num_drafts=min(num_drafts, room), num_nodes=min(num_nodes, room))
        self._schedule_decodes(output)
        if not (decodes_only and output.decode_ids):
            self._schedule_prefills(output)
        output.running_slots = [allocation.slot for allocation in self.running.values()]
        return output

    def room_for_drafts(self, num_running: int) -> int:
        """The most drafts for each request that the token budget allows."""
        return max(self.token_budget // max(num_running, 1) - 1, 0)

    def complete_step(self, allocation: Allocation, num_drafts: int) -> None:
        """Note that a step's result is back."""
        allocation.steps_in_flight -= 1
        allocation.drafts_in_flight -= num_drafts

    def is_current(self, allocation: Allocation) -> bool:
        """False if its request has ended or been preempted since."""
        return self.running.get(allocation.request.id) is allocation

    def cache_pages(self, request_id: int) -> None:
        """Add a request's full pages to the prefix cache, as far as launched steps write them.

        No page may be shared within the step that writes it: attention reads earlier KV without
        waiting for that step's writes.
        """
        allocation = self.running.get(request_id)
        if allocation is None or not self.pages.caches_prefixes:
            return
        request = allocation.request
        num_written = self._num_written(allocation)
        extend_page_hashes(request.page_hashes, request.token_ids, self.pages.page_size)
        hashes = request.page_hashes[: num_written // self.pages.page_size]
        for page_hash, page in zip(hashes, allocation.pages, strict=False):
            self.pages.prefix_cache.add(page_hash, page)
        if self._snapshots is not None:
            self._snapshots.cache(allocation, num_written)

    def free(self, request_id: int) -> Allocation | None:
        """Drop a request. If it was running, free its slot and pages and return what it held."""
        self.waiting.pop(request_id, None)
        allocation = self.running.pop(request_id, None)
        if allocation is not None:
            self._free_slots.append(allocation.slot)
            self.pages.free(allocation.pages)
            if self._snapshots is not None:
                self._snapshots.free(allocation)
            assert self.running or self.pages.num_free == self.pages.num_pages, "a KV page was lost"
        return allocation

    def preempt_newest(self) -> PreemptedRequest:
        request_id, allocation = next(reversed(self.running.items()))
        self.free(request_id)
        self.add(allocation.request)
        self.waiting.move_to_end(request_id, last=False)
        return PreemptedRequest(request_id=request_id, slot=allocation.slot)

    def audit(self) -> None:
        self.pages.audit(page for allocation in self.running.values() for page in allocation.pages)
        if self._snapshots is not None:
            self._snapshots.audit(list(self.running.values()))

    def _num_written(self, allocation: Allocation) -> int:
        """The positions that launched steps are known to have run, in every model."""
        if allocation.is_prefilling:
            return allocation.num_prefilled
        num_decoded = len(allocation.request.token_ids) - 1 - self.num_deferred_steps
        return max(allocation.num_prefilled, num_decoded)

    def _schedule_decodes(self, output: SchedulerOutput) -> None:
        page_size = self.pages.page_size
        lookahead = self._lookahead.num_rows(output.num_nodes) if output.num_drafts else 0
        for request_id, allocation in list(self.running.items()):
            if request_id not in self.running:  # preempted for an older one, like all after it
                break
            request = allocation.request
            min_len = len(request.token_ids) + allocation.steps_in_flight
            if allocation.is_prefilling or min_len >= request.max_len:
                continue
            max_len = min_len + allocation.drafts_in_flight
            kv_len = max(
                min(max_len + output.num_drafts + 1, request.max_len),
                min(min(max_len, request.max_len) + lookahead, self.pages.capacity),
            )
            has_pages = kv_len <= len(allocation.pages) * page_size
            if has_pages or self._grow(allocation, kv_len, output):
                allocation.steps_in_flight += 1
                allocation.drafts_in_flight += output.num_drafts
                output.decode_ids.append(request_id)
                output.decode_slots.append(allocation.slot)
                if self._snapshots is not None:
                    output.new_snapshots += self._snapshots.for_decode(
                        allocation, num_written=self._num_written(allocation), max_len=max_len
                    )

    def _schedule_prefills(self, output: SchedulerOutput) -> None:
        budget = self.token_budget - len(output.decode_ids) * output.query_len
        if len(output.decode_ids) < len(self.running):
            for running in self.running.values():
                budget -= self._add_chunk(running, budget, output)
        while budget and not output.preempted and (admitted := self._admit(output)):
            budget -= self._add_chunk(admitted, budget, output)
        output.prefills.sort(key=lambda chunk: not chunk.is_last)

    def _grow(self, allocation: Allocation, length: int, output: SchedulerOutput) -> bool:
        """Allocate pages for `length` positions. False if the request itself was preempted."""
        request = allocation.request
        num_new = self.pages.pages_for(length) - len(allocation.pages)
        while num_new > self.pages.num_free:
            self.cache_pages(next(reversed(self.running)))
            output.preempted.append(self.preempt_newest())
            self.num_preemptions += 1
            if request.id not in self.running:
                return False
        for page in self.pages.allocate(num_new):
            column = len(allocation.pages)
            output.new_pages.append(NewPage(slot=allocation.slot, column=column, page=page))
            allocation.pages.append(page)
        return True

    def _admit(self, output: SchedulerOutput) -> Allocation | None:
        """Start the first waiting request, if there are a slot and pages for it."""
        if not self.waiting or not self._free_slots:
            return None
        request = next(iter(self.waiting.values()))
        prefix_cache = self.pages.prefix_cache
        cached_pages = []
        if self.pages.caches_prefixes:
            # Only up to the first miss. `cache_pages` hashes the rest, while the device is busy.
            new = new_page_hashes(request.page_hashes, request.token_ids, self.pages.page_size)
            cached_pages = prefix_cache.match(itertools.chain(request.page_hashes, new))
        if request.unscored:  # a cached position has no logits
            del cached_pages[request.unscored.start // self.pages.page_size :]
        num_shared_pages = len(cached_pages)
        snapshot = None
        if self._snapshots is not None:
            num_covered, snapshot = self._snapshots.match(request.page_hashes[:num_shared_pages])
            del cached_pages[num_covered:]
        num_new = self.pages.pages_for(len(request.token_ids) + 1) - len(cached_pages)
        num_evictable = sum(page in prefix_cache.evictable for page in cached_pages)
        # Leave each running request a page to grow into, or the newcomer is soon preempted.
        if num_new + num_evictable + len(self.running) > self.pages.num_free:
            return None

        del self.waiting[request.id]
        for page in cached_pages:
            prefix_cache.acquire(page)
        num_cached = len(cached_pages) * self.pages.page_size
        if not request.num_output_tokens:
            request.num_cached_tokens = num_cached
        allocation = Allocation(
            request=request,
            slot=self._free_slots.pop(),
            pages=cached_pages + self.pages.allocate(num_new),
            prefill_len=len(request.token_ids),
            num_cached=num_cached,
            num_prefilled=num_cached,
        )
        self.running[request.id] = allocation
        admitted = AdmittedRequest(
            request_id=request.id,
            slot=allocation.slot,
            pages=list(allocation.pages),
            token_ids=list(request.token_ids),
            prompt_len=request.prompt_len,
            max_len=request.max_len,
            snapshot=snapshot,
        )
        output.admitted.append(admitted)
        if self._snapshots is not None:
            output.new_snapshots += self._snapshots.for_prefill(allocation, num_shared_pages)
        return allocation

    @staticmethod
    def _add_chunk(allocation: Allocation, budget: int, output: SchedulerOutput) -> int:
        """Schedule up to `budget` more tokens of a request's prefill, and return how many."""
        request = allocation.request
        start = allocation.num_prefilled
        end = min(allocation.prefill_len, start + budget)
        if end > start:
            chunk = PrefillChunk(
                request_id=request.id,
                slot=allocation.slot,
                start=start,
                token_ids=request.token_ids[start:end],
                is_first=start == allocation.num_cached,
                is_last=end == allocation.prefill_len,
                scored=range(max(start, request.unscored.start), min(end, request.unscored.stop)),
                num_top_logprobs=request.num_prompt_logprobs,
            )
            output.prefills.append(chunk)
            allocation.num_prefilled = end
            allocation.steps_in_flight += chunk.is_last
        return end - start
