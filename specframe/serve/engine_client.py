"""The HTTP process's end of the engine."""

import asyncio
import contextlib
import itertools
import pickle
import socket
import subprocess
import sys
import time
from typing import Any

from specframe.errors import SpecframeError
from specframe.logs import log
from specframe.serve import messages
from specframe.serve.errors import ApiError
from specframe.serve.messages import Abort, Admission, Delta, Died, Ready, Submit
from specframe.serve.metrics import Metrics
from specframe.serve.options import ServeOptions


class Job:
    """One HTTP request's choices, as their text arrives."""

    def __init__(self, order: Submit) -> None:
        self.order, self.prompt_tokens = order, 0
        self.open_choices = len(order.prompts) * order.n
        self.arrival = time.monotonic()
        self.first_token_times: dict[int, float] = {}
        self.events: asyncio.Queue[Admission | Delta | ApiError] = asyncio.Queue()

    async def admitted(self) -> None:
        """Raises if the engine refuses it."""
        admission = await self._next()
        if admission.refusal is not None:
            code = "context_length_exceeded" if "max_model_len" in admission.refusal else None
            raise ApiError(400, admission.refusal, code=code)

    async def next_deltas(self) -> list[Delta]:
        """All that have arrived, and at least one."""
        return [await self._next() for _ in range(max(self.events.qsize(), 1))]

    async def _next(self) -> Any:
        event = await self.events.get()
        if isinstance(event, ApiError):
            raise event
        return event


class EngineClient:
    def __init__(self, options: ServeOptions) -> None:
        self.metrics = Metrics()
        self.death: str | None = None  # its cause
        self._options, self._ids = options, itertools.count()
        self._jobs: dict[int, Job] = {}
        self._open_choices = 0

    async def start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            # -P: a folder in the working directory must not stand in for a package.
            command = [sys.executable, "-P", "-m", "specframe.serve.engine_process"]
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno())], pass_fds=[theirs.fileno()]
            )
        self._reader, self._writer = await asyncio.open_connection(sock=ours)
        self._writer.write(messages.frame((self._options.config, self._options.arguments)))
        first = await self._receive()
        if isinstance(first, Died):
            raise SpecframeError(first.cause)
        self.ready: Ready = first
        self._listener = asyncio.create_task(self._listen())

    def stop(self) -> None:
        self.death = self.death or "the server is shutting down"
        self._process.kill()
        self._process.wait()

    def submit(self, order: Submit) -> Job:
        """Pair it with `release`."""
        if self.death is not None:
            raise ApiError(503, f"the engine has stopped: {self.death}")
        job = Job(order._replace(job=next(self._ids)))
        capacity = self.ready.max_num_seqs + self._options.max_queue
        if job.open_choices > capacity:
            raise ApiError(400, f"this server holds at most {capacity} choices at once", "n")
        if self._open_choices + job.open_choices > capacity:
            raise ApiError(429, "the queue is full; try again shortly", code="queue_full")
        self._open_choices += job.open_choices
        self._jobs[job.order.job] = job
        self._writer.write(messages.frame(job.order))
        return job

    def release(self, job: Job) -> None:
        """Whatever of it is still running is aborted, which frees its pages."""
        del self._jobs[job.order.job]
        self._open_choices -= job.open_choices
        if job.open_choices and self.death is None:
            self._writer.write(messages.frame(Abort(job.order.job)))
            if job.prompt_tokens:
                self.metrics.finished.labels("abort").inc(job.open_choices)

    def fail_open_jobs(self, error: ApiError) -> None:
        for job in self._jobs.values():
            job.events.put_nowait(error)

    async def _listen(self) -> None:
        while not isinstance(update := await self._receive(), Died):
            self.metrics.gauges = update.gauges
            for event in update.events:
                if job := self._jobs.get(event.job):
                    self._account(job, event)
                    job.events.put_nowait(event)
        if self.death is None:
            self.death = update.cause
            log.error("the engine has stopped", cause=update.cause)
        self.fail_open_jobs(ApiError(500, f"the engine has stopped: {self.death}"))

    def _account(self, job: Job, event: Admission | Delta) -> None:
        if isinstance(event, Admission):
            job.prompt_tokens = event.prompt_tokens
            self.metrics.prompt_tokens.inc(event.prompt_tokens)
            return
        now = time.monotonic()
        if event.choice not in job.first_token_times:
            job.first_token_times[event.choice] = now
            self.metrics.time_to_first_token.observe(now - job.arrival)
        if event.ending is not None:
            job.open_choices -= 1
            self._open_choices -= 1
            decoding = now - job.first_token_times[event.choice]
            self.metrics.record_ending(event.ending, now - job.arrival, decoding)

    async def _receive(self) -> Any:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            header = await self._reader.readexactly(messages.HEADER.size)
            return pickle.loads(await self._reader.readexactly(*messages.HEADER.unpack(header)))
        return Died("its process ended")
