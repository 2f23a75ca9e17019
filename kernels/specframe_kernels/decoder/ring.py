"""Filling a ring of stages in shared memory and stepping through it, as the Gluon kernels do."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from specframe_kernels.launch import Scalar, Tile

# Triton 3.6 has only the second names, which later versions deprecate.
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.jit
def next_stage(barriers: Tile, stage: Scalar, phase: Scalar) -> tuple[Scalar, Scalar]:
    """`barriers` has one for each stage. Their phase flips with each lap of the ring."""
    wraps = stage == barriers.shape[0] - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)
