"""An LM head over a subset of the vocabulary that differs between requests, in one launch."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from specframe_kernels.checks import FLOATS, check_tensor
from specframe_kernels.decoder.dense_tiling import choose_tiling
from specframe_kernels.decoder.gemm import dot_rows
from specframe_kernels.launch import Pointer, Scalar, await_inputs, launch, uses_triton


def subset_logits(
    states: torch.Tensor,
    weight: torch.Tensor,
    ids: torch.Tensor,
    bias: torch.Tensor,
    num_shared: int = 0,
) -> torch.Tensor:
    """[B, rows, columns]: `states` [B, rows, H] times the rows `ids` [B, columns] of `weight`.

    `weight` is [V, H], and `bias` [B, columns] is added. The first `num_shared` ids must be the
    same for all requests, and their weights are then read once for the batch.
    """
    device = weight.device
    check_tensor("weight", weight, ["V", "H"], FLOATS, device)
    check_tensor("states", states, ["B", "rows", weight.shape[1]], [weight.dtype], device)
    check_tensor("ids", ids, [len(states), "columns"], [torch.int64], device)
    check_tensor("bias", bias, list(ids.shape), [weight.dtype], device)
    batch_size, rows_per_request, inputs = states.shape
    columns = ids.shape[1]
    if not 0 <= num_shared <= columns:
        raise ValueError(f"num_shared must be between 0 and {columns}, got {num_shared}")
    if not uses_triton(states):
        requests = zip(states, ids, bias, strict=True)
        return torch.stack([F.linear(x, F.embedding(own, weight), b) for x, own, b in requests])

    out = states.new_empty(batch_size, rows_per_request, columns)
    num_rows = batch_size * rows_per_request
    tiling = choose_tiling(num_rows, columns, inputs, device)
    depth = tiling.depth(weight.element_size())
    shared_tiles = triton.cdiv(num_rows, tiling.rows) * triton.cdiv(num_shared, tiling.outputs)
    own_row_tiles = batch_size * triton.cdiv(rows_per_request, tiling.rows)
    launch(
        _subset_logits_kernel,
        (shared_tiles + own_row_tiles * triton.cdiv(columns - num_shared, tiling.outputs),),
        states=states.contiguous(),
        weight=weight.contiguous(),
        ids=ids.contiguous(),
        bias=bias.contiguous(),
        out=out,
        batch_size=batch_size,
        rows_per_request=rows_per_request,
        num_shared=num_shared,
        columns=columns,
        inputs=inputs,
        ROWS=tiling.rows,
        OUTPUTS=tiling.outputs,
        INPUTS=depth,
        IS_RAGGED=inputs % depth != 0,
        num_stages=tiling.stages,
        num_warps=tiling.warps,
    )
    return out


@triton.jit(do_not_specialize=["batch_size", "rows_per_request"])
def _subset_logits_kernel(
    states: Pointer,
    weight: Pointer,
    ids: Pointer,
    bias: Pointer,
    out: Pointer,
    batch_size: Scalar,
    rows_per_request: Scalar,
    num_shared: Scalar,
    columns: Scalar,
    inputs: Scalar,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The first programs tile the shared columns of all rows, and the rest one request's own."""
    tile = tl.program_id(0)
    shared_row_tiles = tl.cdiv(batch_size * rows_per_request, ROWS)
    shared_tiles = shared_row_tiles * tl.cdiv(num_shared, OUTPUTS)
    if tile < shared_tiles:
        first_row = tile % shared_row_tiles * ROWS
        end_row = batch_size * rows_per_request
        first_column = tile // shared_row_tiles * OUTPUTS
        end_column = num_shared
    else:
        tile -= shared_tiles
        row_tiles = tl.cdiv(rows_per_request, ROWS)
        end_row = (tile % batch_size + 1) * rows_per_request
        first_row = end_row - rows_per_request + tile // batch_size % row_tiles * ROWS
        first_column = num_shared + tile // batch_size // row_tiles * OUTPUTS
        end_column = columns
    row = (first_row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = first_column + tl.arange(0, OUTPUTS)
    await_inputs(PDL)

    own_ids = ids + (first_row // rows_per_request).to(tl.int64) * columns
    weight_rows = tl.load(own_ids + column, mask=column < end_column, other=0)
    wanted = (row < end_row) & (column < end_column)[None, :]
    added = tl.load(bias + row // rows_per_request * columns + column[None, :], mask=wanted)
    total = dot_rows(
        states + row * inputs,
        row < end_row,
        weight + weight_rows[:, None] * inputs,
        inputs,
        INPUTS,
        IS_RAGGED,
    )
    tl.store(out + row * columns + column[None, :], total + added.to(tl.float32), mask=wanted)
