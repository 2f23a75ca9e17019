"""Each drafter's acceptance counters."""

from collections.abc import Sequence
from dataclasses import dataclass

from specframe.logs import log
from specframe.spec_decode.cascade_entry import CascadeEntry
from specframe.spec_decode.faults import MALFORMED_TREE, OUTSIDE_VOCABULARY
from specframe.spec_decode.request_drafts import MAX_REQUEST_DRAFTS, SOURCE_NAMES
from specframe.spec_decode.trees import VerifiedTree
from specframe_kernels.decoder.draft_selection import BAD_ID, BAD_PARENT

_FAULTS = {BAD_ID.value: OUTSIDE_VOCABULARY, BAD_PARENT.value: MALFORMED_TREE}
_MIN_DRAFTS_FOR_WARNING = 64
_LOW_ACCEPTANCE_RATE = 0.05


@dataclass(frozen=True, kw_only=True)
class DraftCounts:
    """One drafter's totals since start-up. A draft is one request's proposal in one step."""

    num_drafts: int
    num_draft_tokens: int
    num_accepted_tokens: int
    num_accepted_tokens_per_pos: list[int]


@dataclass(kw_only=True)
class _Counters:
    name: str
    num_accepted_per_pos: list[int]
    num_drafts: int = 0
    num_draft_tokens: int = 0
    num_misses: int = 0  # drafts after which no drafter's first token was accepted


class SpecDecodeStats:
    """Verification hides a broken drafter, so this also warns of invalid or useless drafts."""

    def __init__(self, entries: Sequence[CascadeEntry]) -> None:
        self._entries = entries
        # By drafter index. The drafts that come with requests are listed once there have been any.
        self._counters = {
            entry.index: _Counters(name=entry.name, num_accepted_per_pos=[0] * entry.max_drafts)
            for entry in entries
        }
        self._max_request_drafts = max([MAX_REQUEST_DRAFTS, *(x.max_drafts for x in entries)])
        self._not_warned = [entry for entry in entries if entry.plugin.mode.low_acceptance_causes]

    def record_chain(
        self, *, drafter_index: int, num_drafted: int, num_accepted: int, fault: int
    ) -> None:
        if fault:
            entry = self._entries[drafter_index]
            entry.faults.report(entry.drafter, "draft", _FAULTS[fault])
        if num_drafted:
            if drafter_index not in self._counters:
                self._counters[drafter_index] = _Counters(
                    name=SOURCE_NAMES[drafter_index],
                    num_accepted_per_pos=[0] * self._max_request_drafts,
                )
            counters = self._counters[drafter_index]
            counters.num_drafts += 1
            counters.num_draft_tokens += num_drafted
            counters.num_misses += not num_accepted
            for position in range(num_accepted):
                counters.num_accepted_per_pos[position] += 1

    def record_tree(self, tree: VerifiedTree, num_accepted: int) -> None:
        """Each node counts for one drafter. `num_accepted` ends at a stop."""
        for entry, fault in zip(self._entries, tree.faults, strict=True):
            counters = self._counters[entry.index]
            if fault:
                entry.faults.report(entry.drafter, "draft", _FAULTS[fault])
            if num_nodes := tree.drafters.count(entry.index):
                counters.num_drafts += 1
                counters.num_draft_tokens += num_nodes
                counters.num_misses += not num_accepted
        for position, node in enumerate(tree.accepted[:num_accepted]):
            self._counters[tree.drafters[node]].num_accepted_per_pos[position] += 1

    def warn_of_low_acceptance(self) -> None:
        """Once for each drafter whose first draft token is hardly ever accepted."""
        for entry in list(self._not_warned):
            counters = self._counters[entry.index]
            num_hits = counters.num_accepted_per_pos[0]
            num_drafts = num_hits + counters.num_misses
            is_low = num_hits < _LOW_ACCEPTANCE_RATE * num_drafts
            if is_low and num_drafts >= _MIN_DRAFTS_FOR_WARNING:
                self._not_warned.remove(entry)
                log.warning(
                    "almost no drafts are accepted",
                    mode=entry.name,
                    first_drafts_accepted=f"{num_hits} of {num_drafts}",
                    likely_causes=entry.plugin.mode.low_acceptance_causes,
                )

    def counts(self) -> dict[str, DraftCounts]:
        return {
            counters.name: DraftCounts(
                num_drafts=counters.num_drafts,
                num_draft_tokens=counters.num_draft_tokens,
                num_accepted_tokens=sum(counters.num_accepted_per_pos),
                num_accepted_tokens_per_pos=list(counters.num_accepted_per_pos),
            )
            for counters in self._counters.values()
        }
