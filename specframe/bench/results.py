"""A benchmark's statistics. The fields of these classes are the keys of its JSON."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from specframe.bench.backends import RequestResult
from specframe.spec_decode.metrics import DraftCounts
from specframe.spec_decode.trees import DraftSize

Wave = Sequence[RequestResult]


@dataclass(frozen=True, kw_only=True)
class GroupResult:
    tokens_per_second: float  # of one request
    speed_up: float
    tokens_per_step: float  # the acceptance length


@dataclass(frozen=True, kw_only=True)
class Percentiles:
    p50: float
    p99: float


@dataclass(frozen=True, kw_only=True)
class DraftSizeShare:
    depth: int  # or a chain's length
    nodes: int  # 0 for a chain
    share: float  # of the decode steps


@dataclass(frozen=True, kw_only=True)
class Result:
    name: str
    concurrency: int
    simulated: bool
    tokens_per_second: float
    speed_up: float
    speed_up_interval: tuple[float, float]  # 95%
    waves: int
    tokens_per_step: float  # the acceptance length
    tokens_per_second_with_prefill: float
    median_ms_to_first_token: float
    ttft_ms: Percentiles
    tpot_ms: Percentiles
    draft_sizes: list[DraftSizeShare]  # the commonest first
    ms_by_phase: dict[str, float]
    answers: int
    answers_equal_to_plain: int | None
    drafts: dict[str, int]  # by drafter
    acceptance_by_position: dict[str, list[float]]  # by drafter, as shares of its drafts
    groups: dict[str, GroupResult]


def summarise(
    name: str,
    waves: Sequence[Wave],
    plain_waves: Sequence[Wave],
    *,
    simulated: bool,
    compares_text: bool = True,
    ms_by_phase: dict[str, float],
    drafts: dict[str, int],
    acceptance_by_position: dict[str, list[float]],
    draft_sizes: Counter[DraftSize],
) -> Result:
    results = [result for wave in waves for result in wave]
    plain_results = [result for wave in plain_waves for result in wave]
    totals = np.hstack([_wave_totals(waves), _wave_totals(plain_waves)])  # [waves, 4]
    pairs = zip(results, plain_results, strict=True)
    num_equal = sum(result.token_ids == plain.token_ids for result, plain in pairs)
    ttft_ms = _percentiles_in_ms([result.ttft_seconds for result in results])
    return Result(
        name=name,
        concurrency=len(waves[0]),
        simulated=simulated,
        tokens_per_second=_ratio(*totals.sum(0)[:2]),
        speed_up=_speed_up(*totals.sum(0)),
        speed_up_interval=_speed_up_interval(totals),
        waves=len(waves),
        tokens_per_step=_acceptance_length(results),
        tokens_per_second_with_prefill=_ratio(
            sum(len(result.token_ids) for result in results),
            sum(max(result.seconds for result in wave) for wave in waves),
        ),
        median_ms_to_first_token=ttft_ms.p50,
        ttft_ms=ttft_ms,
        tpot_ms=_percentiles_in_ms([_tpot(x) for x in results if len(x.token_ids) > 1]),
        draft_sizes=[
            DraftSizeShare(
                depth=size.depth, nodes=size.num_nodes, share=count / draft_sizes.total()
            )
            for size, count in draft_sizes.most_common()
        ],
        ms_by_phase=ms_by_phase,
        answers=len(results),
        answers_equal_to_plain=num_equal if compares_text else None,
        drafts=drafts,
        acceptance_by_position=acceptance_by_position,
        groups={
            group: _group_result(group, results, plain_results)
            for group in dict.fromkeys(result.group for result in results)
        },
    )


def acceptance_between(before: DraftCounts, after: DraftCounts) -> list[float]:
    pairs = zip(before.num_accepted_tokens_per_pos, after.num_accepted_tokens_per_pos, strict=True)
    return [_ratio(now - then, after.num_drafts - before.num_drafts) for then, now in pairs]


def _tpot(result: RequestResult) -> float:
    return (result.seconds - result.ttft_seconds) / (len(result.token_ids) - 1)


def _percentiles_in_ms(seconds: Sequence[float]) -> Percentiles:
    p50, p99 = np.percentile(seconds or [0.0], [50, 99]).tolist()
    return Percentiles(p50=1e3 * p50, p99=1e3 * p99)


def _wave_totals(waves: Sequence[Wave]) -> list[tuple[int, float]]:
    """Each wave's tokens and seconds. It lasts until its last request ends."""
    return [
        (sum(each.decode_tokens for each in wave), max(each.decode_seconds for each in wave))
        for wave in waves
    ]


def _speed_up_interval(totals: np.ndarray) -> tuple[float, float]:
    """The jackknife's standard error times Student's t, which widens it when waves are few."""
    num_waves = len(totals)
    speed_up = _speed_up(*totals.sum(0))
    without_each = [_speed_up(*rest) for rest in totals.sum(0) - totals]
    standard_error = math.sqrt((num_waves - 1) * np.var(without_each))
    # NumPy can sample the distribution, but has no quantile function for it.
    t_samples = np.random.default_rng(0).standard_t(num_waves - 1, size=200_000)
    margin = float(np.quantile(abs(t_samples), 0.95)) * standard_error
    return max(speed_up - margin, 0.0), speed_up + margin


def _group_result(
    group: str, results: Sequence[RequestResult], plain_results: Sequence[RequestResult]
) -> GroupResult:
    results = [result for result in results if result.group == group]
    rate = _tokens_per_second(results)
    plain_rate = _tokens_per_second([result for result in plain_results if result.group == group])
    return GroupResult(
        tokens_per_second=rate,
        speed_up=_ratio(rate, plain_rate),
        tokens_per_step=_acceptance_length(results),
    )


def _tokens_per_second(results: Sequence[RequestResult]) -> float:
    num_tokens = sum(result.decode_tokens for result in results)
    return _ratio(num_tokens, sum(result.decode_seconds for result in results))


def _acceptance_length(results: Sequence[RequestResult]) -> float:
    num_tokens = sum(result.decode_tokens for result in results)
    return _ratio(num_tokens, sum(result.decode_steps for result in results))


def _speed_up(tokens: float, seconds: float, plain_tokens: float, plain_seconds: float) -> float:
    return _ratio(_ratio(tokens, seconds), _ratio(plain_tokens, plain_seconds))


def _ratio(part: float, whole: float) -> float:
    """0 where there was nothing to measure, as when every output is one token long."""
    return float(part / whole) if whole else 0.0
