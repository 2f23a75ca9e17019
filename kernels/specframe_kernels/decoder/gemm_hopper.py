"""The GEMM for a few 16-bit rows on Hopper. It gives the bits of the portable kernel, faster.

Such a GEMM is bound by reading its weights, and memory would stand idle between one and the next.
So this kernel fills its ring in shared memory with weights before it waits for its rows, while the
kernels ahead of it still run. That order of copies needs Gluon, Triton's lower level.

The tensor memory accelerator (TMA) copies the weights. The rows take masked copies, since the TMA
is slow to fill in rows that do not exist.
"""

from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from specframe_kernels.decoder.dense_tiling import (
    choose_hopper_tiling,
    hopper_stage_rows,
    suits_hopper_kernel,
)
from specframe_kernels.decoder.ring import async_load, next_stage, sync_warps, tma_load
from specframe_kernels.decoder.tiles import gated_activation, weight_row_of
from specframe_kernels.launch import Pointer, Scalar, Tile, await_inputs, is_hopper, launch

_ALIGNMENT = 16  # Triton widens a copy only if this divides its address and the number of inputs
_COPY_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))  # 16 bytes a thread


def serves(rows: torch.Tensor, weight: torch.Tensor) -> bool:
    outputs, inputs = weight.shape
    has_tiling = suits_hopper_kernel(len(rows), outputs) and rows.element_size() == 2
    if not (has_tiling and is_hopper(rows.device)):
        return False
    return all(x % _ALIGNMENT == 0 for x in (rows.data_ptr(), weight.data_ptr(), inputs))


def multiply(
    out: torch.Tensor,
    rows: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    *,
    gated: bool,
) -> None:
    outputs, inputs = weight.shape
    tiling = choose_hopper_tiling(len(rows), outputs, inputs)
    block = [tiling.outputs, tiling.inputs]
    if gated:  # a gate and its value side by side
        weight = weight.view(2, outputs // 2, inputs).transpose(0, 1)
        block = [tiling.outputs // 2, 2, tiling.inputs]
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=len(block))
    launch(
        _hopper_gemm_kernel,
        (triton.cdiv(outputs, tiling.outputs),),
        out=out,
        rows=rows,
        weight=TensorDescriptor.from_tensor(weight, block, layout),
        bias=bias,
        num_rows=len(rows),
        outputs=outputs,
        inputs=inputs,
        GATED=gated,
        ROWS=tiling.rows,
        STAGE_ROWS=hopper_stage_rows(tiling.rows, tiling.outputs),
        OUTPUTS=tiling.outputs,
        INPUTS=tiling.inputs,
        STAGES=tiling.stages,
    )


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
    ROWS: gl.constexpr,
    STAGE_ROWS: gl.constexpr,
    OUTPUTS: gl.constexpr,
    INPUTS: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """One program: all rows, and a tile of outputs.

    A product's left operand has 64 rows. It is the weights if the tile has that many. Otherwise it
    is the stage's rows, of which those past `ROWS` are never written and their sums never stored.
    """
    WEIGHTS_LEFT: gl.constexpr = OUTPUTS == 64
    COLUMNS: gl.constexpr = ROWS if WEIGHTS_LEFT else OUTPUTS
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16])
    swizzled: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16)
    ring = _Ring(
        gl.allocate_shared_memory(weight.dtype, [STAGES] + weight.block_type.shape, weight.layout),  # noqa: RUF005
        gl.allocate_shared_memory(weight.dtype, [STAGES, STAGE_ROWS, INPUTS], swizzled),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.filled.index(stage), count=1 + 128)  # the TMA, and each thread's rows
    fence_async_shared()

    first_output = gl.program_id(0) * OUTPUTS
    for stage in range(STAGES):
        _load_weights(ring, stage, weight, first_output, stage * INPUTS, inputs)
    await_inputs(PDL)
    for stage in range(STAGES):
        _load_rows(ring, stage, rows, num_rows, stage * INPUTS, inputs, ROWS)

    total = warpgroup_mma_init(gl.zeros([64, COLUMNS], gl.float32, LAYOUT))
    stage = gl.to_tensor(0)
    phase = gl.to_tensor(0)
    previous = gl.to_tensor(0)  # as an alias of `stage`, Triton would not carry it through the loop
    for first_input in range(0, inputs, INPUTS):
        mbarrier.wait(ring.filled.index(stage), phase)
        weights = ring.weight_tiles.index(stage).reshape([OUTPUTS, INPUTS])
        values = ring.row_tiles.index(stage)
        if WEIGHTS_LEFT:
            total = warpgroup_mma(weights, values.permute((1, 0)), total, is_async=True)
        else:
            total = warpgroup_mma(values, weights.permute((1, 0)), total, is_async=True)
        # While this product runs, the stage of the one before is refilled. The first has none
        # before it, so its refill starts past the last input, where nothing is loaded.
        warpgroup_mma_wait(1, deps=[total])
        sync_warps()
        refill = gl.where(first_input > 0, first_input + (STAGES - 1) * INPUTS, inputs)
        _load_weights(ring, previous, weight, first_output, refill, inputs)
        _load_rows(ring, previous, rows, num_rows, refill, inputs, ROWS)
        previous = stage
        stage, phase = next_stage(ring.filled, stage, phase)
    total = warpgroup_mma_wait(0, deps=[total])
    sync_warps()  # the store may use the ring's memory
    if WEIGHTS_LEFT:
        total = gl.permute(total, (1, 0))
    _store(out, total, bias, num_rows, first_output, outputs, GATED)


@gluon.jit
def _load_weights(
    ring: _Ring,
    stage: Scalar,
    weight: Pointer,
    first_output: Scalar,
    first_input: Scalar,
    inputs: Scalar,
) -> None:
    """The TMA reads zeros past the weight's ends, so it needs no mask."""
    tile = ring.weight_tiles.index(stage)
    filled = ring.filled.index(stage)
    exists = first_input < inputs
    mbarrier.expect(filled, 2 * tile.numel, pred=exists)
    if tile.rank == 3:
        tma_load(weight, [first_output // 2, 0, first_input], filled, tile, pred=exists)
    else:
        tma_load(weight, [first_output, first_input], filled, tile, pred=exists)


@gluon.jit
def _load_rows(
    ring: _Ring,
    stage: Scalar,
    rows: Pointer,
    num_rows: Scalar,
    first_input: Scalar,
    inputs: Scalar,
    ROWS: gl.constexpr,
) -> None:
    if first_input < inputs:
        tile = ring.row_tiles.index(stage).slice(0, ROWS)
        row = gl.arange(0, ROWS, gl.SliceLayout(1, _COPY_LAYOUT))[:, None]
        column = gl.arange(0, tile.shape[1], gl.SliceLayout(0, _COPY_LAYOUT))[None, :]
        is_inside = (row < num_rows) & (column < inputs - first_input)
        async_load(tile, rows + row * inputs + column + first_input, is_inside)
        async_copy.mbarrier_arrive(ring.filled.index(stage), increment_count=False)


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
