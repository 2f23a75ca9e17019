"""What a layer keeps between steps."""

from typing import NamedTuple


class KVShape(NamedTuple):
    """What one layer caches for one token: a key and a value, each [num_heads, head_dim]."""

    num_heads: int
    head_dim: int


class RecurrentShape(NamedTuple):
    """What one recurrent layer keeps for one request, however long that is."""

    state: tuple[int, int, int]  # [heads, key dim, value dim]
    input_size: int  # of a position that waits to be committed
    history: int  # the committed positions whose inputs its convolution still reads


CacheSpec = KVShape | RecurrentShape
