"""Choosing each row's experts, and sorting the rows by expert.

A pair is a row with one of its experts. Pair `row * top_k + rank` is that row's choice `rank`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from specframe_kernels.launch import Pointer, Scalar, Tile, await_inputs, launch, uses_triton

_LOWEST_KEY = tl.constexpr(-(2**31))
_PAIRS_PER_SCAN = 1024


@dataclass(frozen=True, kw_only=True)
class RoutingRule:
    """Softmax top-k, or with a `correction_bias` DeepSeek-V3's rule.

    That one scores with a sigmoid and ranks by score plus bias, within the `top_groups` groups
    whose two best experts rank highest. The weights are the scores without the bias.
    """

    num_experts: int
    top_k: int
    renormalize: bool
    correction_bias: torch.Tensor | None = None  # [E] float32
    num_groups: int = 1
    top_groups: int = 1
    scaling_factor: float = 1.0


class Routes(NamedTuple):
    experts: torch.Tensor  # [T, top_k] int32, the best first, and of equals the lowest id
    weights: torch.Tensor  # [T, top_k]


class ExpertTiles(NamedTuple):
    """The pairs in tiles of one expert each. The number of tiles depends on shapes alone."""

    experts: torch.Tensor  # [tiles] int32, and -1 for a tile that is not needed
    pairs: torch.Tensor  # [tiles, height] int32; the number of pairs marks an empty place


def route(logits: torch.Tensor, rule: RoutingRule) -> Routes:
    """From a router's logits [T, E], in float32 or wider. Even a row of NaN gets real experts."""
    if not uses_triton(logits):
        return _route_reference(logits, rule)
    num_rows = len(logits)
    group_size = rule.num_experts // rule.num_groups
    routes = Routes(
        experts=logits.new_empty(num_rows, rule.top_k, dtype=torch.int32),
        weights=logits.new_empty(num_rows, rule.top_k),
    )
    launch(
        _route_kernel,
        (num_rows,),
        logits=logits,
        row_stride=logits.stride(0),
        correction_bias=rule.correction_bias,
        experts=routes.experts,
        weights=routes.weights,
        scaling_factor=rule.scaling_factor,
        TOP_K=rule.top_k,
        RENORMALIZE=rule.renormalize,
        GROUPS=rule.num_groups,
        TOP_GROUPS=rule.top_groups,
        GROUP_SIZE=group_size,
        PADDED_GROUPS=triton.next_power_of_2(rule.num_groups),
        PADDED_GROUP_SIZE=triton.next_power_of_2(group_size),
        num_warps=1,
    )
    return routes


def _route_reference(logits: torch.Tensor, rule: RoutingRule) -> Routes:
    if rule.correction_bias is None:
        scores = logits.softmax(-1)
        merits = logits
    else:
        scores = logits.sigmoid()
        merits = scores + rule.correction_bias
    if rule.top_groups < rule.num_groups:
        groups = merits.unflatten(1, (rule.num_groups, -1))
        order = groups.topk(2).values.sum(-1).argsort(descending=True, stable=True)
        is_dropped = order.argsort() >= rule.top_groups
        merits = groups.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)
    experts = merits.argsort(descending=True, stable=True)[:, : rule.top_k]
    weights = scores.gather(1, experts)
    if rule.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return Routes(experts=experts.int(), weights=weights * rule.scaling_factor)


@triton.jit
def _is_in_top_groups(merits: Tile, TOP_GROUPS: tl.constexpr) -> Tile:
    """[groups, 1], from `merits` [groups, group size] whose padding is -inf."""
    group = tl.arange(0, merits.shape[0])
    best, best_member = tl.max(merits, 1, return_indices=True)
    is_best = tl.arange(0, merits.shape[1])[None, :] == best_member[:, None]
    total = best + tl.max(tl.where(is_best, float("-inf"), merits), 1)
    wins_tie = (total[None, :] == total[:, None]) & (group[None, :] < group[:, None])
    is_ahead = (total[None, :] > total[:, None]) | wins_tie
    return tl.sum(is_ahead.to(tl.int32), 1)[:, None] < TOP_GROUPS


@triton.jit
def _route_kernel(
    logits: Pointer,
    row_stride: Scalar,
    correction_bias: Pointer,
    experts: Pointer,
    weights: Pointer,
    scaling_factor: Scalar,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_GROUP_SIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, PADDED_GROUPS)[:, None]
    member = tl.arange(0, PADDED_GROUP_SIZE)[None, :]
    expert = group * GROUP_SIZE + member
    exists = (group < GROUPS) & (member < GROUP_SIZE)
    if correction_bias is not None:
        bias = tl.load(correction_bias + expert, mask=exists, other=float("-inf"))
    await_inputs(PDL)

    merits = tl.load(logits + row * row_stride + expert, mask=exists, other=float("-inf"))
    if correction_bias is None:
        scores = tl.exp(merits - tl.max(merits))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(merits)
        merits = scores + bias
    if TOP_GROUPS < GROUPS:
        merits = tl.where(_is_in_top_groups(merits, TOP_GROUPS), merits, float("-inf"))

    # Integers in the floats' order: NaN has a place in it, and a warp reduces them in one step.
    bits = merits.to(tl.int32, bitcast=True)
    keys = tl.maximum(tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), _LOWEST_KEY + 1)
    keys = tl.where(exists, keys, _LOWEST_KEY)
    ranks = tl.full(keys.shape, TOP_K, tl.int32)
    for rank in tl.static_range(TOP_K):
        best = tl.min(tl.where(keys == tl.max(keys), expert, GROUPS * GROUP_SIZE))
        is_best = exists & (expert == best)
        ranks = tl.where(is_best, rank, ranks)
        keys = tl.where(is_best, _LOWEST_KEY, keys)

    is_chosen = ranks < TOP_K
    if RENORMALIZE:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    tl.store(experts + row * TOP_K + ranks, expert, mask=is_chosen)
    tl.store(weights + row * TOP_K + ranks, scores * scaling_factor, mask=is_chosen)


def sort_into_tiles(experts: torch.Tensor, num_experts: int, height: int) -> ExpertTiles:
    """Group the pairs of `Routes.experts` by expert, in tiles of `height`. Triton only."""
    num_pairs = experts.numel()
    # Each expert that is used may leave one tile partly empty.
    num_tiles = (num_pairs + min(num_pairs, num_experts) * (height - 1)) // height
    tiles = ExpertTiles(
        experts=experts.new_empty(num_tiles), pairs=experts.new_empty(num_tiles, height)
    )
    launch(
        _sort_into_tiles_kernel,
        (num_experts,),
        experts=experts,
        tile_experts=tiles.experts,
        tile_pairs=tiles.pairs,
        num_pairs=num_pairs,
        num_tiles=num_tiles,
        HEIGHT=height,
        PADDED_EXPERTS=max(triton.next_power_of_2(num_experts), 32),
        SCAN=_PAIRS_PER_SCAN,
        num_warps=8,
    )
    return tiles


@triton.jit(do_not_specialize=["num_pairs", "num_tiles"])
def _sort_into_tiles_kernel(
    experts: Pointer,
    tile_experts: Pointer,
    tile_pairs: Pointer,
    num_pairs: Scalar,
    num_tiles: Scalar,
    HEIGHT: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    SCAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program for each expert. Each counts all pairs for itself, so none waits for another."""
    expert = tl.program_id(0)
    every_expert = tl.arange(0, PADDED_EXPERTS)
    await_inputs(PDL)

    counts = tl.zeros([PADDED_EXPERTS], tl.int32)
    for first in range(0, num_pairs, SCAN):
        pair = first + tl.arange(0, SCAN)
        chosen = tl.load(experts + pair, mask=pair < num_pairs, other=0)
        counts += tl.histogram(chosen, PADDED_EXPERTS, mask=pair < num_pairs)
    tile_counts = tl.cdiv(counts, HEIGHT)
    first_tile = tl.sum(tl.where(every_expert < expert, tile_counts, 0))

    end = first_tile * HEIGHT
    for first in range(0, num_pairs, SCAN):
        pair = first + tl.arange(0, SCAN)
        is_own = tl.load(experts + pair, mask=pair < num_pairs, other=-1) == expert
        place = end + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(tile_pairs + place, pair, mask=is_own)
        tl.store(tile_experts + place // HEIGHT, expert, mask=is_own & (place % HEIGHT == 0))
        end += tl.sum(is_own.to(tl.int32))
    padding = end + tl.arange(0, HEIGHT)
    tl.store(tile_pairs + padding, num_pairs, mask=padding < tl.cdiv(end, HEIGHT) * HEIGHT)

    spare_tile = tl.sum(tile_counts) + expert  # there are no more of these than experts
    tl.store(tile_experts + spare_tile, -1, mask=spare_tile < num_tiles)
