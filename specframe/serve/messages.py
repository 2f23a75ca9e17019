"""The messages between the HTTP process and the engine process."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from specframe.core.chat_options import ChatOptions
from specframe.core.tools import ToolCall
from specframe.serve.errors import ApiError


def _new_id() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True, kw_only=True)
class AddRequest:
    """One HTTP request. Each of its choices becomes a request in the engine."""

    prompts: list[Any]  # strings, lists of ids, or conversations
    chat: ChatOptions | None
    sampling_options: dict[str, Any]  # the arguments of `SamplingParams`
    field_names: dict[str, str]  # the body's name for "prompt" or an option, where it differs
    n: int
    stream: bool
    echo: bool = False  # each choice starts with its prompt
    is_echo_only: bool = False  # and has nothing else
    num_prompt_logprobs: int | None = None  # the top n for vLLM's `prompt_logprobs` field
    request_id: str = field(default_factory=_new_id)

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.n


@dataclass(frozen=True, kw_only=True)
class AbortRequest:
    request_id: str


@dataclass(frozen=True, kw_only=True)
class TokenizeRequest:
    prompt: Any  # a string or a conversation
    chat: ChatOptions | None
    add_special_tokens: bool
    with_token_strs: bool
    request_id: str = field(default_factory=_new_id)


@dataclass(frozen=True, kw_only=True)
class DetokenizeRequest:
    token_ids: list[int]
    request_id: str = field(default_factory=_new_id)


TokenizerRequest = TokenizeRequest | DetokenizeRequest


@dataclass(frozen=True, kw_only=True)
class TokenizerReply:
    request_id: str
    result: dict[str, Any] | ApiError  # the response's body, or its refusal


@dataclass(frozen=True, kw_only=True)
class EngineReady:
    model: str
    max_model_len: int
    max_num_seqs: int


@dataclass(frozen=True, kw_only=True)
class EngineDied:
    cause: str


@dataclass(frozen=True, kw_only=True)
class Admission:
    """The first answer to every `AddRequest`."""

    request_id: str
    num_prompt_tokens: int = 0
    refusal: ApiError | None = None


@dataclass(frozen=True, kw_only=True)
class TokenLogprob:
    token: bytes
    logprob: float | None  # a prompt's first token has none
    top: list[tuple[bytes, float]]  # the likeliest first
    is_text: bool  # a special token is left out of the text


# At one position of a prompt, each id's bytes, logprob and rank. The first position has None.
PromptLogprob = dict[int, tuple[bytes, float, int | None]] | None


@dataclass(frozen=True, kw_only=True)
class FinishInfo:
    reason: str
    error: str | None = None
    num_output_tokens: int = 0
    num_cached_tokens: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    has_tool_calls: bool = False


@dataclass(frozen=True, kw_only=True)
class ChoiceDelta:
    request_id: str
    index: int  # of the choice
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    num_tokens: int
    logprobs: list[TokenLogprob] | None
    finish: FinishInfo | None
    prompt_logprobs: list[PromptLogprob] | None = None  # in a choice's first delta


@dataclass(frozen=True, kw_only=True)
class StatsSnapshot:
    """`EngineStats` as plain data, so that the HTTP process need not import the engine."""

    num_running: int = 0
    num_waiting: int = 0
    num_pages: int = 0
    num_free_pages: int = 0
    num_preemptions: int = 0
    num_generated_tokens: int = 0
    draft_counts: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class EngineUpdate:
    events: Sequence[Admission | ChoiceDelta]
    stats: StatsSnapshot
