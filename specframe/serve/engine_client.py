"""The HTTP process's client for the engine process."""

import asyncio
import contextlib
import multiprocessing
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NoReturn

from specframe.errors import SpecframeError
from specframe.logs import log
from specframe.serve.errors import ApiError
from specframe.serve.messages import (
    AbortRequest,
    AddRequest,
    Admission,
    ChoiceDelta,
    EngineDied,
    EngineReady,
    FinishInfo,
    TokenizerReply,
    TokenizerRequest,
)
from specframe.serve.metrics import Metrics
from specframe.serve.options import ServeOptions

_SHUT_DOWN = "the server shut down before this request was finished"


class RequestStream:
    """One HTTP request's output, as it arrives from the engine."""

    def __init__(self, request: AddRequest) -> None:
        self.request = request
        self.num_prompt_tokens = 0
        self.unfinished = set(range(request.num_choices))
        self.is_open = True  # whether the HTTP request still waits for it
        self.arrival_time = time.monotonic()
        self.first_token_times: dict[int, float] = {}  # by choice
        self.events: asyncio.Queue[Admission | ChoiceDelta | ApiError] = asyncio.Queue()

    async def admitted(self) -> None:
        """Raises if the engine refuses the request."""
        admission = await self._next()
        if admission.refusal is not None:
            raise admission.refusal

    async def next_deltas(self) -> list[ChoiceDelta]:
        """All that have arrived, and at least one."""
        return [await self._next() for _ in range(max(self.events.qsize(), 1))]

    async def _next(self) -> Any:
        event = await self.events.get()
        if isinstance(event, ApiError):
            raise event
        return event


class EngineClient:
    """The connection blocks, so one thread sends and another receives, never the event loop."""

    def __init__(self, options: ServeOptions) -> None:
        self.metrics = Metrics()
        self.cause_of_death: str | None = None
        self._options = options
        # A stream stays here until the engine has ended all its choices, so that each is counted.
        self._streams: dict[str, RequestStream] = {}
        self._num_open_choices = 0
        self._tokenizer_replies: dict[str, asyncio.Queue[dict[str, Any] | ApiError]] = {}
        self._shutdown = asyncio.Event()
        self._sender = ThreadPoolExecutor(max_workers=1)
        self._received: asyncio.Queue[Any] = asyncio.Queue()

    async def start(self) -> None:
        self._connection, engine_end = multiprocessing.Pipe()
        with engine_end:
            # -P: a folder in the working directory must not stand in for a package.
            command = [sys.executable, "-P", "-m", "specframe.serve.engine_process"]
            self._process = subprocess.Popen(
                [*command, str(engine_end.fileno())], pass_fds=[engine_end.fileno()]
            )
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._receive_forever, args=(loop,), daemon=True).start()
        self._send((self._options.config, self._options.arguments))
        first = await self._received.get()
        if isinstance(first, EngineDied):
            raise SpecframeError(first.cause)
        self.ready: EngineReady = first
        self._dispatcher = asyncio.create_task(self._dispatch_updates())

    def stop(self) -> None:
        self.cause_of_death = self.cause_of_death or "the server is shutting down"
        self._process.kill()
        self._process.wait()

    @contextlib.contextmanager
    def submit(self, request: AddRequest) -> Iterator[RequestStream]:
        """Leaving the block aborts whichever choices are unfinished, which frees their pages."""
        self._check_room(request.num_choices)
        self._send(request)
        stream = RequestStream(request)
        self._streams[request.request_id] = stream
        self._num_open_choices += request.num_choices
        try:
            yield stream
        finally:
            stream.is_open = False
            self._num_open_choices -= len(stream.unfinished)
            if stream.unfinished:
                self._send(AbortRequest(request_id=request.request_id))

    async def ask_tokenizer(self, request: TokenizerRequest) -> dict[str, Any]:
        """The response's body. Until it comes, the request takes one place in the queue."""
        self._check_room(1)
        reply = self._tokenizer_replies.setdefault(request.request_id, asyncio.Queue())
        self._send(request)
        result = await reply.get()
        if isinstance(result, ApiError):
            raise result
        return result

    def shut_down(self) -> None:
        """Give every open request a 503, and all later ones."""
        self._shutdown.set()
        self._fail_streams(ApiError(503, _SHUT_DOWN))

    async def raise_at_shutdown(self) -> NoReturn:
        await self._shutdown.wait()
        raise ApiError(503, _SHUT_DOWN)

    def _check_room(self, num_choices: int) -> None:
        if self.cause_of_death is not None:
            raise ApiError(503, f"the engine has stopped: {self.cause_of_death}")
        if self._shutdown.is_set():
            raise ApiError(503, _SHUT_DOWN)
        capacity = self.ready.max_num_seqs + self._options.max_queue
        if num_choices > capacity:
            raise ApiError(400, f"this server holds at most {capacity} choices at once", "n")
        if self._num_open_choices + len(self._tokenizer_replies) + num_choices > capacity:
            raise ApiError(429, "the queue is full; try again shortly", code="queue_full")

    def _fail_streams(self, error: ApiError) -> None:
        for reply in self._tokenizer_replies.values():
            reply.put_nowait(error)
        for stream in self._streams.values():
            stream.events.put_nowait(error)

    def _send(self, message: object) -> None:
        # A failed write needs no handling: the receiver then sees the connection end.
        self._sender.submit(self._connection.send_bytes, pickle.dumps(message))

    def _receive_forever(self, loop: asyncio.AbstractEventLoop) -> None:
        message = None
        while not isinstance(message, EngineDied):
            try:
                message = self._connection.recv()
            except (EOFError, OSError):
                message = EngineDied(cause="its process ended")
            with contextlib.suppress(RuntimeError):  # the loop closes first at shutdown
                loop.call_soon_threadsafe(self._received.put_nowait, message)

    async def _dispatch_updates(self) -> None:
        while not isinstance(update := await self._received.get(), EngineDied):
            if isinstance(update, TokenizerReply):
                self._tokenizer_replies.pop(update.request_id).put_nowait(update.result)
                continue
            self.metrics.stats = update.stats
            for event in update.events:
                stream = self._streams[event.request_id]
                if isinstance(event, Admission):
                    self._record_admission(stream, event)
                else:
                    self._record_delta(stream, event)
                stream.events.put_nowait(event)
                if not stream.unfinished:
                    del self._streams[event.request_id]
        if self.cause_of_death is None:
            self.cause_of_death = update.cause
            log.error("the engine has stopped", cause=update.cause)
        self._fail_streams(ApiError(500, f"the engine has stopped: {self.cause_of_death}"))
        self._record_death()

    def _record_admission(self, stream: RequestStream, admission: Admission) -> None:
        stream.num_prompt_tokens = admission.num_prompt_tokens
        self.metrics.record_admission(admission.num_prompt_tokens)
        if admission.refusal is not None:
            self._close_choices(stream, set(stream.unfinished))

    def _record_delta(self, stream: RequestStream, delta: ChoiceDelta) -> None:
        has_tokens = delta.finish is None or delta.finish.num_output_tokens > 0
        if has_tokens and delta.index not in stream.first_token_times:
            now = time.monotonic()
            stream.first_token_times[delta.index] = now
            self.metrics.record_first_token(now - stream.arrival_time)
        if delta.finish is not None:
            self._record_finish(stream, delta.index, delta.finish)

    def _record_finish(self, stream: RequestStream, index: int, finish: FinishInfo) -> None:
        now = time.monotonic()
        self._close_choices(stream, {index})
        self.metrics.record_finish(
            finish,
            is_first_choice=index % stream.request.n == 0,
            seconds=now - stream.arrival_time,
            decode_seconds=now - stream.first_token_times.get(index, now),
        )

    def _record_death(self) -> None:
        """The choices that the engine held have ended with an error."""
        for stream in self._streams.values():
            if stream.num_prompt_tokens:
                for index in list(stream.unfinished):
                    self._record_finish(stream, index, FinishInfo(reason="error"))
        stats = self.metrics.stats
        self.metrics.stats = replace(
            stats, num_running=0, num_waiting=0, num_free_pages=stats.num_pages
        )

    def _close_choices(self, stream: RequestStream, indices: set[int]) -> None:
        stream.unfinished -= indices
        if stream.is_open:
            self._num_open_choices -= len(indices)
