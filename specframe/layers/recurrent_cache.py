"""A recurrent layer's cache: one row of bytes for each entry, so that a snapshot is one copy."""

import math

import torch

from specframe.core.cache_spec import RecurrentShape
from specframe.core.math_utils import cdiv
from specframe_kernels.delta_net.operands import DeltaNetCache

_ALIGNMENT = 64  # bytes, of each part. The count comes first, and takes this much
_ROLLBACK_SHARE = 0.3  # of a state


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def entry_bytes(shape: RecurrentShape, dtype: torch.dtype, max_drafts: int) -> int:
    """The count, the state, and a ring of inputs for the convolution and `max_drafts` rows."""
    ring_bytes = (shape.history + max_drafts) * shape.input_size * dtype.itemsize
    return _ring_offset(shape, dtype) + cdiv(ring_bytes, _ALIGNMENT) * _ALIGNMENT


def affordable_drafts(shape: RecurrentShape, dtype: torch.dtype) -> int:
    """How many drafts' inputs fit in the memory that rollback may add. It is at least one."""
    spare_bytes = _ROLLBACK_SHARE * entry_bytes(shape, dtype, max_drafts=0)
    return max(int(spare_bytes / (shape.input_size * dtype.itemsize)), 1)


def split_entries(
    entries: torch.Tensor, shape: RecurrentShape, dtype: torch.dtype
) -> DeltaNetCache:
    """Typed views of `entries` [entries, entry_bytes] uint8."""
    ring_offset = _ring_offset(shape, dtype)
    states = entries[:, _ALIGNMENT:ring_offset].view(state_dtype(dtype))
    ring = entries[:, ring_offset:].view(dtype)
    ring_len = ring.shape[1] // shape.input_size
    return DeltaNetCache(
        states=states[:, : math.prod(shape.state)].unflatten(1, shape.state),
        inputs=ring[:, : ring_len * shape.input_size].unflatten(1, (ring_len, shape.input_size)),
        num_committed=entries.view(torch.int32)[:, 0],
    )


def _ring_offset(shape: RecurrentShape, dtype: torch.dtype) -> int:
    state_bytes = math.prod(shape.state) * state_dtype(dtype).itemsize
    return (1 + cdiv(state_bytes, _ALIGNMENT)) * _ALIGNMENT
