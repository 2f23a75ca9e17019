"""Stepping through a ring of stages in shared memory, as the Gluon kernels do."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from specframe_kernels.launch import Scalar, Tile


@gluon.jit
def next_stage(barriers: Tile, stage: Scalar, phase: Scalar) -> tuple[Scalar, Scalar]:
    """`barriers` has one for each stage. Their phase flips with each lap of the ring."""
    wraps = stage == barriers.shape[0] - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)
