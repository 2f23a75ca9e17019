"""The timed run. The cases take turns on each wave, so that drift affects them all alike."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import track

from specframe.bench.backends import EngineBackend, RequestResult
from specframe.bench.cases import BenchCase
from specframe.bench.results import Result, acceptance_between, summarise
from specframe.bench.workload import warm_up_wave, waves


@contextmanager
def frozen_gc() -> Iterator[None]:
    """A full garbage collection can take longer than a wave, and would fall on one case."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def run_benchmark(
    cases: Sequence[BenchCase], concurrency: int, *, time_phases: bool = True
) -> Iterator[Result]:
    cases = [case for case in cases if concurrency == 1 or isinstance(case.backend, EngineBackend)]
    waves_of = {case.name: waves(case.requests, concurrency) for case in cases}
    for case in cases:
        case.backend.run_untimed(warm_up_wave(waves_of[case.name][0], case.target.checkpoint))

    counts_before = {case.name: case.backend.draft_counts() for case in cases}
    sizes_before = {case.name: case.backend.draft_sizes() for case in cases}
    results: dict[str, list[list[RequestResult]]] = {case.name: [] for case in cases}
    console = Console(stderr=True)
    wave_indices = track(
        range(len(waves_of[cases[0].name])),
        description=f"concurrency {concurrency}",
        console=console,
        transient=True,
        auto_refresh=False,  # a thread that redraws the bar would disturb the timing
        disable=not console.is_terminal,
    )
    with frozen_gc():
        for index in wave_indices:
            first = index % len(cases)
            for case in [*cases[first:], *cases[:first]]:
                results[case.name].append(case.backend.run(waves_of[case.name][index]))

    for case in cases:
        before = counts_before[case.name]
        after = case.backend.draft_counts()
        yield summarise(
            case.name,
            results[case.name],
            results[case.baseline],
            simulated=case.is_simulated,
            compares_text=case.compares_text,
            drafts={name: after[name].num_drafts - before[name].num_drafts for name in after},
            acceptance_by_position={
                name: acceptance_between(before[name], after[name]) for name in after
            },
            draft_sizes=case.backend.draft_sizes() - sizes_before[case.name],
            ms_by_phase=case.backend.ms_by_phase(waves_of[case.name][0]) if time_phases else {},
        )
