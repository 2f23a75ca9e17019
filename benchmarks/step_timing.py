"""Timing one step or one prefill on a GPU, and the floors that they are held against."""

import functools
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from verification import microseconds

from specframe.bench.cases import BenchCase
from specframe.bench.workload import BenchRequest
from specframe_kernels.decoder.gemm import gemm

ROUNDS = 3


def cublas_ms(weights: Sequence[torch.Tensor], num_rows: int) -> float:
    """A GEMM with each of `weights`, all in one graph."""
    rows = {w.shape[1]: w.new_empty(num_rows, w.shape[1]).normal_() for w in weights}

    def multiply() -> None:
        for weight in weights:
            F.linear(rows[weight.shape[1]], weight)

    return microseconds([multiply]) / 1e3


def bytes_per_ms() -> float:
    """The faster of a copy and a GEMM, each over 1 GiB."""
    source = torch.empty(2**17, 4096, dtype=torch.bfloat16, device="cuda").normal_()
    copying = microseconds([functools.partial(torch.empty_like(source).copy_, source)]) / 2
    reading = microseconds([functools.partial(gemm, source[:1], source, None)])
    return source.nbytes / min(copying, reading) * 1e3


def wave_of(case: BenchCase, batch: int, context: int) -> list[BenchRequest]:
    """The case's prompts in turn, each cut to `context` tokens."""
    requests = itertools.islice(itertools.cycle(case.requests), batch)
    return [replace(request, token_ids=request.token_ids[:context]) for request in requests]


def step_ms(
    cases: list[BenchCase], batch: int, context: int, *, rounds: int = ROUNDS
) -> dict[str, float]:
    """The median of the rounds. Their order alternates, since a hot card lowers its clock."""
    times: dict[str, list[float]] = {case.name: [] for case in cases}
    for index in range(rounds):
        for case in reversed(cases) if index % 2 else cases:
            result = case.backend.run(wave_of(case, batch, context))[-1]
            times[case.name].append(1e3 * result.decode_seconds / result.decode_steps)
    return {name: statistics.median(each) for name, each in times.items()}


def ttft_ms(case: BenchCase, context: int) -> float:
    wave = wave_of(case, 1, context)
    return min(1e3 * case.backend.run(wave)[0].ttft_seconds for _ in range(2))
