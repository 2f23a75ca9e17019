"""Responses in OpenAI's format, whole and streamed."""

import hashlib
import json
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any

from specframe.core.tools import ToolCall
from specframe.serve.engine_client import RequestStream
from specframe.serve.errors import ApiError
from specframe.serve.messages import ChoiceDelta, FinishInfo, PromptLogprob, TokenLogprob
from specframe.serve.protocol import StreamOptions

Json = dict[str, Any]

_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class ResponseBuilder(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, stream: RequestStream, model: str) -> None:
        self._stream = stream
        self._num_choices = stream.request.num_choices
        self._finished: dict[int, FinishInfo] = {}  # by choice
        self._header = {
            "id": self.id_prefix + stream.request.request_id,
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> Json:
        by_choice: list[list[ChoiceDelta]] = [[] for _ in range(self._num_choices)]
        async for deltas in self._deltas():
            for delta in deltas:
                by_choice[delta.index].append(delta)
        return self._header | {
            "object": self.whole_object,
            "choices": [self._choice(_join(deltas), is_chunk=False) for deltas in by_choice],
            "usage": self._usage(),
        }

    async def events(self, options: StreamOptions) -> AsyncIterator[str]:
        """Server-sent events. After the first byte, an error can only be an event too."""
        header = self._header | {"object": self.chunk_object}
        if options.include_usage:
            header["usage"] = None
        num_output_tokens = 0
        closing = ""
        try:
            async for deltas in self._deltas():
                events = []
                for delta in deltas:
                    chunk = header | {"choices": [self._choice(delta, is_chunk=True)]}
                    num_output_tokens += delta.num_tokens
                    if options.continuous_usage_stats:
                        chunk["usage"] = self._token_counts(num_output_tokens)
                    events.append(_event(chunk))
                yield "".join(events)
            if options.include_usage:
                closing = _event(header | {"choices": [], "usage": self._usage()})
        except ApiError as error:
            closing = _event(error.body)
        yield closing + "data: [DONE]\n\n"

    @abstractmethod
    def _content(self, delta: ChoiceDelta, is_chunk: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, entries: Sequence[TokenLogprob]) -> Json: ...

    def _choice(self, delta: ChoiceDelta, is_chunk: bool) -> Json:
        entries = delta.logprobs
        choice = {
            "index": delta.index,
            **self._content(delta, is_chunk),
            "logprobs": None if entries is None else self._logprobs(delta.index, entries),
            "finish_reason": delta.finish and _finish_reason(delta.finish),
        }
        if delta.prompt_logprobs is not None:
            choice["prompt_logprobs"] = list(map(_prompt_logprob, delta.prompt_logprobs))
        return choice

    async def _deltas(self) -> AsyncIterator[list[ChoiceDelta]]:
        while len(self._finished) < self._num_choices:
            deltas = await self._stream.next_deltas()
            for delta in deltas:
                if delta.finish is not None:
                    if delta.finish.error:
                        raise ApiError(400, delta.finish.error, code="generation_failed")
                    self._finished[delta.index] = delta.finish
            yield deltas

    def _token_counts(self, num_output_tokens: int) -> Json:
        num_prompt_tokens = self._stream.num_prompt_tokens
        return {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": num_output_tokens,
            "total_tokens": num_prompt_tokens + num_output_tokens,
        }

    def _usage(self) -> Json:
        finished = self._finished.values()
        num_output_tokens = sum(choice.num_output_tokens for choice in finished)
        num_drafted = sum(choice.num_draft_tokens for choice in finished)
        num_accepted = sum(choice.num_accepted_tokens for choice in finished)
        first_choices = range(0, self._num_choices, self._stream.request.n)
        num_cached = sum(self._finished[index].num_cached_tokens for index in first_choices)
        return self._token_counts(num_output_tokens) | {
            "prompt_tokens_details": {"cached_tokens": num_cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": num_accepted,
                "rejected_prediction_tokens": num_drafted - num_accepted,
            },
        }


class ChatResponseBuilder(ResponseBuilder):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, stream: RequestStream, model: str) -> None:
        super().__init__(stream, model)
        self._num_calls: dict[int, int] = {}  # by choice, once it has started

    async def whole(self) -> Json:
        body = await super().whole()
        for choice in body["choices"]:  # a chat has one prompt, so vLLM gives them once
            if "prompt_logprobs" in choice:
                body["prompt_logprobs"] = choice.pop("prompt_logprobs")
        return body

    def _content(self, delta: ChoiceDelta, is_chunk: bool) -> Json:
        message: Json = {} if delta.index in self._num_calls else {"role": "assistant"}
        first_index = self._num_calls.get(delta.index, 0)
        self._num_calls[delta.index] = first_index + len(delta.tool_calls)
        calls = [self._tool_call(call) for call in delta.tool_calls]
        if is_chunk:
            calls = [{"index": index} | call for index, call in enumerate(calls, first_index)]
        message["content"] = delta.text if delta.text or is_chunk or not calls else None
        if delta.reasoning or not is_chunk:  # under vLLM's name and under SGLang's
            message["reasoning"] = delta.reasoning or None
            message["reasoning_content"] = delta.reasoning or None
        if calls:
            message["tool_calls"] = calls
        return {"delta" if is_chunk else "message": message}

    def _tool_call(self, call: ToolCall) -> Json:
        """The engine gives equal requests equal ids, and clients rely on OpenAI's being unique."""
        digest = hashlib.sha256(f"{self._header['id']} {call['id']}".encode()).hexdigest()
        return {**call, "id": f"call_{digest[:24]}"}

    def _logprobs(self, index: int, entries: Sequence[TokenLogprob]) -> Json:
        def item(token: bytes, logprob: float | None) -> Json:
            return {"token": _text(token), "logprob": _finite(logprob), "bytes": list(token)}

        content = [
            item(entry.token, entry.logprob) | {"top_logprobs": [item(*top) for top in entry.top]}
            for entry in entries
        ]
        return {"content": content}


class CompletionResponseBuilder(ResponseBuilder):
    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, stream: RequestStream, model: str) -> None:
        super().__init__(stream, model)
        self._num_characters: Counter[int] = Counter()  # by choice

    def _content(self, delta: ChoiceDelta, is_chunk: bool) -> Json:
        return {"text": delta.text}

    def _logprobs(self, index: int, entries: Sequence[TokenLogprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._num_characters[index])
            if entry.is_text:  # a character is counted at its first byte
                self._num_characters[index] += sum(byte & 0xC0 != 0x80 for byte in entry.token)
        return {
            "tokens": [_text(entry.token) for entry in entries],
            "token_logprobs": [_finite(entry.logprob) for entry in entries],
            "top_logprobs": [_top_by_text(entry) for entry in entries],
            "text_offset": offsets,
        }


def _prompt_logprob(by_id: PromptLogprob) -> Json | None:
    if by_id is None:
        return None
    return {
        str(token_id): {"logprob": _finite(logprob), "rank": rank, "decoded_token": _text(token)}
        for token_id, (token, logprob, rank) in by_id.items()
    }


def _top_by_text(entry: TokenLogprob) -> Json | None:
    """Several ids can have one text, such as `A` and `<0x41>`. It gets the likeliest's value."""
    if entry.logprob is None:
        return None
    top: Json = {}
    for token, logprob in [*entry.top, (entry.token, entry.logprob)]:
        top.setdefault(_text(token), _finite(logprob))
    return top


def _join(deltas: Sequence[ChoiceDelta]) -> ChoiceDelta:
    last = deltas[-1]
    logprobs = [entry for delta in deltas for entry in delta.logprobs or ()]
    return replace(
        last,
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=[call for delta in deltas for call in delta.tool_calls],
        logprobs=None if last.logprobs is None else logprobs,
        prompt_logprobs=deltas[0].prompt_logprobs,
    )


def _finish_reason(finish: FinishInfo) -> str:
    return "tool_calls" if finish.has_tool_calls and finish.reason == "stop" else finish.reason


def _event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"


def _text(token: bytes) -> str:
    return token.decode(errors="backslashreplace")


def _finite(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > _MIN_LOGPROB else _MIN_LOGPROB
