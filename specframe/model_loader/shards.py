"""The parts of a tensor that one tensor-parallel rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from specframe.core.mapping import Mapping
from specframe.core.math_utils import cdiv


@dataclass(frozen=True)
class Shard:
    """Some ranges of an axis. Its `len` is their total."""

    size: int  # of the whole axis
    ranges: tuple[range, ...]

    def __len__(self) -> int:
        return sum(map(len, self.ranges))

    @property
    def is_whole(self) -> bool:
        return len(self) == self.size


Axis = int | Shard  # an int stands for a whole axis of that size


def as_shard(axis: Axis) -> Shard:
    return axis if isinstance(axis, Shard) else Shard(axis, (range(axis),))


def whole_shape(axes: Sequence[Axis]) -> tuple[int, ...]:
    return tuple(as_shard(axis).size for axis in axes)


def split(mapping: Mapping, count: int, width: int = 1) -> Shard:
    """This rank's share of `count` units, such as heads, that are each `width` wide.

    With fewer units than ranks, neighbouring ranks hold the same one.
    """
    first = mapping.rank * count // mapping.size
    stop = cdiv((mapping.rank + 1) * count, mapping.size)
    return Shard(count * width, (range(first * width, stop * width),))


def concat_shards(*axes: Axis) -> Shard:
    """For an axis along which several lie side by side."""
    offset = 0
    ranges: list[range] = []
    for shard in map(as_shard, axes):
        ranges += [range(offset + each.start, offset + each.stop) for each in shard.ranges]
        offset += shard.size
    joined = Shard(offset, tuple(ranges))
    return as_shard(offset) if joined.is_whole else joined


def take_shards(tensor: torch.Tensor, axes: Sequence[Axis]) -> torch.Tensor:
    """Of a mapped tensor, it reads no other values. It is a view where that is possible."""
    shards = {dim: as_shard(axis) for dim, axis in enumerate(axes)}
    for dim in sorted(shards, key=lambda dim: len(shards[dim].ranges)):  # views before copies
        parts = [tensor.narrow(dim, each.start, len(each)) for each in shards[dim].ranges]
        tensor = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
    return tensor
