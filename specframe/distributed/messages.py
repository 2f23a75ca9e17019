"""What rank 0 and the other ranks, its followers, send each other outside the collectives."""

from typing import Any, NamedTuple

from specframe.distributed.groups import StoreAddress


class Build(NamedTuple):
    """Build an engine, and send `Done` before joining its process group and again at the end."""

    engine_id: int
    sibling_id: int | None  # an engine whose weights, KV cache and process group it shares
    recipe: bytes  # left pickled, so that a failure to import its classes can be reported
    store: StoreAddress


class Call(NamedTuple):
    """Repeat a call that rank 0 makes on its model runner."""

    engine_id: int
    method: str
    arguments: tuple[Any, ...]


class Drop(NamedTuple):
    engine_id: int


class Stop(NamedTuple):
    failure: str | None


class Done(NamedTuple):
    pass


class Failed(NamedTuple):
    cause: str


Command = Build | Call | Drop
