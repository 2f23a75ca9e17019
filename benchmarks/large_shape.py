"""Large models' shapes with random weights, for the benchmarks that time them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from specframe.bench.cases import BenchCase, BenchConfig
from specframe.config.settings import load_settings
from specframe.scheduler.output import SchedulerOutput
from specframe.scheduler.request import Allocation
from specframe.scheduler.scheduler import Scheduler

SHAPES = Path(__file__).with_name("shapes")
EAGLE3 = {"method": "eagle3", "model": str(SHAPES / "llama-3.1-8b-eagle3")}


def large_config(
    speculative: Any = None,
    rate: float | None = None,
    *,
    shape: str = "llama-3.1-8b",
    **settings: Any,
) -> BenchConfig:
    settings = {"model": str(SHAPES / shape), "load_format": "dummy"} | settings
    loaded = load_settings(None, settings | {"speculative_config": speculative})
    return BenchConfig(settings=loaded, acceptance_rate=rate)


@contextlib.contextmanager
def without_prefill(cases: list[BenchCase]) -> Iterator[None]:
    """Random values stand in for each prompt's KV: computing it would take most of the run."""
    caches = {}
    for case in cases:
        engine = case.backend.engine
        drafters = [entry.context.kv_layers for entry in engine.spec.entries]
        for layers in (engine.runner.kv_layers, *drafters):
            caches |= {id(layer): layer for layer in layers}
    for layer in caches.values():
        if layer.is_floating_point():
            layer.normal_()
        else:  # a recurrent layer's entries, which only a prefill would clear
            layer.zero_()
    add_chunk = Scheduler._add_chunk

    def last_token_only(allocation: Allocation, budget: int, output: SchedulerOutput) -> int:
        allocation.num_prefilled = max(allocation.num_prefilled, allocation.prefill_len - 1)
        return add_chunk(allocation, budget, output)

    with mock.patch.object(Scheduler, "_add_chunk", staticmethod(last_token_only)):
        yield
