"""What a step costs on the Llama-3.1-8B shape, against its GEMMs alone. Needs a GPU.

python benchmarks/step_costs.py
"""

import functools
import time
from typing import Any

import torch
from large_shape import EAGLE3, large_config, without_prefill
from step_timing import bytes_per_ms, cublas_ms, step_ms, ttft_ms

from specframe.bench.cases import BenchCase, build_cases
from specframe.bench.options import BenchOptions
from specframe.contract.context import Target

OUTPUT_TOKENS = 24
CONTEXT = 1024
LONG_CONTEXT = 16384
BATCHES = (1, 8, 64)
FIXED = {"num_speculative_tokens": 4, "adaptive": False}
TREE = {"num_speculative_tokens": 5, "max_total_draft_tokens": 32, "adaptive": False}


def gemm_weights(target: Target) -> list[torch.Tensor]:
    """Random weights for each GEMM of a step. The layers share theirs, which far exceed the L2."""
    config = target.checkpoint.config
    hidden_size = config.hidden_size
    kv_size = hidden_size // config.num_attention_heads * config.num_key_value_heads
    random = functools.partial(torch.randn, dtype=target.dtype, device=target.device)
    layer = [
        random(hidden_size + 2 * kv_size, hidden_size),
        random(hidden_size, hidden_size),
        random(2 * config.intermediate_size, hidden_size),
        random(hidden_size, config.intermediate_size),
    ]
    return [*layer * config.num_hidden_layers, random(config.vocab_size, hidden_size)]


def prepare() -> list[BenchCase]:
    settings: dict[str, Any] = {
        "max_model_len": 20000,
        "max_num_seqs": max(BATCHES),
        "num_pages": max(LONG_CONTEXT + 1024, max(BATCHES) * 1100) // 16,
    }
    ngram = {"method": "ngram"} | FIXED
    configs = {
        "ngram": large_config(ngram, 0.0, **settings),
        "eagle3": large_config(EAGLE3 | FIXED, 0.0, **settings),
        "eagle3, tree": large_config(EAGLE3 | TREE, **settings),
    }
    options = BenchOptions(context=LONG_CONTEXT, sample=1, max_tokens=OUTPUT_TOKENS)
    return build_cases(configs, options)


def measure(cases: list[BenchCase]) -> None:
    started = time.perf_counter()
    plain = cases[0]
    print(torch.cuda.get_device_name())
    print(f"GEMMs alone: {cublas_ms(gemm_weights(plain.target), num_rows=1):.3f} ms")
    with without_prefill(cases):
        for batch in BATCHES:
            for name, milliseconds in step_ms(cases, batch, CONTEXT).items():
                print(f"batch {batch}, {name}: {milliseconds:.3f} ms a step")
        long = step_ms([plain], 1, LONG_CONTEXT)[plain.name]
    layers = plain.backend.engine.runner.kv_layers
    added_bytes = sum(layer[:, :, : LONG_CONTEXT - CONTEXT].nbytes for layer in layers)
    reading = added_bytes / bytes_per_ms()
    print(f"{LONG_CONTEXT} tokens: {long:.3f} ms a step; the added KV is read in {reading:.3f} ms")
    print(f"TTFT after {CONTEXT} tokens: {ttft_ms(plain, CONTEXT):.1f} ms")
    print(f"measured in {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    measure(prepare())
