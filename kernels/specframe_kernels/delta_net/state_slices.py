"""Some columns of a head's state, as one warp holds them in registers.

They are a tuple of slices, each [lanes, values], with one key for each of the threads that share a
column. A sum over the keys is then a chain of fused multiply-adds that is written out, so the
compiler cannot round one unrolled copy of a step differently from another.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from specframe_kernels.launch import Pointer, Scalar, Tile, only_if

Slices: TypeAlias = tl.tuple

VALUES_PER_PROGRAM = tl.constexpr(16)
_LANES = tl.constexpr(8)
_RUN = tl.constexpr(4)  # a lane's neighbouring keys, which it reads with one instruction


def num_slices(key_dim: int) -> int:
    return max(triton.next_power_of_2(key_dim) // _LANES.value, _RUN.value)


@triton.jit
def own_values() -> Tile:
    return tl.program_id(0) * VALUES_PER_PROGRAM + tl.arange(0, VALUES_PER_PROGRAM)


@triton.jit
def _locate_slice(
    index: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr
) -> tuple[Tile, Tile]:
    """Its offsets in a head's state [KEY_DIM, VALUE_DIM], and which of them exist."""
    run = tl.cast(index, tl.int32) // _RUN
    keys = (run * _LANES + tl.arange(0, _LANES)[:, None]) * _RUN + index - run * _RUN
    values = own_values()[None, :]
    return keys * VALUE_DIM + values, (keys < KEY_DIM) & (values < VALUE_DIM)


@triton.jit
def load_state(
    head: Pointer,
    has_state: Scalar,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SLICES: tl.constexpr,
) -> Slices:
    state: Slices = ()
    for index in tl.static_range(SLICES):
        offsets, inside = _locate_slice(index, KEY_DIM, VALUE_DIM)
        state += (tl.load(head + offsets, mask=only_if(has_state, inside), other=0.0),)
    return state


@triton.jit
def store_state(
    head: Pointer, state: Slices, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr
) -> None:
    for index in tl.static_range(len(state)):
        offsets, inside = _locate_slice(index, KEY_DIM, VALUE_DIM)
        tl.store(head + offsets, state[index], mask=inside)


@triton.jit
def _unstack(tile: Tile) -> Slices:
    """Along the last of three axes."""
    if tile.shape[2] == 2:
        slices = tl.split(tile)
    else:
        halves = tl.reshape(tile, [tile.shape[0], tile.shape[1], 2, tile.shape[2] // 2])
        low, high = tl.split(tl.permute(halves, 0, 1, 3, 2))
        slices = _unstack(low) + _unstack(high)
    return slices


@triton.jit
def load_vector(vector: Pointer, KEY_DIM: tl.constexpr, SLICES: tl.constexpr) -> Slices:
    """A query or key. Broadcast before it is cut, it is read straight into the state's layout."""
    keys = tl.arange(0, SLICES * _LANES)
    loaded = tl.load(vector + keys, mask=keys < KEY_DIM, other=0.0)
    by_run = tl.reshape(loaded, [SLICES // _RUN, _LANES, _RUN])
    by_lane = tl.reshape(tl.permute(by_run, 1, 0, 2), [_LANES, 1, SLICES])
    return _unstack(tl.broadcast_to(by_lane, [_LANES, VALUES_PER_PROGRAM, SLICES]))


@triton.jit
def read_state(state: Slices, vector: Slices) -> Tile:
    """[values]: `vector @ state`."""
    total = state[0] * vector[0]
    for index in tl.static_range(1, len(state)):
        total = tl.fma(state[index], vector[index], total)
    return tl.sum(total, axis=0)


@triton.jit
def update_state(state: Slices, decay: Scalar, key: Slices, delta: Tile) -> Slices:
    """`decay * state + outer(key, delta)`."""
    updated: Slices = ()
    for index in tl.static_range(len(state)):
        updated += (tl.fma(key[index], delta[None, :], state[index] * decay),)
    return updated
