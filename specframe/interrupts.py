"""When work may be interrupted: by Ctrl-C, or by the failure of another rank."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_check: ContextVar[Callable[[], None]] = ContextVar("check", default=lambda: None)


class _DeferringHandler:
    def __init__(self) -> None:
        self.is_allowed = False
        self.is_pending = False

    def __call__(self, *_: object) -> None:
        if self.is_allowed:
            self.is_allowed = False
            raise KeyboardInterrupt
        self.is_pending = True


@contextmanager
def deferred() -> Iterator[None]:
    """Deliver a Ctrl-C after the block, so that it cannot leave the engine's state half updated.

    An application's own signal handler is left alone.
    """
    outer = _current_handler()
    if not (outer is signal.default_int_handler or isinstance(outer, _DeferringHandler)):
        yield
        return
    handler = _DeferringHandler()
    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, outer)
    if handler.is_pending:
        signal.raise_signal(signal.SIGINT)


@contextmanager
def allowed() -> Iterator[None]:
    """Inside `deferred`, let Ctrl-C through during slow work that the engine can recover from."""
    handler = _current_handler()
    if not isinstance(handler, _DeferringHandler):
        yield
        return
    handler.is_allowed = True
    try:
        yield
    finally:
        handler.is_allowed = False


@contextmanager
def polling(check: Callable[[], None]) -> Iterator[None]:
    """Within the block, `poll` calls `check`, which raises if the work is to end."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


def poll() -> None:
    """Slow work calls this between its parts."""
    _check.get()()


def _current_handler() -> object:
    """None off the main thread, which never receives signals."""
    is_main = threading.current_thread() is threading.main_thread()
    return signal.getsignal(signal.SIGINT) if is_main else None
