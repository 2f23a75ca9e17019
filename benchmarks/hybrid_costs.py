"""What a step and a prefill cost on the Qwen3.5-27B shape. Needs a GPU with 64 GB.

python benchmarks/hybrid_costs.py
"""

import functools
import math
from typing import Any

import torch
from large_shape import large_config
from step_timing import bytes_per_ms, cublas_ms, step_ms, ttft_ms

from specframe.bench.cases import BenchCase, build_cases
from specframe.bench.options import BenchOptions
from specframe.contract.context import Target
from specframe.core.cache_spec import RecurrentShape

CONTEXT = 1024
PREFILL = 4096
MTP = {"method": "mtp", "num_speculative_tokens": 3, "adaptive": False}


def layer_weights(target: Target) -> list[torch.Tensor]:
    """Random weights for each GEMM of the layers. Layers of one kind share theirs."""
    config = target.checkpoint.config
    width = config.hidden_size
    random = functools.partial(torch.randn, dtype=target.dtype, device=target.device)
    query_size = config.num_attention_heads * config.head_dim
    kv_size = config.num_key_value_heads * config.head_dim
    key_size = config.linear_num_key_heads * config.linear_key_head_dim
    value_size = config.linear_num_value_heads * config.linear_value_head_dim
    gate_size = 2 * config.linear_num_value_heads
    mixers = {
        "full_attention": [random(2 * query_size + 2 * kv_size, width), random(width, query_size)],
        "linear_attention": [
            random(2 * key_size + 2 * value_size + gate_size, width),
            random(width, value_size),
        ],
    }
    mlp = [random(2 * config.intermediate_size, width), random(width, config.intermediate_size)]
    return [weight for kind in config.layer_types for weight in (*mixers[kind], *mlp)]


def cache_bytes(target: Target) -> int:
    """Of one request's recurrent states, and of its KV after `CONTEXT` tokens."""
    total = 0
    for spec in target.cache_specs_of(target.checkpoint):
        if isinstance(spec, RecurrentShape):
            total += math.prod(spec.state) * torch.float32.itemsize
        else:
            total += 2 * CONTEXT * math.prod(spec) * target.dtype.itemsize
    return total


def prepare(**settings: Any) -> list[BenchCase]:
    config = large_config(MTP, 0.0, shape="qwen3.5-27b", max_model_len=PREFILL + 256, **settings)
    return build_cases({"mtp": config}, BenchOptions(context=PREFILL, sample=1, max_tokens=16))


def measure(cases: list[BenchCase]) -> None:
    plain = cases[0]
    target = plain.target
    config = target.checkpoint.config
    weights = layer_weights(target)
    head_bytes = config.vocab_size * config.hidden_size * target.dtype.itemsize
    step_bytes = sum(weight.nbytes for weight in weights) + head_bytes + cache_bytes(target)
    print(torch.cuda.get_device_name())
    print(f"reading {step_bytes / 1e9:.1f} GB once: {step_bytes / bytes_per_ms():.2f} ms")
    for name, milliseconds in step_ms(cases, 1, CONTEXT).items():
        print(f"{name}: {milliseconds:.2f} ms a step")
    print(f"TTFT after {PREFILL} tokens: {ttft_ms(plain, PREFILL):.0f} ms")
    print(f"its GEMMs alone: {cublas_ms(weights, PREFILL):.0f} ms")


if __name__ == "__main__":
    measure(prepare())
