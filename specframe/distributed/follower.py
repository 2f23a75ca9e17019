"""A follower's side of its link to rank 0. The process ends when rank 0 says so, or has gone."""

import os
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NoReturn

from specframe.distributed.messages import Command, Done, Failed, Stop
from specframe.errors import describe_fault


class Follower:
    def __init__(self, link: Connection, *, says_why_it_ends: bool) -> None:
        self._link = link
        self._says_why_it_ends = says_why_it_ends
        self._commands: SimpleQueue[Command] = SimpleQueue()

    def run(self, obey: Callable[[Command], None]) -> NoReturn:
        # On a thread of its own, since this one may be waiting in a collective.
        threading.Thread(target=self._receive, daemon=True).start()
        try:
            while True:
                obey(self._commands.get())
        except BaseException as error:
            try:
                self._link.send(Failed(describe_fault(error)))
            finally:
                threading.Event().wait()  # to exit would break the others' collectives first
            raise

    def say_done(self) -> None:
        self._link.send(Done())

    def _receive(self) -> None:
        failure: str | None = "rank 0 has ended, or cannot be reached"
        try:
            while not isinstance(message := self._link.recv(), Stop):
                self._commands.put(message)
            failure = message.failure
        finally:
            if failure is not None and self._says_why_it_ends:
                os.write(sys.stderr.fileno(), f"error: {failure}\n".encode())
            os._exit(int(failure is not None))
