"""What a step and a prefill cost on the Llama-3.1-8B shape in bf16, FP8 and INT4. Needs a GPU.

python benchmarks/quantized_costs.py
"""

from typing import Any

import torch
from large_shape import large_config, without_prefill
from step_timing import step_ms, ttft_ms

from specframe.bench.cases import BenchCase, build_cases
from specframe.bench.options import BenchOptions

CONTEXT = 1024
LARGE_BATCH = 64
NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "adaptive": False}
FORMATS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "fp8": {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
    "int4": {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}},
}


def prepare(**overrides: Any) -> list[BenchCase]:
    configs = {
        f"{name}, 4 drafts": large_config(
            NGRAM, 0.0, max_model_len=2048, hf_overrides=overrides | quantization
        )
        for name, quantization in FORMATS.items()
    }
    options = BenchOptions(context=CONTEXT, sample=1, max_tokens=24, concurrency=[LARGE_BATCH])
    return build_cases(configs, options)


def measure(cases: list[BenchCase]) -> None:
    plain = [case for case in cases if case.name == case.baseline]
    print(torch.cuda.get_device_name())
    with without_prefill(cases):
        for batch, timed in [(1, cases), (LARGE_BATCH, plain)]:
            for name, milliseconds in step_ms(timed, batch, CONTEXT).items():
                print(f"batch {batch}, {name}: {milliseconds:.3f} ms a step")
    for case in plain:
        print(f"TTFT after {CONTEXT} tokens, {case.name}: {ttft_ms(case, CONTEXT):.1f} ms")


if __name__ == "__main__":
    measure(prepare())
