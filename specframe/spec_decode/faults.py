"""Containing a drafter's faults: whatever it does wrong costs its drafts, and never a request."""

from collections.abc import Iterator
from contextlib import contextmanager

from specframe.errors import SpecframeError, describe_fault
from specframe.logs import log

OUTSIDE_VOCABULARY = "it returned an id outside the vocabulary"
MALFORMED_TREE = "it returned a tree with a parent that is neither -1 nor an earlier node"


class FaultLog:
    """One mode's faults. Each kind is logged once.

    With `is_fatal` an exception is raised instead, since the other ranks may be in a collective.
    """

    def __init__(self, mode: str, *, is_fatal: bool = False) -> None:
        self._is_fatal = is_fatal
        self.causes: dict[tuple[str, str], str] = {}  # by method and kind of fault
        self._mode = mode

    @contextmanager
    def contained(self, component: object, method: str) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # `sys.exit` and `CancelledError` too
            if self._is_fatal:
                where = f"{type(component).__name__}.{method} of {self._mode}"
                raise SpecframeError(f"{where} raised {describe_fault(error)}") from error
            self.report(component, method, type(error).__name__, describe_fault(error))

    def report(self, component: object, method: str, kind: str, detail: str = "") -> None:
        where = f"{type(component).__name__}.{method}"
        if (where, kind) not in self.causes:
            cause = detail or kind
            self.causes[where, kind] = cause
            log.warning(
                "a drafter failed; requests go on, and their text is not affected",
                mode=self._mode,
                drafter=where,
                cause=cause,
            )
