"""Rank 0's side: it sends commands to the other ranks, and ends them all if one fails."""

import concurrent.futures
import contextlib
import itertools
import pickle
import signal
import subprocess
import threading
import weakref
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue

from torch.distributed import ProcessGroup

from specframe.core.mapping import Mapping
from specframe.distributed.groups import StoreAddress, serve_store
from specframe.distributed.messages import Command, Drop, Failed, Stop
from specframe.errors import SpecframeError, describe_fault

# A rank's death also breaks the others' collectives. Their errors wait this long for its cause.
_SECONDS_FOR_A_CAUSE = 0.5


class Leader:
    """`links[i]` leads to rank i + 1, and so does `processes[i]` if this process started them."""

    def __init__(
        self, host: str, links: Sequence[Connection], processes: Sequence[subprocess.Popen[bytes]]
    ) -> None:
        self.ended: concurrent.futures.Future[str | None] = concurrent.futures.Future()  # a failure
        self._store = serve_store(host)
        self.store_address = StoreAddress(host, self._store.port)
        self._links = links
        self._processes = processes
        self._groups: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()
        self._replies: SimpleQueue[object] = SimpleQueue()
        self._new_ids = itertools.count()
        self._engine_ids: set[int] = set()
        self._dropped_ids: list[int] = []
        self._turn = threading.RLock()  # engines on the same ranks must not mix their calls
        self._sending = threading.Lock()
        threading.Thread(target=self._watch, name="specframe ranks", daemon=True).start()

    def add_engine(self) -> int:
        engine_id = next(self._new_ids)
        self._engine_ids.add(engine_id)
        return engine_id

    def drop_engine(self, engine_id: int) -> None:
        """The garbage collector calls this at any moment, so followers hear of it later."""
        self._engine_ids.remove(engine_id)
        self._dropped_ids.append(engine_id)
        if self._processes and not self._engine_ids:
            self.end()

    def add_group(self, mapping: Mapping) -> None:
        assert mapping.group is not None
        self._groups.add(mapping.group)

    @contextlib.contextmanager
    def together(self, command: Command) -> Iterator[None]:
        """For work that the followers do too, on `command`. Its failure ends all ranks."""
        with self._turn:
            self.raise_if_ended()
            try:
                while self._dropped_ids:
                    self._send(Drop(self._dropped_ids.pop()))
                self._send(command)
                yield
            except Exception as error:
                concurrent.futures.wait([self.ended], timeout=_SECONDS_FOR_A_CAUSE)
                self.raise_if_ended()
                failure = f"rank 0 failed: {describe_fault(error)}"
                self.end(failure)
                raise SpecframeError(failure) from error
            except BaseException:
                self.end("rank 0 was interrupted")
                raise
            self.raise_if_ended()

    def wait_for_followers(self) -> None:
        """Until each has sent `Done`."""
        for _ in self._links:
            self._replies.get()
            self.raise_if_ended()

    def raise_if_ended(self) -> None:
        if self.ended.done():
            raise SpecframeError(self.ended.result() or "the ranks have ended") from None

    def end(self, failure: str | None = None) -> None:
        """From any thread. The first call decides the failure."""
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self.ended.set_result(failure)
            self._replies.put(None)
            if not self._processes:
                self._send(Stop(failure))
            if failure is not None:
                # NCCL's kernels would wait for ever. An abort frees them, and may then block.
                for group in list(self._groups):
                    threading.Thread(target=group.abort, daemon=True).start()
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()

    def _send(self, message: Command | Stop) -> None:
        data = pickle.dumps(message)
        with self._sending:
            for link in self._links:
                with contextlib.suppress(OSError):  # `_watch` sees that the link has closed
                    link.send_bytes(data)

    def _watch(self) -> None:
        """A follower that has failed waits to be ended, so a closed link is always the cause."""
        failure = None
        while ready := wait(self._links, None if failure is None else _SECONDS_FOR_A_CAUSE / 5):
            for rank, link in enumerate(self._links, 1):
                if link not in ready:
                    continue
                try:
                    message = link.recv()
                except (EOFError, OSError):
                    self.end(f"rank {rank} {self._describe_exit(rank)}")
                    return
                if isinstance(message, Failed):
                    failure = failure or f"rank {rank} failed: {message.cause}"
                else:
                    self._replies.put(message)
        self.end(failure)

    def _describe_exit(self, rank: int) -> str:
        if not self._processes:
            return "has ended, or cannot be reached"
        status = self._processes[rank - 1].wait()
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"
