"""The persistent batch: every running request's state, in device tensors indexed by slot."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from specframe.config.speculative import MAX_DRAFTS
from specframe.contract.context import Target
from specframe.core.math_utils import cdiv
from specframe.executor.recurrent_states import RecurrentStates
from specframe.scheduler.output import AdmittedRequest, NewPage
from specframe.spec_decode.request_drafts import MAX_REQUEST_DRAFT_ROWS
from specframe_kernels import Features, SamplingPools, SamplingRequest
from specframe_kernels.decoder.indexing import take_elements
from specframe_kernels.decoder.paged_rows import MAX_TREE_ROWS, PagedRows, RowGroup, TreeRows
from specframe_kernels.decoder.token_table import TokenTable
from specframe_kernels.launch import upload

MAX_DEFERRED_STEPS = 16  # how far a draft model may fall behind the target


def padded_max_len(max_model_len: int, page_size: int, max_drafts: int = MAX_DRAFTS) -> int:
    """Each request has the same number of rows in a step, so near its limit some lie past it."""
    overhang = max(max_drafts, MAX_DEFERRED_STEPS) + 2
    return cdiv(max_model_len + overhang, page_size) * page_size


class NewRequest(NamedTuple):
    admitted: AdmittedRequest
    sampling: SamplingRequest
    num_logprobs: int | None


class InputBatch:
    """One slot beyond `max_num_seqs` pads batches. It has no pages and never gets a token."""

    def __init__(
        self,
        target: Target,
        *,
        max_drafts: int,
        max_nodes: int,
        max_request_drafts: int,
        num_lookahead_tokens: int,
        page_size: int,
    ) -> None:
        num_slots = target.num_slots
        self.max_num_seqs = num_slots - 1
        self.padding_slot = num_slots - 1
        self.max_model_len = target.max_model_len
        self.vocab_size = target.checkpoint.vocab_size
        self.page_size = page_size
        self.device = target.device
        self.max_request_drafts = max_request_drafts  # from a prediction or a grammar
        # The most rows that one decoding request can have in a step, whatever drafts for it.
        self.max_query_len = 1 + max(max_drafts, max_nodes, max_request_drafts)
        # The most rows that all decoding requests can have in a step with chains.
        self.max_chain_rows = max(
            self.max_num_seqs * (1 + max_drafts),
            min(self.max_num_seqs * (1 + max_request_drafts), MAX_REQUEST_DRAFT_ROWS),
        )
        self.sampling_pools = SamplingPools(
            num_slots, self.vocab_size, self.device, max_rows=self.max_query_len
        )
        overhang = max(MAX_TREE_ROWS if max_nodes else self.max_query_len - 1, num_lookahead_tokens)
        max_len = padded_max_len(target.max_model_len, page_size, overhang)
        self.page_table = self._zeros(num_slots, max_len // page_size)
        self.token_table = TokenTable(
            tokens=self._zeros(num_slots, max_len),
            lengths=self.sampling_pools.lengths.fill_(1),
            max_lengths=self._zeros(num_slots),
        )
        self.states: RecurrentStates | None = None  # set once the memory for them is known
        # On the CPU, by slot: the options that decide which kernels a step runs.
        self.features = [Features.GREEDY] * num_slots
        self.num_logprobs: list[int | None] = [None] * num_slots
        self._query_starts: dict[int, torch.Tensor] = {}

    @property
    def max_num_running(self) -> int:
        """Fewer than `max_num_seqs` if the memory for recurrent states limits the batch."""
        return self.max_num_seqs if self.states is None else self.states.size.num_running

    def upload(self, values: object) -> torch.Tensor:
        # numpy reads a long list three times as fast as torch does.
        return upload(np.asarray(values, dtype=np.int32), torch.int32, self.device)

    def upload_together(
        self, arrays: Mapping[str, NDArray[np.integer]], buffer: torch.Tensor | None = None
    ) -> dict[str, torch.Tensor]:
        """Flat arrays in one copy. A graph's inputs need the fixed addresses of a `buffer`."""
        packed = self.upload(np.concatenate(list(arrays.values())))
        if buffer is not None:
            packed = buffer[: len(packed)].copy_(packed)
        return dict(zip(arrays, packed.split(list(map(len, arrays.values()))), strict=True))

    def add_requests(self, requests: Sequence[NewRequest]) -> None:
        """The uploads are shared, or a burst would hold up the running requests."""
        with_history = {}
        for admitted, sampling, num_logprobs in requests:
            with_history[admitted.slot] = replace(
                sampling,
                prompt_token_ids=admitted.token_ids[: admitted.prompt_len],
                output_token_ids=admitted.token_ids[admitted.prompt_len :],
            )
            self.features[admitted.slot] = sampling.features
            self.num_logprobs[admitted.slot] = num_logprobs
            if self.states is not None:
                self.states.add_request(admitted)
        self.sampling_pools.assign_many(with_history)
        self._fill_tables([each.admitted for each in requests])

    def set_grammar_masks(self, slots: list[int], masks: NDArray[np.int32]) -> None:
        """`masks` is [requests, rows, ceil(vocab / 32)]."""
        self.sampling_pools.bitmask[self.upload(slots), : masks.shape[1]] = self.upload(masks)

    def add_pages(self, new_pages: Sequence[NewPage]) -> None:
        """In one upload and one scatter, since a large batch gets new pages in every step."""
        width = self.page_table.shape[1]
        entries = [each.slot * width + each.column for each in new_pages]
        packed = self.upload([entries, [each.page for each in new_pages]])
        self.page_table.view(-1).scatter_(0, packed[0], packed[1])

    def rows(self, slots: torch.Tensor, positions: torch.Tensor, *groups: RowGroup) -> PagedRows:
        return PagedRows(
            slots=slots,
            positions=positions,
            groups=groups,
            page_table=self.page_table,
            page_size=self.page_size,
            recurrent=None if self.states is None else self.states.slots,
        )

    def draft_rows(self, slots: torch.Tensor, offset: int, query_len: int) -> PagedRows:
        """`query_len` rows for each request, from `offset` positions after its last token."""
        positions = take_elements(self.token_table.lengths, slots, plus=offset - 1)
        group = self.uniform_group(len(slots), query_len)
        if query_len > 1:
            steps = torch.arange(query_len, dtype=torch.int32, device=self.device)
            slots = slots.repeat_interleave(query_len)
            positions = (positions[:, None] + steps).flatten()
        return self.rows(slots, positions, group)

    def tree_rows(self, nodes: TreeRows, query_len: int) -> PagedRows:
        group = self.uniform_group(len(nodes.slots) // query_len, query_len)
        rows = self.rows(nodes.slots, nodes.positions, group._replace(ancestors=nodes.ancestors))
        return replace(rows, kv_indices=nodes.kv_indices)

    def uniform_group(self, batch_size: int, query_len: int) -> RowGroup:
        if query_len not in self._query_starts:
            starts = range(0, (self.max_num_seqs + 2) * query_len, query_len)
            self._query_starts[query_len] = self.upload(starts)
        return RowGroup(
            starts=self._query_starts[query_len][: batch_size + 1],
            first_row=0,
            num_rows=batch_size * query_len,
            max_rows=query_len,
        )

    def _fill_tables(self, requests: Sequence[AdmittedRequest]) -> None:
        """Write their rows of the token table and the page table."""
        slots = [request.slot for request in requests]
        lengths = [len(request.token_ids) for request in requests]
        pages = np.zeros((len(requests), self.page_table.shape[1]), np.int32)
        for row, request in zip(pages, requests, strict=True):
            row[: len(request.pages)] = request.pages
        arrays = {
            "slots": np.array(slots),
            "max_lengths": np.array([request.max_len for request in requests]),
            "pages": pages.ravel(),
            "token_slots": np.repeat(slots, lengths),
            "positions": np.concatenate([np.arange(length) for length in lengths]),
            "tokens": np.concatenate([np.fromiter(x.token_ids, np.int32) for x in requests]),
        }
        new = self.upload_together(arrays)
        rows = new["slots"].long()
        self.page_table.index_copy_(0, rows, new["pages"].view(pages.shape))
        self.token_table.max_lengths.index_copy_(0, rows, new["max_lengths"])
        self.token_table.tokens[new["token_slots"], new["positions"]] = new["tokens"]

    def _zeros(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=self.device)


class SlotBuffer:
    """A batch's slots at a fixed address, uploaded only when they change."""

    def __init__(self, batch: InputBatch) -> None:
        self._batch = batch
        self._buffer = batch.upload([batch.padding_slot] * batch.max_num_seqs)
        self._uploaded: list[int] = []

    def fill(self, slots: list[int], padded_size: int) -> torch.Tensor:
        padded = slots + [self._batch.padding_slot] * (padded_size - len(slots))
        if padded and padded != self._uploaded:
            self._uploaded = []  # in case of an interrupt before the copy is queued
            self._buffer[:padded_size].copy_(self._batch.upload(padded))
            self._uploaded = padded
        return self._buffer[:padded_size]
