"""What a step costs on 16 layers of the Qwen3-30B-A3B shape. Needs a GPU.

python benchmarks/mixture_costs.py

The prompts differ, so that the rows choose experts independently. A random MTP module is useless as
it is. Forcing an acceptance rate would fold the tokens into a few ids, which share their experts.
"""

from typing import Any

import torch
from large_shape import large_config, without_prefill
from step_timing import step_ms

from specframe.bench.cases import BenchCase, build_cases
from specframe.bench.options import BenchOptions

CONTEXT = 1024
BATCHES = (1, 8, 32)
ROUNDS = 5  # in the first, the adaptive policy has yet to learn that the drafter is useless
MTP = {"method": "mtp", "num_speculative_tokens": 3}


def prepare(**settings: Any) -> list[BenchCase]:
    settings |= {"shape": "qwen3-30b-a3b", "max_model_len": 2048}
    configs = {
        "3 drafts": large_config(MTP | {"adaptive": False}, **settings),
        "a useless drafter, adaptive": large_config(MTP, **settings),
    }
    options = BenchOptions(context=CONTEXT, sample=max(BATCHES), concurrency=list(BATCHES))
    return build_cases(configs, options)


def measure(cases: list[BenchCase]) -> None:
    print(torch.cuda.get_device_name())
    with without_prefill(cases):
        for batch in BATCHES:
            for name, milliseconds in step_ms(cases, batch, CONTEXT, rounds=ROUNDS).items():
                print(f"batch {batch}, {name}: {milliseconds:.3f} ms a step")


if __name__ == "__main__":
    measure(prepare())
