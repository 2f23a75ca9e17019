"""What the scheduler hands to the model runner: plain ids, slots, pages and counts."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True, kw_only=True)
class AdmittedRequest:
    """A new request, or one that resumes after preemption."""

    request_id: int
    slot: int
    pages: list[int]
    token_ids: list[int]
    prompt_len: int
    max_len: int
    snapshot: int | None = None  # the entry that its recurrent state starts from


@dataclass(frozen=True, kw_only=True)
class PrefillChunk:
    request_id: int
    slot: int
    start: int  # the position of its first token
    token_ids: list[int]
    is_first: bool
    is_last: bool  # so a token is sampled from its last row
    scored: range = range(0)  # those of its positions that need logits for prompt logprobs
    num_top_logprobs: int = 0


class PreemptedRequest(NamedTuple):
    request_id: int
    slot: int


class NewPage(NamedTuple):
    """A page table entry for a request that was admitted earlier."""

    slot: int
    column: int
    page: int


class NewSnapshot(NamedTuple):
    """Where a slot's recurrent state is to be copied at the end of a page. Entry 0 cancels that."""

    slot: int
    column: int
    entry: int


@dataclass(kw_only=True)
class SchedulerOutput:
    num_drafts: int  # the most draft tokens for each decoding request, or its tree's depth
    num_nodes: int = 0  # the most nodes of each tree, or 0 for chains
    decode_ids: list[int] = field(default_factory=list)
    decode_slots: list[int] = field(default_factory=list)
    prefills: list[PrefillChunk] = field(default_factory=list)  # those with `is_last` come first
    admitted: list[AdmittedRequest] = field(default_factory=list)
    preempted: list[PreemptedRequest] = field(default_factory=list)
    new_pages: list[NewPage] = field(default_factory=list)
    new_snapshots: list[NewSnapshot] = field(default_factory=list)
    running_slots: list[int] = field(default_factory=list)  # scheduled in this step or not

    @property
    def query_len(self) -> int:
        """The most rows of each decoding request."""
        return 1 + (self.num_nodes or self.num_drafts)

    @property
    def sampled_ids(self) -> list[int]:
        """The requests that get tokens from this step, in the order of their results."""
        return self.decode_ids + [chunk.request_id for chunk in self.prefills if chunk.is_last]

    @property
    def sampled_slots(self) -> list[int]:
        return self.decode_slots + [chunk.slot for chunk in self.prefills if chunk.is_last]
