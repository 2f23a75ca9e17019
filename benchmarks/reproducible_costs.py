"""What `reproducible` adds to steps and prefills of the Llama-3.1-8B shape. Needs a 64 GB GPU.

python benchmarks/reproducible_costs.py

Only the GEMMs differ, so the context is short: that is where their share of a step is largest.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from large_shape import large_config, without_prefill
from step_timing import step_ms, ttft_ms

from specframe.bench.cases import BenchCase, build_cases
from specframe.bench.options import BenchOptions

CONTEXT = 32
OUTPUT_TOKENS = 12
ROUNDS = 6  # at its power limit, the card's clock varies by more than the setting costs
BATCHES = (1, 8, 32, 48, 64, 96, 128, 192, 256, 384, 512)
NUM_DRAFTS = 4
NGRAM = {"method": "ngram", "num_speculative_tokens": NUM_DRAFTS, "adaptive": False}
PREFILLS = (1024, 8192)


def prepare(batches: Sequence[int], prefills: Sequence[int], **settings: Any) -> list[BenchCase]:
    """Plain decoding and drafts with the setting, then both without."""
    settings |= {
        "max_model_len": max(prefills) + 128,
        "max_num_seqs": max(batches),
        "num_pages": (max(batches) * (CONTEXT + 64) + max(prefills)) // 16,
    }
    configs = {
        str(is_on): large_config(NGRAM, 0.0, reproducible=is_on, **settings)
        for is_on in (True, False)
    }
    options = BenchOptions(context=max(prefills), sample=1, max_tokens=OUTPUT_TOKENS)
    return build_cases(configs, options)


def measure(
    cases: list[BenchCase], batches: Sequence[int], prefills: Sequence[int]
) -> Iterator[str]:
    plain = cases[::2]
    steps = {batch: (plain, batch) for batch in batches}
    steps |= {batch * (1 + NUM_DRAFTS): (cases[1::2], batch) for batch in batches}
    with without_prefill(cases):
        for num_rows in sorted(x for x in steps if x <= max(batches)):
            times = step_ms(*steps[num_rows], CONTEXT, rounds=ROUNDS)
            yield describe(f"a step of {num_rows} rows", *times.values())
    for length in prefills:
        rounds = [[ttft_ms(case, length) for case in plain] for _ in range(2)]
        yield describe(f"TTFT after {length} tokens", *map(min, zip(*rounds, strict=True)))


def describe(name: str, with_it: float, without: float) -> str:
    return f"{name}: {with_it:.3f} ms against {without:.3f} ({with_it / without - 1:+.1%})"


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for line in measure(prepare(BATCHES, PREFILLS), BATCHES, PREFILLS):
        print(line, flush=True)
