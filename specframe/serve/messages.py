"""What the HTTP process and the engine's process tell each other, over a private socket pair."""

import pickle
import struct
from typing import Any, NamedTuple

HEADER = struct.Struct("!I")


def frame(message: object) -> bytes:
    body = pickle.dumps(message)
    return HEADER.pack(len(body)) + body


class Submit(NamedTuple):
    job: int
    prompts: list[Any]  # strings, lists of ids, or conversations
    is_chat: bool
    options: dict[str, Any]  # of `SamplingParams`
    n: int
    streams: bool


class Abort(NamedTuple):
    job: int


class Ready(NamedTuple):
    model: str
    max_model_len: int
    max_num_seqs: int


class Died(NamedTuple):
    cause: str


class Admission(NamedTuple):
    """The first answer to every `Submit`."""

    job: int
    prompt_tokens: int
    refusal: str | None


class TokenScore(NamedTuple):
    token: bytes
    logprob: float
    top: list[tuple[bytes, float]]
    is_text: bool  # a special token is left out of the text


class Ending(NamedTuple):
    reason: str
    error: str | None
    tokens: int
    cached_tokens: int
    drafted: int
    accepted: int


class Delta(NamedTuple):
    job: int
    choice: int
    text: str
    scores: list[TokenScore] | None
    ending: Ending | None


class Gauges(NamedTuple):
    running: int = 0
    waiting: int = 0
    pages: int = 0
    free_pages: int = 0
    preemptions: int = 0
    drafters: tuple[tuple[str, dict[str, Any]], ...] = ()  # each one's `DraftCounts`


class Update(NamedTuple):
    events: list[Admission | Delta]
    gauges: Gauges
