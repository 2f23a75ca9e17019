"""Step and prefill times of specframe and vLLM on large shapes with random weights. Needs a GPU.

python benchmarks/beside_vllm.py plain eagle3

Each engine has a process. All start at once and stay alive, and then they take turns, so the cases
and `--engines` that are named must fit the card together.

A step is the time for 66 tokens less that for 2, over 64. Its prompts are in the prefix cache, so
that the whole batch decodes together. Random heads have no draft accepted, so there a step is a
token too. A prefill is the time for a new prompt and 2 tokens. vLLM can stall for a second in its
first rounds at a batch size, so the rounds go on until the last three have no stall.

Our random routers spread the rows evenly over the experts. vLLM's may spread them less, which
favours it. VLLM_MOE_ROUTING_SIMULATION_STRATEGY=uniform_random forces the spread, at some cost.
"""

import argparse
import contextlib
import importlib
import importlib.metadata
import itertools
import json
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

SHAPES = Path(__file__).with_name("shapes")
ENGINES = ("specframe", "vllm")
FEW_TOKENS = 2
MANY_TOKENS = 66
PAGE_SIZE = 16
WARM_UPS = 2  # which compile, capture and fill the prefix cache
ROUNDS = 3
MAX_ROUNDS = 20
STALL_MS = 500  # a round that takes this much longer than the fastest has stalled
VLLM_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # These two would compile for minutes.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}


@dataclass(frozen=True)
class Case:
    model: Path
    points: Sequence[tuple[int, int]]  # the batch size, and the tokens of context
    settings: dict[str, Any] = field(default_factory=dict)


_LLAMA = SHAPES / "llama-3.1-8b"
_HEAD = str(SHAPES / "llama-3.1-8b-eagle3")
_EAGLE3 = {"method": "eagle3", "model": _HEAD, "num_speculative_tokens": 4}
_UP_TO_32 = [(1, 1024), (8, 1024), (32, 1024)]
CASES = {
    "plain": Case(_LLAMA, [(1, 1024), (8, 1024), (64, 1024), (1, 8192), (1, 32768)]),
    "large-batch": Case(_LLAMA, [(256, 1024)]),
    "eagle3": Case(_LLAMA, _UP_TO_32, {"speculative_config": _EAGLE3}),
    "fp8": Case(_LLAMA, [(1, 1024), (64, 1024)], {"quantization": "fp8"}),
    "mixture": Case(SHAPES / "qwen3-30b-a3b", _UP_TO_32),
}


def settings_for(engine: str, case: Case) -> dict[str, Any]:
    """Both get a pool that just holds the largest batch."""
    room = MANY_TOKENS + 4 * PAGE_SIZE
    num_pages = max(batch * (context + room) for batch, context in case.points) // PAGE_SIZE
    settings = case.settings | {
        "model": str(case.model),
        "load_format": "dummy",
        "block_size": PAGE_SIZE,
        "max_num_seqs": max(batch for batch, _ in case.points),
        "max_model_len": max(context for _, context in case.points) + room,
    }
    if engine == "specframe":
        if "speculative_config" in settings:  # vLLM's length is fixed
            settings["speculative_config"] = settings["speculative_config"] | {"adaptive": False}
        return settings | {"num_pages": num_pages}
    if "speculative_config" in settings:
        settings["worker_extension_cls"] = "vllm_own_head.WorkerExtension"
    config = read_config(case)
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    num_layers = config["num_hidden_layers"] + ("speculative_config" in settings)
    token_bytes = num_layers * 2 * config["num_key_value_heads"] * head_dim * 2
    return settings | {
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "gpu_memory_utilization": 0.05,  # it only checks that this much is free
        "kv_cache_memory_bytes": num_pages * PAGE_SIZE * token_bytes,
    }


def read_config(case: Case) -> dict[str, Any]:
    return json.loads((case.model / "config.json").read_text())


def serve_timings(engine: str, case: Case, link: Connection) -> None:
    """Sends its version when it is ready, and then the seconds for each batch that it gets."""
    if engine == "vllm":
        os.environ.update(VLLM_VARIABLES)
    module = importlib.import_module(engine)
    llm = module.LLM(**settings_for(engine, case))
    link.send(importlib.metadata.version(engine))
    for prompts, num_tokens in until_closed(link):
        params = module.SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True)
        started = time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - started
        assert all(len(each.outputs[0].token_ids) == num_tokens for each in outputs)
        link.send(seconds)


def until_closed(link: Connection) -> Iterator[Any]:
    with contextlib.suppress(EOFError):
        while True:
            yield link.recv()


def start(engine: str, case: Case) -> Connection:
    context = multiprocessing.get_context("spawn")
    link, far_end = context.Pipe()
    with far_end:
        context.Process(target=serve_timings, args=(engine, case, far_end)).start()
    return link


def compare(case: Case, links: dict[str, Connection]) -> Iterator[str]:
    ids = range(read_config(case)["vocab_size"])
    draw = random.Random(0).choices
    for batch, context in case.points:
        prompts = [{"prompt_token_ids": draw(ids, k=context)} for _ in range(batch)]
        few = median_ms(links, itertools.repeat(prompts), FEW_TOKENS)
        many = median_ms(links, itertools.repeat(prompts), MANY_TOKENS)
        for engine in links:
            step = (many[engine] - few[engine]) / (MANY_TOKENS - FEW_TOKENS)
            yield f"batch {batch}, context {context}, {engine}: {step:.3f} ms a step"
        if batch == 1:
            new = ([{"prompt_token_ids": draw(ids, k=context)}] for _ in itertools.count())
            for engine, prefill in median_ms(links, new, FEW_TOKENS).items():
                yield f"prefill of {context}, {engine}: {prefill:.1f} ms"


def median_ms(
    links: dict[str, Connection], batches: Iterable[object], num_tokens: int
) -> dict[str, float]:
    times: dict[str, list[float]] = {engine: [] for engine in links}
    for index, prompts in enumerate(itertools.islice(batches, MAX_ROUNDS), start=1):
        for engine, link in links.items():
            link.send((prompts, num_tokens))
            times[engine].append(1e3 * link.recv())
        latest = {engine: each[-ROUNDS:] for engine, each in times.items()}
        is_steady = all(max(latest[x]) < min(times[x]) + STALL_MS for x in links)
        if index >= WARM_UPS + ROUNDS and is_steady:
            return {engine: statistics.median(each) for engine, each in latest.items()}
    raise RuntimeError(f"an engine kept stalling; the rounds took these ms: {times}")


def main(names: Sequence[str], engines: Sequence[str]) -> None:
    started = {(name, x): start(x, CASES[name]) for name in names for x in engines}
    ready: dict[str, dict[str, Connection]] = {name: {} for name in names}
    for (name, engine), link in started.items():
        try:
            ready[name][f"{engine} {link.recv()}"] = link
        except EOFError:
            print(f"{name}: {engine} did not start", flush=True)
    try:
        for name, links in ready.items():
            for line in compare(CASES[name], links):
                print(f"{name}, {line}", flush=True)
    finally:
        for link in started.values():
            link.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    arguments = parser.parse_args()
    main(arguments.cases, arguments.engines)
