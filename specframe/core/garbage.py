"""Keeping Python's garbage collector out of the way."""

import atexit
import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused_gc() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def freeze_gc() -> None:
    """Exempt all that exists from collections, which would walk all of torch and stall a step."""
    gc.freeze()
    # Triton's compiled module reports each of its objects that outlives the interpreter.
    atexit.unregister(gc.unfreeze)
    atexit.register(gc.unfreeze)
