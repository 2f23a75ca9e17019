"""Rescaling attention's sums only in the warps that need it. Most of the factors are 1.

Gluon branches only for a whole warpgroup, which would first have to agree through shared memory.
So this is PTX.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from specframe_kernels.launch import Tile


@gluon.jit
def rescale_if_needed(sums: Tile, factors: Tile) -> Tile:
    """`sums` [64, d] times `factors` [64, 1], both in the tensor cores' layout for a warpgroup."""
    COUNT: gl.constexpr = sums.shape[1] // 2  # of each thread's sums
    return gl.inline_asm_elementwise(
        _ptx(COUNT), _constraints(COUNT), [sums, factors], gl.float32, is_pure=True, pack=COUNT
    )


@triton.constexpr_function
def _ptx(count: int) -> str:
    """A thread's sums come in pairs from two rows in turn, so factors 0 and 2 stand for all."""
    factors = 2 * count  # the first operand after the results and the sums
    products = "".join(f"mul.f32 ${i}, ${i}, ${factors + i};" for i in range(count))
    return f"""{{
        .reg .pred needed;
        setp.neu.f32 needed, ${factors}, 1.0;
        setp.neu.or.f32 needed, ${factors + 2}, 1.0, needed;
        vote.sync.any.pred needed, needed, -1;
        @!needed bra.uni DONE;
        {products}
        DONE:
    }}"""


@triton.constexpr_function
def _constraints(count: int) -> str:
    """Each sum shares its register with its result."""
    return ",".join(["=f"] * count + [str(i) for i in range(count)] + ["f"] * count)
