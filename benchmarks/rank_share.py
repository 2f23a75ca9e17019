"""One rank's share of a step on the Llama-3.1-70B shape at size 4. Needs one GPU with 48 GB.

python benchmarks/rank_share.py

The times are of compute only: no other rank runs, and what it would send is a local copy.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from large_shape import SHAPES, large_config, without_prefill
from step_timing import step_ms

from specframe.bench import cases as bench_cases
from specframe.bench.options import BenchOptions
from specframe.config.settings import Settings
from specframe.contract.context import Target
from specframe.core.mapping import Mapping
from specframe.engine import target as engine_target
from specframe.layers import collectives

SIZE = 4
CONTEXT = 1024
TREE = {
    "method": "eagle3",
    "model": str(SHAPES / "llama-3.1-70b-eagle3"),
    "num_speculative_tokens": 5,
    "max_total_draft_tokens": 31,
    "adaptive": False,
}


@contextlib.contextmanager
def as_lone_rank() -> Iterator[None]:
    def resolve(settings: Settings) -> Target:
        mapping = Mapping(size=SIZE, group=mock.sentinel.group)
        return replace(engine_target.resolve_target(settings), mapping=mapping)

    def gather(gathered: torch.Tensor, own: torch.Tensor, group: object) -> None:
        gathered.view(SIZE, -1).copy_(own)

    # A mock would keep every tensor that it is called with.
    no_traffic = SimpleNamespace(
        all_reduce=lambda tensor, group: None,
        broadcast=lambda tensor, group, group_src: None,
        all_to_all_single=lambda slices, own, group: slices.copy_(own),
    )
    with (
        mock.patch.object(bench_cases, "resolve_target", resolve),
        mock.patch.object(engine_target, "min_weight_bytes", return_value=0),
        mock.patch.object(collectives, "dist", no_traffic),
        mock.patch.object(collectives, "_all_gather_single", gather),
    ):
        yield


def measure(speculative: dict[str, Any], **settings: Any) -> dict[str, float]:
    config = large_config(speculative, shape="llama-3.1-70b", **settings)
    options = BenchOptions(context=CONTEXT, sample=1, max_tokens=24)
    with as_lone_rank():
        cases = bench_cases.build_cases({"a tree of 31 nodes": config}, options)
        with without_prefill(cases):
            return step_ms(cases, 1, CONTEXT)


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, one rank of {SIZE}, compute only")
    for name, milliseconds in measure(TREE, max_model_len=2048).items():
        print(f"{name}: {milliseconds:.2f} ms a step")
