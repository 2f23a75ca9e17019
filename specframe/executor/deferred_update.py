"""Deferring the draft model's update while speculation is off.

The target's hidden states are buffered meanwhile. The draft model catches up in one forward pass,
every 16 steps or when speculation resumes.
"""

import functools

import torch

from specframe.contract.context import Target
from specframe.contract.step_data import StepOutcome
from specframe.executor.cuda_graphs import CaptureSizes, GraphCache
from specframe.executor.input_batch import MAX_DEFERRED_STEPS, InputBatch, SlotBuffer
from specframe.scheduler.output import SchedulerOutput
from specframe.spec_decode.device_drafters import DeviceDrafters
from specframe.spec_decode.step_outcome import EngineStepOutcome
from specframe_kernels.decoder.deferred_states import store_states

_NOTHING_STORED = 2**30
# Rows for each request in a graph: after a trial of no drafts, between prefills, and a full buffer.
_GRAPH_QUERY_LENS = (1, 4, MAX_DEFERRED_STEPS)


class DeferredUpdate:
    def __init__(
        self,
        *,
        target: Target,
        batch: InputBatch,
        drafters: DeviceDrafters,
    ) -> None:
        self.num_deferred_steps = 0  # the most rows that any request has buffered
        self._batch = batch
        self._drafters = drafters
        self._graphs: GraphCache | None = None
        self._slots = SlotBuffer(batch)
        self._hidden_size = target.checkpoint.config.hidden_size
        width = (1 + len(drafters.aux_layers)) * self._hidden_size
        # A ring buffer for each slot, indexed by position.
        self._states = torch.zeros(
            target.num_slots, MAX_DEFERRED_STEPS, width, dtype=target.dtype, device=target.device
        )
        self._first_stored = batch.upload([_NOTHING_STORED] * target.num_slots)

    def warm_up(self, graphs: GraphCache | None, max_rows: float) -> None:
        """On padding alone. Left to their first use, the captures would stall a batch."""
        self._graphs = graphs if self._drafters.capturable else None
        for batch_size in reversed(self._batch_sizes.sizes):
            for query_len in reversed(_GRAPH_QUERY_LENS):
                if batch_size * query_len <= max_rows:
                    for _ in ("compile", "capture") if self._graphs else ("compile",):
                        self._launch([], batch_size, query_len)

    def reset(self, slots: list[int]) -> None:
        self._first_stored.index_fill_(0, self._batch.upload(slots).long(), _NOTHING_STORED)

    def before_step(self, scheduled: SchedulerOutput) -> bool:
        """Catch up if this step needs that, and return whether its own update is deferred."""
        is_deferred = not scheduled.num_drafts and not scheduled.prefills
        if scheduled.decode_ids:
            if self.num_deferred_steps >= (MAX_DEFERRED_STEPS if is_deferred else 1):
                slots = scheduled.running_slots
                self._launch(slots, len(slots), self.num_deferred_steps)
                self.num_deferred_steps = 0
            self.num_deferred_steps += is_deferred
        return is_deferred

    def store(self, outcome: StepOutcome) -> None:
        """Buffer a step that had one row for each request."""
        store_states(
            buffers=self._states,
            first_stored=self._first_stored,
            slots=outcome.rows.slots,
            positions=outcome.rows.positions,
            hidden=outcome.hidden,
            aux_hidden=outcome.taps,
        )

    @functools.cached_property
    def _batch_sizes(self) -> CaptureSizes:
        """Known only once the caches are allocated."""
        return CaptureSizes(self._batch.max_num_running)

    def _launch(self, slots: list[int], batch_size: int, query_len: int) -> None:
        if self._graphs is None:
            self._catch_up(self._slots.fill(slots, batch_size), query_len)
            return
        batch_size = self._batch_sizes.round_up(batch_size)
        query_len = next(length for length in _GRAPH_QUERY_LENS if length >= query_len)
        key = ("catch up", batch_size, query_len)
        self._graphs.run(key, self._catch_up, self._slots.fill(slots, batch_size), query_len)

    def _catch_up(self, slots: torch.Tensor, query_len: int) -> None:
        """Show the drafters all buffered rows, as one step in which every draft was accepted."""
        batch = self._batch
        first = self._first_stored[slots]
        self._first_stored.index_fill_(0, slots.long(), _NOTHING_STORED)
        last = batch.token_table.lengths[slots] - 2
        has_rows = last >= first
        slots = torch.where(has_rows, slots, batch.padding_slot)
        first = first * has_rows
        last = last * has_rows
        positions = first[:, None] + torch.arange(query_len, dtype=first.dtype, device=first.device)
        # The rows past a request's last repeat it: older ones could hold another request's NaN.
        ring_rows = positions.minimum(last[:, None]) % MAX_DEFERRED_STEPS
        states = self._states[slots[:, None], ring_rows]
        hidden, aux_hidden = states.flatten(0, 1).tensor_split([self._hidden_size], dim=1)
        group = batch.uniform_group(len(slots), query_len)
        rows = batch.rows(slots.repeat_interleave(query_len), positions.flatten(), group)
        outcome = EngineStepOutcome(
            slots=slots,
            rows=rows,
            tokens=batch.token_table.tokens[rows.slots, rows.positions],
            hidden=hidden.contiguous(),
            taps=aux_hidden.contiguous() if aux_hidden.numel() else None,
            logits=states[..., :0],
            num_accepted=last - first,
            opening_rows=None,
            _token_table=batch.token_table.tokens,
            _chunk_ends=None,
        )
        self._drafters.update(self._drafters.deferrable, outcome)
