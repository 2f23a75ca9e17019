"""The engine process. It ends when the HTTP process closes their connection, or dies.

One thread receives messages, one tokenizes prompts and compiles grammars, and the main thread steps
the engine. So running requests go on while a long prompt is prepared.
"""

import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from specframe.config.settings import load_settings
from specframe.core.garbage import freeze_gc
from specframe.core.sampling_params import SamplingParams
from specframe.engine.engine import Engine
from specframe.engine.loop import EngineLoop
from specframe.engine.request import EngineRequest
from specframe.engine.start import start_engine
from specframe.engine.warm_up import warm_up
from specframe.errors import SpecframeError, first_line
from specframe.logs import log, log_to_stderr
from specframe.serve import tokenizer_service
from specframe.serve.choice import Choice
from specframe.serve.errors import api_error_for
from specframe.serve.logprobs import LogprobsDecoder
from specframe.serve.messages import (
    AbortRequest,
    AddRequest,
    Admission,
    ChoiceDelta,
    EngineDied,
    EngineReady,
    EngineUpdate,
    StatsSnapshot,
    TokenizerReply,
    TokenizerRequest,
)
from specframe.serve.options import MAX_PROMPT_LOGPROB_VALUES, MAX_TOP_LOGPROBS
from specframe.spec_decode.resolve import resolve_cascade

# A chunk costs both processes some 50 microseconds, so under load it carries several steps.
_SECONDS_BETWEEN_CHUNKS_PER_REQUEST = 0.0004
_MAX_SECONDS_BETWEEN_CHUNKS = 0.02
_MAX_SECONDS_BEFORE_A_PREFILL = 0.005  # whose step may add 30 ms to the wait
_SECONDS_BETWEEN_STATS = 0.1


@dataclass(frozen=True, kw_only=True)
class _PreparedRequest:
    admission: Admission
    choices: list[Choice]


_Received = AddRequest | AbortRequest | TokenizerRequest
_Ready = _PreparedRequest | AbortRequest | TokenizerReply | EngineDied
_Inbox = SimpleQueue[_Ready]


class _EngineServer:
    def __init__(self, engine: Engine, connection: Connection, inbox: _Inbox) -> None:
        self._engine = engine
        self._loop = EngineLoop(engine)
        self._connection = connection
        self._inbox = inbox
        self._logprobs = LogprobsDecoder(engine.input_processor.checkpoint)
        self._choices: dict[EngineRequest, Choice] = {}  # all that are unfinished
        self._choices_by_request: dict[str, set[EngineRequest]] = {}
        self._buffered: set[EngineRequest] = set()  # streams with tokens that are not yet sent
        self._num_generated_tokens = 0
        self._last_flush_time = 0.0
        self._last_step_time = 0.0
        self._last_update_time = 0.0

    def prepare_forever(self, received: SimpleQueue[_Received]) -> None:
        while True:
            message = received.get()
            if isinstance(message, AddRequest):
                self._inbox.put(self._prepare(message))
            elif isinstance(message, AbortRequest):
                self._inbox.put(message)
            else:
                self._inbox.put(tokenizer_service.answer(self._engine.input_processor, message))

    def step_forever(self) -> None:
        self._send([])
        while True:
            self._handle(self._inbox.get())
            for updated in self._loop:
                self._count_tokens(updated)
                deltas = list(self._due_deltas(updated))
                if deltas or time.monotonic() - self._last_update_time > _SECONDS_BETWEEN_STATS:
                    self._send(deltas)
                while not self._inbox.empty():
                    self._handle(self._inbox.get())

    def _prepare(self, message: AddRequest) -> _PreparedRequest:
        try:
            requests = self._build_requests(message)
        except Exception as error:
            refusal = api_error_for(error, message.field_names)
            admission = Admission(request_id=message.request_id, refusal=refusal)
            return _PreparedRequest(admission=admission, choices=[])
        admission = Admission(
            request_id=message.request_id,
            num_prompt_tokens=sum(request.prompt_len for request in requests[:: message.n]),
        )
        choices = [
            Choice(
                source=message,
                index=index,
                request=request,
                processor=self._engine.input_processor,
                decoder=self._logprobs,
            )
            for index, request in enumerate(requests)
        ]
        return _PreparedRequest(admission=admission, choices=choices)

    def _build_requests(self, message: AddRequest) -> list[EngineRequest]:
        params = SamplingParams(**message.sampling_options)
        requests = []
        for prompt in message.prompts:
            requests += self._engine.input_processor.process_choices(prompt, params, message.chat)
        num_values = sum(len(x.unscored) * (1 + x.num_prompt_logprobs) for x in requests)
        if num_values > MAX_PROMPT_LOGPROB_VALUES:
            raise SpecframeError(
                f"the prompts have {num_values} logprobs; the most is {MAX_PROMPT_LOGPROB_VALUES}",
                param="prompt_logprobs",
            )
        return requests

    def _handle(self, message: _Ready) -> None:
        if isinstance(message, EngineDied):
            raise SpecframeError(message.cause)
        if isinstance(message, TokenizerReply):  # only this thread writes to the connection
            self._connection.send(message)
            return
        if isinstance(message, AbortRequest):
            deltas: list[ChoiceDelta] = []
            for request in list(self._choices_by_request.get(message.request_id, ())):
                self._loop.abort(request)
                deltas += self._take_delta(request)
            self._send(deltas)
            return
        request_id = message.admission.request_id
        for choice in message.choices:
            self._choices[choice.request] = choice
            self._choices_by_request.setdefault(request_id, set()).add(choice.request)
            self._loop.add(choice.request)
        self._send([message.admission])

    def _count_tokens(self, updated: list[EngineRequest]) -> None:
        """In every step, like the drafts, so that the counters agree at any moment."""
        for request in updated:
            choice = self._choices[request]
            self._num_generated_tokens += request.num_output_tokens - choice.num_counted_tokens
            choice.num_counted_tokens = request.num_output_tokens

    def _due_deltas(self, updated: list[EngineRequest]) -> Iterator[ChoiceDelta]:
        """First and last tokens are sent at once, and the rest of a stream at intervals."""
        for request in updated:
            choice = self._choices[request]
            if request.is_finished or not choice.has_sent_tokens:
                yield from self._take_delta(request)
            elif choice.source.stream:
                self._buffered.add(request)
        now = time.monotonic()
        longest = _MAX_SECONDS_BETWEEN_CHUNKS
        if not self._inbox.empty():
            longest = _MAX_SECONDS_BEFORE_A_PREFILL
        interval = min(_SECONDS_BETWEEN_CHUNKS_PER_REQUEST * len(updated), longest)
        next_step_end = now + (now - self._last_step_time)  # if it takes as long as this one
        self._last_step_time = now
        if next_step_end - self._last_flush_time >= interval:
            self._last_flush_time = now
            while self._buffered:
                yield from self._take_delta(self._buffered.pop())

    def _take_delta(self, request: EngineRequest) -> Iterator[ChoiceDelta]:
        """Yields nothing if the request has no new output."""
        if (delta := self._choices[request].take_delta()) is not None:
            if delta.finish is not None:
                self._forget(request)
            yield delta

    def _forget(self, request: EngineRequest) -> None:
        request_id = self._choices.pop(request).source.request_id
        self._buffered.discard(request)
        self._choices_by_request[request_id].remove(request)
        if not self._choices_by_request[request_id]:
            del self._choices_by_request[request_id]

    def _send(self, events: Sequence[Admission | ChoiceDelta]) -> None:
        stats = self._engine.stats()
        snapshot = StatsSnapshot(
            num_running=stats.num_running,
            num_waiting=stats.num_waiting,
            num_pages=stats.num_pages,
            num_free_pages=stats.num_free_pages,
            num_preemptions=stats.num_preemptions,
            num_generated_tokens=self._num_generated_tokens,
            draft_counts={drafter: vars(counts) for drafter, counts in stats.draft_counts.items()},
        )
        self._connection.send(EngineUpdate(events=events, stats=snapshot))
        self._last_update_time = time.monotonic()


def _receive_forever(connection: Connection, received: SimpleQueue[Any], inbox: _Inbox) -> None:
    try:
        while True:
            message = connection.recv()
            received.put(message)
            if isinstance(message, AbortRequest):  # at once too, in case its request is running
                inbox.put(message)
    finally:
        os._exit(0)


def main(connection: Connection) -> None:
    # A signal to the whole group must leave the engine running, so that requests can drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    log_to_stderr()
    received: SimpleQueue[Any] = SimpleQueue()
    inbox = _Inbox()
    threading.Thread(
        target=_receive_forever, args=(connection, received, inbox), daemon=True
    ).start()
    try:
        config_path, arguments = received.get()
        settings = load_settings(config_path, arguments)
        engine = start_engine(settings.engine, resolve_cascade(settings, None))
        engine.input_processor.checkpoint.require_tokenizer("serving")
        warm_up(engine, max_logprobs=MAX_TOP_LOGPROBS)
        server = _EngineServer(engine, connection, inbox)
        engine.on_rank_failure(lambda cause: inbox.put(EngineDied(cause=cause)))  # when idle too
        gc.collect()
        freeze_gc()
        threading.Thread(target=server.prepare_forever, args=(received,), daemon=True).start()
        ready = EngineReady(
            model=settings.engine.model,
            max_model_len=engine.input_processor.max_model_len,
            max_num_seqs=engine.max_num_seqs,
        )
        connection.send(ready)
        server.step_forever()
    except Exception as error:
        if not isinstance(error, SpecframeError):
            log.exception("the engine failed")
        connection.send(EngineDied(cause=first_line(error)))


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
