"""Picking a block under top-k, top-p or min-p, without knowing the exact cutoff.

A filter only lowers a block's score, so the unfiltered scores bound the true ones. The leader is
rescored at both ends of the cutoff's bracket, which is narrowed only while the token depends on it.
Most rows are decided long before their cutoff is known. The bracket's ends need not snap to actual
logits here, so a pass sums only masses, at about half the cost.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from specframe_kernels.launch import Scalar, Tile
from specframe_kernels.sampling.blocks import BLOCK, relative_mass
from specframe_kernels.sampling.edits import load_processed
from specframe_kernels.sampling.filters import (
    FilteredRow,
    estimate_cutoff,
    midpoint,
    needs_sweep,
    stats_above,
    usable_pivot,
)

# How far an estimate of the cutoff may be off, in logits over temperature: about two standard
# deviations of a sample's error, and a secant's error. They set the speed, never the token.
_SAMPLE_MARGIN = tl.constexpr(0.1)
_SECANT_MARGIN = tl.constexpr(0.03)


class _Search(NamedTuple):
    """What is known of a row's cutoff."""

    low: Scalar
    high: Scalar
    removed: Scalar  # the greatest pivot that lies below it
    estimate: Scalar
    last_pivot: Scalar
    last_error: Scalar  # the log of the mass below that pivot, over the mass to leave out
    passes: Scalar


@triton.jit
def pick_filtered(
    row: FilteredRow,
    bracket: Tile,
    row_mass: Scalar,
    upper_bounds: Tile,
    block_noise: Tile,
    id_noise: Tile,
) -> tuple[Scalar, Scalar]:
    """Return the winning block, and a cutoff that gives the same token in it as the exact one."""
    source, _, maxima, peak, scale = row
    low, high, goal, total = bracket
    search = _Search(
        low=low,
        high=high,
        removed=tl.full([], -float("inf"), tl.float32),
        estimate=midpoint(low, high),
        last_pivot=peak,
        last_error=tl.log(total / (total - goal)),
        passes=tl.full([], 0, tl.int32),
    )
    blocks = tl.arange(0, maxima.shape[0])
    within = tl.arange(0, BLOCK)
    leader = 0
    undecided = True
    while undecided:
        upper_bounds = tl.where(_may_stay(maxima, search), upper_bounds, -float("inf"))
        leader = tl.argmax(upper_bounds, axis=0)
        values = load_processed(source, leader * BLOCK + within)
        runner_up = tl.max(tl.where(blocks == leader, -float("inf"), upper_bounds))
        noise = tl.sum(tl.where(blocks == leader, block_noise, 0.0))
        masses = relative_mass(values, peak, scale)
        may_stay = _may_stay(values, search)
        upper = tl.log(tl.sum(tl.where(may_stay, masses, 0.0))) + noise
        upper_bounds = tl.where(blocks == leader, upper, upper_bounds)
        if upper >= runner_up:
            undecided = search.low < search.high
            in_doubt = may_stay & (values < search.high)
            greatest_in_doubt = -float("inf")
            if undecided:
                greatest_in_doubt = tl.max(tl.where(in_doubt, values, -float("inf")))
                undecided = greatest_in_doubt >= search.low
            if undecided:
                lower = tl.log(tl.sum(tl.where(values >= search.high, masses, 0.0))) + noise
                scores = tl.where(may_stay, (values - peak) * scale + id_noise, -float("inf"))
                # The least logit that this outcome needs: the winner's, or a lower one.
                needed = tl.max(tl.where(within == tl.argmax(scores, 0), values, -float("inf")))
                undecided = (needed < search.high) | (lower <= runner_up)
                if undecided:
                    if lower <= runner_up:
                        to_win = tl.exp(runner_up - noise)
                        needed = tl.minimum(needed, _level_holding(values, masses, to_win, search))
                    candidates = tl.where(in_doubt, values, greatest_in_doubt)
                    floor, pivot = _choose_pivots(
                        row, search, needed, candidates, greatest_in_doubt, row_mass - goal
                    )
                    search = _after_pass(row, search, floor, pivot, goal, total)
    return leader, search.high


@triton.jit
def _may_stay(logits: Tile, search: _Search) -> Tile:
    return (logits >= search.low) & (logits > search.removed)


@triton.jit
def _level_holding(values: Tile, masses: Tile, mass: Scalar, search: _Search) -> Scalar:
    """The highest of 15 levels in the bracket with over `mass` at or above it, else the lowest."""
    width = search.high - search.low
    levels = search.low + width * (tl.maximum(tl.arange(0, 16), 1) / 16)
    held = tl.sum(tl.where(values[None, :] >= levels[:, None], masses[None, :], 0.0), axis=1)
    return tl.max(tl.where(held > mass, levels, search.low + width / 16))


@triton.jit
def _choose_pivots(
    row: FilteredRow,
    search: _Search,
    needed: Scalar,
    candidates: Tile,
    greatest: Scalar,
    mass_below: Scalar,
) -> tuple[Scalar, Scalar]:
    """A pass's floor and pivot. `candidates` are the leader's logits in doubt, up to `greatest`.

    The `needed` logit is usually kept, and then one pass decides the row. If it is below the
    estimated cutoff, the pivot is there instead. The floor, just below the cutoff, settles the
    removed logits as well.
    """
    pivot = _round_up(tl.maximum(needed, search.estimate), candidates, greatest)
    floor = pivot
    if search.passes > 0:
        floor = search.estimate - _SECANT_MARGIN / row.scale
    elif needs_sweep(row.maxima, pivot):
        estimate = estimate_cutoff(row, search.low, search.high, mass_below)
        pivot = _round_up(tl.maximum(needed, estimate), candidates, greatest)
        floor = estimate - _SAMPLE_MARGIN / row.scale
    return tl.minimum(tl.maximum(floor, search.low), pivot), pivot


@triton.jit
def _round_up(level: Scalar, candidates: Tile, greatest: Scalar) -> Scalar:
    """The next logit in doubt from `level` up, else the greatest. As a pivot it settles itself."""
    return tl.min(tl.where(candidates >= level, candidates, greatest))


@triton.jit
def _after_pass(
    row: FilteredRow, search: _Search, floor: Scalar, pivot: Scalar, goal: Scalar, total: Scalar
) -> _Search:
    """Sum the row's masses above `floor` and above `pivot`, and narrow the bracket by both."""
    stats = stats_above(row, floor, pivot)
    above_floor = stats.mass
    above_pivot = stats.upper_mass
    removed = tl.where(above_floor >= goal, floor, search.removed)
    removed = tl.where(above_pivot >= goal, pivot, removed)
    low = tl.maximum(search.low, removed)
    high = tl.where(above_pivot >= goal, search.high, pivot)
    high = tl.where(above_floor >= goal, high, floor)

    # The log of the mass left out is nearly linear in the pivot: take the secant.
    last_pivot = search.last_pivot
    last_error = search.last_error
    if floor < pivot:
        last_pivot = floor
        last_error = tl.log((total - above_floor) / (total - goal))
    error = tl.log((total - above_pivot) / (total - goal))
    estimate = pivot - error * (pivot - last_pivot) / (error - last_error)
    passes = search.passes + 1
    return _Search(
        low=low,
        high=high,
        removed=removed,
        estimate=usable_pivot(estimate, low, high, passes),
        last_pivot=pivot,
        last_error=error,
        passes=passes,
    )
