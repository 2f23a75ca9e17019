"""The GEMM for a few 16-bit rows on Hopper. It gives the bits of the portable kernel, faster.

Such a GEMM is bound by reading its weights, and memory would stand idle between one and the next.
So this kernel fills its ring in shared memory with weights before it waits for its rows, while the
kernels ahead of it still run. That order of copies needs Gluon, Triton's lower level.

The weights are the left operand of the products, so that a tile can have as few as 8 rows.
"""

from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from specframe_kernels.decoder.dense_tiling import MAX_HOPPER_ROWS, choose_hopper_tiling
from specframe_kernels.decoder.ring import next_stage
from specframe_kernels.decoder.tiles import gated_activation, weight_row_of
from specframe_kernels.launch import Pointer, Scalar, Tile, await_inputs, is_hopper, launch

_ALIGNMENT = 16  # in bytes, of each row that the tensor memory accelerator (TMA) copies

# Triton 3.6 has only the second name, which later versions deprecate.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


def serves(rows: torch.Tensor, weight: torch.Tensor) -> bool:
    has_tiling = 0 < len(rows) <= MAX_HOPPER_ROWS and rows.element_size() == 2
    if not (has_tiling and is_hopper(rows.device)):
        return False
    row_bytes = weight.shape[1] * weight.element_size()
    return all(x % _ALIGNMENT == 0 for x in (rows.data_ptr(), weight.data_ptr(), row_bytes))


def multiply(
    out: torch.Tensor,
    rows: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    *,
    gated: bool,
) -> None:
    outputs, inputs = weight.shape
    rows = rows.view(len(rows), inputs)  # or a single row could have any stride
    tiling = choose_hopper_tiling(len(rows), outputs, inputs)
    weight_block = [tiling.outputs, tiling.inputs]
    if gated:  # a gate and its value side by side
        weight = weight.view(2, outputs // 2, inputs).transpose(0, 1)
        weight_block = [tiling.outputs // 2, 2, tiling.inputs]
    launch(
        _hopper_gemm_kernel,
        (triton.cdiv(outputs, tiling.outputs),),
        out=out,
        rows=_describe(rows, [tiling.rows, tiling.inputs]),
        weight=_describe(weight, weight_block),
        bias=bias,
        num_rows=len(rows),
        outputs=outputs,
        inputs=inputs,
        GATED=gated,
        OUTPUTS=tiling.outputs,
        STAGES=tiling.stages,
        num_warps=tiling.warps,
    )


def _describe(tensor: torch.Tensor, block: list[int]) -> TensorDescriptor:
    """The TMA reads zeros past the tensor's ends, so no load needs a mask."""
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=len(block))
    return TensorDescriptor.from_tensor(tensor, block, layout)


class _Ring(NamedTuple):
    """Shared memory, each by stage. A stage's barrier says that both of its tiles have arrived."""

    weight_tiles: Tile
    row_tiles: Tile
    filled: Tile


@gluon.jit(do_not_specialize=["num_rows"])
def _hopper_gemm_kernel(
    out: Pointer,
    rows: Pointer,
    weight: Pointer,
    bias: Pointer,
    num_rows: Scalar,
    outputs: Scalar,
    inputs: Scalar,
    GATED: gl.constexpr,
    OUTPUTS: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """One program: all rows, and a tile of outputs. A warp has 16 of those."""
    ROWS: gl.constexpr = rows.block_type.shape[0]
    INPUTS: gl.constexpr = rows.block_type.shape[1]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1], [16, 8])
    ring = _Ring(
        gl.allocate_shared_memory(weight.dtype, [STAGES] + weight.block_type.shape, weight.layout),  # noqa: RUF005
        gl.allocate_shared_memory(rows.dtype, [STAGES, ROWS, INPUTS], rows.layout),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.filled.index(stage), count=1)
    fence_async_shared()

    # The tiling has no more stages than the inputs fill.
    first_output = gl.program_id(0) * OUTPUTS
    for stage in range(STAGES):
        _load_weights(ring, stage, weight, first_output, stage * INPUTS, True)
    await_inputs(PDL)
    for stage in range(STAGES):
        _load_rows(ring, stage, rows, stage * INPUTS, True)

    total = gl.zeros([OUTPUTS, ROWS], gl.float32, LAYOUT)
    stage = gl.to_tensor(0)
    phase = gl.to_tensor(0)
    for refill in range(STAGES * INPUTS, STAGES * INPUTS + inputs, INPUTS):
        mbarrier.wait(ring.filled.index(stage), phase)
        weights = ring.weight_tiles.index(stage).reshape([OUTPUTS, INPUTS])
        values = ring.row_tiles.index(stage).permute((1, 0))
        total = mma_v2(
            weights.load(gl.DotOperandLayout(0, LAYOUT, k_width=2)),
            values.load(gl.DotOperandLayout(1, LAYOUT, k_width=2)),
            total,
        )
        _load_weights(ring, stage, weight, first_output, refill, refill < inputs)
        _load_rows(ring, stage, rows, refill, refill < inputs)
        stage, phase = next_stage(ring.filled, stage, phase)
    _store(out, gl.permute(total, (1, 0)), bias, num_rows, first_output, outputs, GATED)


@gluon.jit
def _load_weights(
    ring: _Ring,
    stage: Scalar,
    weight: Pointer,
    first_output: Scalar,
    first_input: Scalar,
    exists: Scalar,
) -> None:
    tile = ring.weight_tiles.index(stage)
    filled = ring.filled.index(stage)
    mbarrier.expect(filled, 2 * (tile.numel + ring.row_tiles.index(stage).numel), pred=exists)
    if tile.rank == 3:
        _tma_load(weight, [first_output // 2, 0, first_input], filled, tile, pred=exists)
    else:
        _tma_load(weight, [first_output, first_input], filled, tile, pred=exists)


@gluon.jit
def _load_rows(
    ring: _Ring, stage: Scalar, rows: Pointer, first_input: Scalar, exists: Scalar
) -> None:
    tile = ring.row_tiles.index(stage)
    _tma_load(rows, [0, first_input], ring.filled.index(stage), tile, pred=exists)


@gluon.jit
def _store(
    out: Pointer,
    total: Tile,
    bias: Pointer,
    num_rows: Scalar,
    first_output: Scalar,
    outputs: Scalar,
    GATED: gl.constexpr,
) -> None:
    """`total` is [rows, outputs]."""
    if bias is not None:
        output = first_output + _along(total, 1)
        index = weight_row_of(output, outputs, GATED)
        total += gl.load(bias + index, output < outputs, 0.0).to(gl.float32)
    if GATED:
        PAIRED: gl.constexpr = gl.BlockedLayout([1, 2], [4, 8], [gl.num_warps(), 1], [1, 0])
        total = gated_activation(gl.convert_layout(total.to(out.dtype.element_ty), PAIRED))
        first_output //= 2
        outputs //= 2
    row = _along(total, 0)
    column = first_output + _along(total, 1)
    gl.store(out + row * outputs + column, total, (row < num_rows) & (column < outputs))


@gluon.jit
def _along(tile: Tile, AXIS: gl.constexpr) -> Tile:
    """The indices along one axis of a matrix, with the other axis of size 1."""
    indices = gl.arange(0, tile.shape[AXIS], gl.SliceLayout(1 - AXIS, tile.type.layout))
    return gl.expand_dims(indices, 1 - AXIS)
