"""Drafts that come with a request: its `prediction`, and the text that its grammar forces.

They take the place of the cascade's drafts in the steps where they promise more. Such a step
verifies chains, which may be longer than the configured ones. Every request of a batch gets the
same number of rows, so the length is chosen for the batch as a whole.
"""

import itertools
import operator
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specframe.spec_decode.cpu_drafters import CpuDraft
from specframe.spec_decode.draft_length import graph_lengths
from specframe.spec_decode.trees import DraftSize

MAX_REQUEST_DRAFTS = 31  # with the last token, they fill a GEMM's tile of rows
MAX_REQUEST_DRAFT_ROWS = 320  # of a padded batch, which bounds its logits
# Their drafter indices, which put them ahead of the whole cascade.
PREDICTION = -1
FORCED_TEXT = -2
SOURCE_NAMES = {PREDICTION: "prediction", FORCED_TEXT: "grammar"}  # in the counters

_MIN_SPEEDUP = 1.1
_MIN_SPEEDUP_WITHOUT_OVERLAP = 2.0  # waiting for the latest tokens idles the GPU
_WINDOW_STEPS = 32


class RowCosts(NamedTuple):
    """A rough model of a step's time, in rows."""

    fixed_rows: int  # that take as long as reading the weights
    min_rows: int  # fewer save nothing

    def of(self, num_rows: int) -> int:
        return self.fixed_rows + max(num_rows, self.min_rows)


GPU_ROW_COSTS = RowCosts(fixed_rows=200, min_rows=32)
CPU_ROW_COSTS = RowCosts(fixed_rows=16, min_rows=1)  # four drafts cost about 1.25 plain steps


@dataclass(frozen=True, kw_only=True)
class RequestDraft:
    token_ids: list[int]
    chances: list[float]  # that each is accepted, once those before it are
    source: int  # PREDICTION or FORCED_TEXT

    def expected_accepted(self, max_length: int) -> list[float]:
        """If it is cut to 0, 1, ... `max_length` tokens."""
        survivals = itertools.accumulate(self.chances[:max_length], operator.mul)
        expected = list(itertools.accumulate(survivals, initial=0.0))
        return expected + expected[-1:] * (max_length + 1 - len(expected))

    def cut(self, length: int) -> CpuDraft:
        token_ids = self.token_ids[:length]
        return CpuDraft(
            token_ids=token_ids,
            parents=range(-1, len(token_ids) - 1),
            depth=len(token_ids),
            drafter_index=self.source,
        )


@dataclass(frozen=True, kw_only=True)
class RequestDraftPlan:
    length: int  # of the step's chains
    drafts: Mapping[int, RequestDraft]  # by request id


NO_REQUEST_DRAFTS = RequestDraftPlan(length=0, drafts={})


class RequestDraftPlanner:
    def __init__(self, *, max_drafts: int, costs: RowCosts, uses_graphs: bool) -> None:
        self._lengths = graph_lengths(max_drafts) if uses_graphs else range(max_drafts + 1)
        self._costs = costs
        self._cascade_accepted: deque[float] = deque(maxlen=_WINDOW_STEPS)  # each step's mean

    def max_length(self, batch_size: int) -> int:
        padded_size = 1 << (batch_size - 1).bit_length()
        max_query_len = max(MAX_REQUEST_DRAFT_ROWS // padded_size, 1)
        return max(length for length in self._lengths if length < max_query_len)

    def record_cascade(self, accepted: Sequence[int]) -> None:
        """Learn from a step that verified the cascade's drafts, which a request's own must beat."""
        if accepted:
            self._cascade_accepted.append(sum(accepted) / len(accepted))

    def plan(
        self,
        drafts: Mapping[int, RequestDraft],
        *,
        batch_size: int,
        cascade_size: DraftSize,
        stalls_overlap: bool,
    ) -> RequestDraftPlan:
        """The chain length with the most tokens for its cost, and the drafts worth their place.

        It has no drafts unless that is clearly faster than the cascade's own step.
        """
        depth = cascade_size.depth
        # Until the cascade has had its turn, it is taken to get half of its drafts accepted.
        history = self._cascade_accepted or [depth / 2]
        baseline = min(sum(history) / len(history), depth)
        max_length = max(self.max_length(batch_size), depth)
        expected = {key: draft.expected_accepted(max_length) for key, draft in drafts.items()}

        def speed(length: int) -> float:
            gains = (max(accepted[length] - baseline, 0.0) for accepted in expected.values())
            num_tokens = batch_size * (1 + baseline) + sum(gains)
            return num_tokens / self._costs.of(batch_size * (1 + length))

        # Of equal lengths the longest wins, so that a small batch on a GPU needs one graph only.
        lengths = [length for length in reversed(self._lengths) if depth < length <= max_length]
        length = max([*lengths, depth], key=speed)
        cascade_rows = batch_size * (1 + (cascade_size.num_nodes or depth))
        cascade_speed = batch_size * (1 + baseline) / self._costs.of(cascade_rows)
        min_speedup = _MIN_SPEEDUP_WITHOUT_OVERLAP if stalls_overlap else _MIN_SPEEDUP
        if speed(length) < min_speedup * cascade_speed:
            return NO_REQUEST_DRAFTS
        better = {key: draft for key, draft in drafts.items() if expected[key][length] > baseline}
        return RequestDraftPlan(length=length, drafts=better)
