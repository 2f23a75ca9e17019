"""The run itself. Contestants take turns on each wave, so that drift hits them all alike."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import track

from specframe.bench.contestants import Answer, EngineContestant
from specframe.bench.lineup import Entrant
from specframe.bench.results import Result, acceptance_between, summarise
from specframe.bench.workload import warm_up, waves


@contextmanager
def without_long_collections() -> Iterator[None]:
    """A full garbage collection can take longer than a wave, and would fall on one contestant."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def race(
    entrants: Sequence[Entrant], concurrency: int, split_time: bool = True
) -> Iterator[Result]:
    entrants = [
        x for x in entrants if concurrency == 1 or isinstance(x.contestant, EngineContestant)
    ]
    waves_of = {each.name: waves(each.asks, concurrency) for each in entrants}
    for entrant in entrants:
        entrant.contestant.answer(warm_up(waves_of[entrant.name][0]))

    before = {each.name: each.contestant.draft_counts() for each in entrants}
    answers: dict[str, list[list[Answer]]] = {each.name: [] for each in entrants}
    indices, console = range(len(waves_of[entrants[0].name])), Console(stderr=True)
    # Redrawn between waves only: a thread of its own would disturb the timing.
    bar: dict[str, Any] = {"auto_refresh": False, "disable": not console.is_terminal}
    label = f"concurrency {concurrency}"
    with without_long_collections():
        for index in track(indices, label, console=console, transient=True, **bar):
            first = index % len(entrants)
            for each in [*entrants[first:], *entrants[:first]]:
                answers[each.name].append(each.contestant.answer(waves_of[each.name][index]))

    for entrant in entrants:
        name, after = entrant.name, entrant.contestant.draft_counts()
        wave = waves_of[name][0]
        yield summarise(
            name,
            answers[name],
            answers[entrant.baseline],
            simulated=entrant.is_simulated,
            compares_text=entrant.draws_as_plain,
            acceptance_by_position={
                x: acceptance_between(before[name][x], after[x]) for x in after
            },
            ms_by_phase=entrant.contestant.milliseconds_by_phase(wave) if split_time else {},
        )
