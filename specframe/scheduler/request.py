"""The scheduler's record of a request, and of the slot and pages that it holds."""

from dataclasses import dataclass, field


@dataclass(eq=False, kw_only=True)
class Request:
    id: int
    token_ids: list[int]  # the prompt, then the output as far as it has reached the CPU
    prompt_len: int
    max_len: int  # the length at which it must end
    page_hashes: list[bytes] = field(default_factory=list)  # its keys in the prefix cache
    answer_snapshot: bytes = b""  # the key of the latest snapshot within its output
    num_cached_tokens: int = 0  # how much of the prompt the prefix cache supplied
    # For prompt logprobs: the positions whose logits have not yet been read, and the top n of each.
    unscored: range = range(0)
    num_prompt_logprobs: int = 0

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.prompt_len


@dataclass(eq=False, kw_only=True)
class Allocation:
    """A running request's slot and KV pages, from admission until it ends or is preempted."""

    request: Request
    slot: int  # its row in every per-request device tensor
    pages: list[int]
    prefill_len: int  # the request's length at admission
    num_cached: int  # how much of that the prefix cache supplied
    num_prefilled: int  # how much of that is cached or has been scheduled
    # By page column, the entries that are to hold snapshots of its recurrent state.
    snapshots: dict[int, int] = field(default_factory=dict)
    # With overlap scheduling, steps that are still on the device may lengthen the request.
    steps_in_flight: int = 0
    drafts_in_flight: int = 0

    @property
    def is_prefilling(self) -> bool:
        return self.num_prefilled < self.prefill_len
