"""Top-k, top-p and min-p as one cutoff per row: a logit is kept if it is at least the cutoff.

The reference sorts. The kernels bracket the cutoff as `low <= cutoff <= high` from the block
summaries, and narrow the bracket by summing over the logits above a pivot, which reads only the
blocks that exceed it. Both ends snap to actual logits, so the search is exact, ties included.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from specframe_kernels.launch import Pointer, Scalar, Tile
from specframe_kernels.sampling.blocks import BLOCK, LOWEST, relative_mass
from specframe_kernels.sampling.edits import LANE, RowSource, load_lanes
from specframe_kernels.sampling.options import Features
from specframe_kernels.sampling.pools import (
    MIN_P,
    NUM_INTEGERS,
    NUM_REALS,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    SamplingBatchInfo,
)

_NUM_WARPS = 8  # on an H100, 4 was as fast; 2 and 16 were slower
_MAX_REGISTERS = 128  # with more, a multiprocessor holds one program and not two
_BLOCKS_PER_READ = tl.constexpr(32)
_MAX_LISTED_BLOCKS = tl.constexpr(128)  # for more, reading the whole row in order is faster
_BLOCK_LANES = tl.constexpr(BLOCK.value // LANE.value)
_PIVOTS = tl.constexpr(16)
_SAMPLED_LANES = tl.constexpr(1024)  # the cutoff of Gaussian logits to about 0.05
_SAMPLE_BISECTIONS = tl.constexpr(7)  # further ones are lost in the sample's own error


class FilteredRow(NamedTuple):
    """What the search for one row's cutoff works on."""

    source: RowSource
    scratch: Pointer  # for its list of blocks to read
    maxima: Tile  # of its blocks
    peak: Scalar
    scale: Scalar  # 1 / temperature


class StatsAbove(NamedTuple):
    """Of the logits above a pivot."""

    number: Scalar
    mass: Scalar
    least: Scalar
    greatest_other: Scalar  # of the logits that are not above it
    upper_mass: Scalar  # of those above a second, higher pivot


def scale_and_filter_reference(
    logits: torch.Tensor, info: SamplingBatchInfo
) -> tuple[torch.Tensor, torch.Tensor]:
    """(logits - maximum) / temperature with filtered ids at -inf, and which rows [B, R] failed.

    A row fails if it holds NaN or +inf, or nothing but -inf. It comes back as zeros.
    """
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    peaks = logits.amax(-1, keepdim=True)
    failed = ~peaks.isfinite()
    temperature = info.real(TEMPERATURE)
    scaled = (logits - peaks) / torch.where(temperature > 0, temperature, 1)
    if Features.FILTERED in info.features:
        top_k = info.integer(TOP_K)
        top_p = info.real(TOP_P)
        ranked, order = logits.sort(dim=-1, descending=True)
        last_rank = (top_k - 1) % logits.shape[-1]  # 0, no limit, becomes the last of all
        cutoff = ranked.gather(-1, last_rank.expand_as(peaks))
        masses = scaled.gather(-1, order).double().exp() * (ranked >= cutoff)
        running = masses.cumsum(-1)
        last_rank = (running < top_p * running[..., -1:]).sum(-1, keepdim=True)
        cutoff = torch.where(top_p < 1, ranked.gather(-1, last_rank), cutoff)
        removed = (logits < cutoff) | (scaled < info.real(MIN_P).log())
        scaled = scaled.masked_fill(removed, -math.inf)
    return scaled.masked_fill(failed, 0), failed[..., 0]


def filter_scratch(maxima: torch.Tensor, info: SamplingBatchInfo) -> torch.Tensor | None:
    """A buffer for each row's list of blocks to read, if the batch has filters."""
    if Features.FILTERED not in info.features:
        return None
    return torch.empty_like(maxima, dtype=torch.int32)


def filter_launch_options(vocab: int) -> dict[str, Any]:
    """Warps and registers for a kernel that searches for cutoffs."""
    # Unaligned rows are read an id at a time, which would spill inside the loops under the limit.
    return {"num_warps": _NUM_WARPS, "maxnreg": _MAX_REGISTERS if vocab % 16 == 0 else None}


@triton.jit
def has_filters(reals: Pointer, integers: Pointer, slot: Scalar) -> Scalar:
    return (tl.load(reals + slot * NUM_REALS + TEMPERATURE) > 0) & (
        (tl.load(integers + slot * NUM_INTEGERS + TOP_K) > 0)
        | (tl.load(reals + slot * NUM_REALS + TOP_P) < 1)
        | (tl.load(reals + slot * NUM_REALS + MIN_P) > 0)
    )


@triton.jit
def needs_sweep(maxima: Tile, pivot: Scalar) -> Scalar:
    """Whether `stats_above` reads the whole row for this pivot."""
    return tl.sum((maxima > pivot).to(tl.int32)) > _MAX_LISTED_BLOCKS


@triton.jit
def stats_above(row: FilteredRow, pivot: Scalar, upper_pivot: Scalar) -> StatsAbove:
    """One pass over the blocks that reach `pivot`. The compiler drops what goes unused."""
    source, scratch, maxima, peak, scale = row
    vocab = source.vocab
    reaches = maxima > pivot
    num_reaching = tl.sum(reaches.to(tl.int32))
    pivots = (pivot, upper_pivot)
    # A lane is one thread's load, so the loops reduce within threads only.
    lanes = tl.arange(0, _BLOCKS_PER_READ * _BLOCK_LANES)
    if num_reaching > _MAX_LISTED_BLOCKS:
        swept = _empty_stats(lanes.shape[0])
        for first_lane in range(0, tl.cdiv(vocab, LANE), lanes.shape[0]):
            logits = load_lanes(source, first_lane + lanes)
            swept = _update_stats(swept, logits, pivots, peak, scale)
        result = _reduce_stats(swept)
    else:
        offsets = tl.cumsum(reaches.to(tl.int32), axis=0)
        tl.store(scratch + offsets - 1, tl.arange(0, maxima.shape[0]), mask=reaches)
        tl.debug_barrier()
        listed = _empty_stats(lanes.shape[0])
        for first in range(0, num_reaching, _BLOCKS_PER_READ):
            offset = first + lanes // _BLOCK_LANES
            block = tl.load(scratch + offset, mask=offset < num_reaching, other=maxima.shape[0])
            logits = load_lanes(source, block * _BLOCK_LANES + lanes % _BLOCK_LANES)
            listed = _update_stats(listed, logits, pivots, peak, scale)
        result = _reduce_stats(listed)
    greatest_other = tl.maximum(result.greatest_other, tl.max(tl.where(reaches, LOWEST, maxima)))
    return StatsAbove(
        number=result.number,
        mass=result.mass,
        least=result.least,
        greatest_other=greatest_other,
        upper_mass=result.upper_mass,
    )


@triton.jit
def _empty_stats(LANES: tl.constexpr) -> StatsAbove:
    """For each lane on its own, until `_reduce_stats`."""
    zeros = tl.zeros([LANES], tl.float32)
    return StatsAbove(
        number=zeros,
        mass=zeros,
        least=zeros + float("inf"),
        greatest_other=zeros - float("inf"),
        upper_mass=zeros,
    )


@triton.jit
def _update_stats(
    stats: StatsAbove, values: Tile, pivots: Tile, peak: Scalar, scale: Scalar
) -> StatsAbove:
    above = values > pivots[0]
    masses = relative_mass(values, peak, scale)
    # A product with 0 or 1 fuses with the sum, and a selection does not.
    return StatsAbove(
        number=stats.number + tl.sum(tl.where(above, 1.0, 0.0), axis=1),
        mass=stats.mass + tl.sum(masses * tl.where(above, 1.0, 0.0), axis=1),
        least=tl.minimum(stats.least, tl.min(tl.where(above, values, float("inf")), axis=1)),
        greatest_other=tl.maximum(
            stats.greatest_other, tl.max(tl.where(above, LOWEST, values), axis=1)
        ),
        upper_mass=stats.upper_mass
        + tl.sum(masses * tl.where(values > pivots[1], 1.0, 0.0), axis=1),
    )


@triton.jit
def _reduce_stats(lanes: StatsAbove) -> StatsAbove:
    return StatsAbove(
        number=tl.sum(lanes.number),
        mass=tl.sum(lanes.mass),
        least=tl.min(lanes.least),
        greatest_other=tl.max(lanes.greatest_other),
        upper_mass=tl.sum(lanes.upper_mass),
    )


@triton.jit
def estimate_cutoff(row: FilteredRow, low: Scalar, high: Scalar, mass_below: Scalar) -> Scalar:
    """The level in the bracket with about `mass_below` under it, from evenly spaced lanes.

    A few logits hold much of the mass above a level, but many share the mass below it. A sample
    therefore measures the latter well.
    """
    source, _, _, peak, scale = row
    stride = tl.cdiv(source.vocab, _SAMPLED_LANES * LANE)
    values = load_lanes(source, tl.arange(0, _SAMPLED_LANES) * stride)
    masses = relative_mass(values, peak, scale)
    for _bisection in range(_SAMPLE_BISECTIONS):
        level = midpoint(low, high)
        sampled = tl.sum(tl.sum(tl.where(values <= level, masses, 0.0), axis=1))
        is_too_high = sampled * stride > mass_below
        low = tl.where(is_too_high, low, level)
        high = tl.where(is_too_high, level, high)
    return midpoint(low, high)


@triton.jit
def _narrow(
    row: FilteredRow, low: Scalar, high: Scalar, pivot: Scalar, goal: Scalar, BY_MASS: tl.constexpr
) -> tuple[Scalar, Scalar, Scalar, Scalar]:
    """Move one end of the bracket past `low <= pivot < high`; give the count and mass above too.

    The cutoff sought is the greatest logit such that it and those above it weigh at least `goal`.
    """
    count, mass, least_above, greatest_other, _ = stats_above(row, pivot, pivot)
    weight = mass if BY_MASS else count
    low = tl.where(weight >= goal, tl.minimum(least_above, high), low)
    high = tl.where(weight >= goal, high, tl.maximum(greatest_other, low))
    return low, tl.where(weight == goal, low, high), count, mass


@triton.jit
def midpoint(low: Scalar, high: Scalar) -> Scalar:
    middle = 0.5 * low + 0.5 * high
    return tl.where((middle >= low) & (middle < high), middle, low)


@triton.jit
def usable_pivot(estimate: Scalar, low: Scalar, high: Scalar, passes: Scalar) -> Scalar:
    """A pivot within the bracket. Bisecting on every other pass bounds the number of passes."""
    estimate = tl.where(estimate < low, low, estimate)
    return tl.where(
        (estimate < high) & ((passes < 4) | (passes % 2 == 1)), estimate, midpoint(low, high)
    )


@triton.jit
def top_p_cutoff(row: FilteredRow, low: Scalar, high: Scalar, goal: Scalar) -> Scalar:
    while low < high:
        low, high, _count, _mass = _narrow(row, low, high, midpoint(low, high), goal, True)
    return low


@triton.jit
def _top_k_cutoff(row: FilteredRow, low: Scalar, high: Scalar, k: Scalar) -> tuple[Scalar, Scalar]:
    """The cutoff, and the mass that it keeps if a pass has summed that, else 0.

    Counts fall about exponentially towards the peak, so their logarithms offset the next pivot.
    """
    # Estimates of how many logits are at least `low` and above `high`, until a pass counts them.
    from_low = k
    above_high = 0.5
    passes = 0
    kept = 0.0
    while low < high:
        pivot = low + (high - low) * (tl.log(from_low / k) / tl.log(from_low / above_high))
        pivot = usable_pivot(pivot, low, high, passes)
        low, high, count, mass = _narrow(row, low, high, pivot, k, False)
        kept = tl.where(count >= k, mass, kept)
        from_low = tl.where(count >= k, count, from_low)
        above_high = tl.where(count >= k, above_high, tl.maximum(count, 0.5))
        passes += 1
    return low, kept


@triton.jit
def _bracket_maxima(
    maxima: Tile, weights: Tile, goal: Scalar, peak: Scalar, depth: Scalar
) -> tuple[Scalar, Scalar]:
    """Two close levels: the blocks that reach the first weigh `goal`, and for the second less.

    Looks as far as `depth` below the peak. Where no level qualifies it gives LOWEST, or the peak.
    """
    reached = tl.full([], LOWEST, tl.float32)
    missed = peak
    start = peak - depth
    for _ in tl.static_range(2):
        levels = start + (missed - start) * (tl.arange(0, _PIVOTS) / _PIVOTS)
        totals = tl.sum(tl.where(maxima[None, :] >= levels[:, None], weights[None, :], 0.0), axis=1)
        reached = tl.maximum(reached, tl.max(tl.where(totals >= goal, levels, LOWEST)))
        missed = tl.minimum(missed, tl.min(tl.where(totals >= goal, peak, levels)))
        start = tl.maximum(start, reached)
    return reached, missed


@triton.jit
def bracket_cutoff(
    row: FilteredRow, masses: Tile, reals: Pointer, integers: Pointer, slot: Scalar
) -> tuple[Scalar, Scalar, Scalar, Scalar]:
    """(low, high, the mass that top-p must keep, out of how much). Only top-p leaves `low < high`.

    `masses` are the blocks' masses relative to the row's maximum.
    """
    source, _, maxima, peak, scale = row
    vocab = source.vocab
    top_k = tl.load(integers + slot * NUM_INTEGERS + TOP_K).to(tl.float32)
    top_p = tl.load(reals + slot * NUM_REALS + TOP_P)
    min_p = tl.load(reals + slot * NUM_REALS + MIN_P)
    low = tl.full([], LOWEST, tl.float32)
    kept = tl.sum(masses)
    if top_k > 0:
        # k blocks that reach a level hold k logits that do.
        ones = tl.full(maxima.shape, 1.0, tl.float32)
        floor, _unused = _bracket_maxima(maxima, ones, top_k, peak, 32.0)
        low, kept = _top_k_cutoff(row, floor, peak, top_k)
    high = low
    goal = 0.0
    total = 1.0
    if top_p < 1:
        total = kept if kept > 0 else mass_from(row, low)
        goal = top_p * total
        # All the logits below this floor together weigh less than what top-p removes.
        low = tl.maximum(low, peak + tl.log((1 - top_p) * total / (2.0 * vocab)) / scale)
        # The logits from a level up weigh no more than the blocks that hold them.
        _reached, high = _bracket_maxima(maxima, masses, goal, peak, tl.minimum(peak - low, 32.0))
    if min_p > 0:
        low = tl.maximum(low, peak + tl.log(min_p) / scale)
    return low, tl.maximum(high, low), goal, total


@triton.jit
def mass_from(row: FilteredRow, cutoff: Scalar) -> Scalar:
    """The mass of the logits that are at least `cutoff`."""
    # Neighbouring floats have neighbouring bits. Zero steps over the subnormals to be safe from
    # hardware that flushes them.
    bits = cutoff.to(tl.int32, bitcast=True)
    just_below = (bits + tl.where(cutoff > 0, -1, 1)).to(tl.float32, bitcast=True)
    pivot = tl.where(cutoff == 0, -1.2e-38, just_below)
    return stats_above(row, pivot, pivot).mass
