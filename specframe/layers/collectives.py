"""Collectives among the tensor-parallel ranks. With NCCL, a CUDA graph can hold them."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from specframe.core.mapping import Mapping
from specframe_kernels.decoder.pointwise import sum_in_order

_MAX_BYTES_TO_GATHER = 2**19  # below it, a second collective's latency would outweigh the saving

# torch 2.13 renamed it, and warns of the old name.
_all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def all_gather(tensor: torch.Tensor, mapping: Mapping) -> torch.Tensor:
    """[size, *tensor.shape], in rank order."""
    gathered = tensor.new_empty(mapping.size, *tensor.shape)
    if tensor.numel():
        _all_gather_single(gathered.view(-1), tensor.contiguous().view(-1), group=mapping.group)
    return gathered


def all_reduce(partial: torch.Tensor, mapping: Mapping) -> torch.Tensor:
    """The sum, in place. Its order depends on the tensor's size, so it is not batch-invariant."""
    if partial.numel():
        dist.all_reduce(partial, group=mapping.group)
    return partial


def sum_in_rank_order(partial: torch.Tensor, mapping: Mapping) -> torch.Tensor:
    """A batch-invariant `all_reduce`, which adds in at least float32."""
    if mapping.size == 2:  # one addition has no order
        return all_reduce(partial, mapping)
    if partial.nbytes <= _MAX_BYTES_TO_GATHER or partial.numel() % mapping.size:
        return sum_in_order(all_gather(partial, mapping))
    # Each rank adds up one slice, which moves no more data than an all-reduce.
    slices = partial.new_empty(mapping.size, partial.numel() // mapping.size)
    dist.all_to_all_single(slices, partial.reshape(slices.shape), group=mapping.group)
    return all_gather(sum_in_order(slices), mapping).view(partial.shape)


def broadcast(tensor: torch.Tensor, mapping: Mapping) -> None:
    """Overwrite a contiguous tensor with rank 0's."""
    if mapping.group is not None and tensor.numel():
        dist.broadcast(tensor, group=mapping.group, group_src=0)


def from_rank_zero(tensors: Sequence[torch.Tensor], mapping: Mapping) -> Sequence[torch.Tensor]:
    """Rank 0's values of tensors that hold ids, counts or flags, in one broadcast."""
    if mapping.group is None:
        return tensors
    packed = torch.cat([tensor.flatten().int() for tensor in tensors])
    broadcast(packed, mapping)
    parts = packed.split([tensor.numel() for tensor in tensors])
    return [part.view(x.shape).to(x.dtype) for part, x in zip(parts, tensors, strict=True)]


def smallest(value: float, mapping: Mapping, device: torch.device) -> float:
    """The smallest of the ranks' values."""
    if mapping.group is None:
        return value
    own = torch.tensor([value], dtype=torch.float64, device=device)
    return float(all_gather(own, mapping).min())
