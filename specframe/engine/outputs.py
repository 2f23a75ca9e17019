"""What callers get back from the engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from specframe.core.tools import ToolCall
from specframe.spec_decode.metrics import DraftCounts

FinishReason = Literal["stop", "length", "abort", "error"]
TokenLogprobs = dict[int, float]
PromptLogprobs = list[TokenLogprobs | None]  # nothing predicts the first token, so it has None


@dataclass(kw_only=True)
class Stats:
    steps: int = 0  # target passes that emitted a token, the prefill included
    drafted: int = 0
    accepted: int = 0  # drafts that were emitted


@dataclass(frozen=True, kw_only=True)
class CompletionOutput:
    """One of a prompt's `n` choices."""

    index: int
    text: str  # without the reasoning and the tool calls
    reasoning: str | None
    tool_calls: list[ToolCall]
    token_ids: list[int]  # a closing EOS or stop token included
    finish_reason: FinishReason
    stop_reason: str | int | None  # the stop string or stop id that ended it; None for an EOS
    error: str | None  # the cause, when `finish_reason` is "error"
    logprobs: list[TokenLogprobs] | None
    cumulative_logprob: float | None  # if `logprobs` was asked for
    stats: Stats


@dataclass(frozen=True, kw_only=True)
class Output:
    """A prompt's result. The fields that a choice has too are those of the first."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[TokenLogprobs] | None
    stats: Stats
    error: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    outputs: list[CompletionOutput] = field(default_factory=list)
    # Outputs compare by what was generated, however the prompt was given.
    prompt: str | None = field(default=None, compare=False)
    prompt_token_ids: list[int] = field(default_factory=list, compare=False)
    prompt_logprobs: PromptLogprobs | None = None


def output_of(
    choices: Sequence[CompletionOutput],
    *,
    prompt: str | None,
    prompt_token_ids: list[int],
    prompt_logprobs: PromptLogprobs | None,
) -> Output:
    first = choices[0]
    return Output(
        text=first.text,
        token_ids=first.token_ids,
        finish_reason=first.finish_reason,
        logprobs=first.logprobs,
        stats=first.stats,
        error=first.error,
        reasoning=first.reasoning,
        tool_calls=first.tool_calls,
        outputs=[replace(choice, index=index) for index, choice in enumerate(choices)],
        prompt=prompt,
        prompt_token_ids=prompt_token_ids,
        prompt_logprobs=prompt_logprobs,
    )


@dataclass(frozen=True, kw_only=True)
class Piece:
    """A stream's delta. Text may lag its tokens, while it could still become a stop string."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    output: Output | None  # the whole output, on the last piece
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # each comes whole


@dataclass(frozen=True, kw_only=True)
class EngineStats:
    num_running: int
    num_waiting: int
    num_pages: int
    num_free_pages: int
    num_preemptions: int
    draft_counts: dict[str, DraftCounts]  # by drafter
