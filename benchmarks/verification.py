"""Verification latency from bf16 logits, in microseconds per call inside a CUDA graph.

    python benchmarks/verification.py --json results.json [--peers flashinfer pytorch]

Vocabulary 128,256 and four drafts a request. Each figure is the median of 15 replays of a graph
whose calls rotate over 8 inputs (2 if a call takes over 2 ms).
Every draft is accepted, so no row can be skipped.
"""

import argparse
import functools
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from verification_peers import PEERS, Case, Pipeline

import specframe_kernels as kernels

VOCAB = 128256
ROWS = 5
NUM_INPUTS = 8
NUM_REPLAYS = 15
BATCHES = (1, 8, 64, 256)
SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature 1": {},
    "top-k 50, top-p 0.9": {"top_k": 50, "top_p": 0.9},
    "top-p 0.9": {"top_p": 0.9},
}
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "logit_bias": {7: 1.0}}


def zipf_ids(count: int) -> list[int]:
    """Token ids whose frequency falls with the id, roughly as in text."""
    generator = random.Random(count)
    return [int(VOCAB ** generator.random()) - 1 for _ in range(count)]


# The cost of penalties grows with the number of distinct ids in a request.
HISTORY = {"prompt_token_ids": zipf_ids(2000), "output_token_ids": zipf_ids(500)}
ADJUSTED_SETTINGS: dict[str, dict[str, Any]] = {
    "penalties and bias": PENALTIES,
    "penalties and bias, after 2,500 tokens": PENALTIES | HISTORY,
}


def gaussian_logits(batch: int) -> torch.Tensor:
    return 3 * torch.randn(batch, ROWS, VOCAB, device="cuda")


def peaked_logits(batch: int) -> torch.Tensor:
    """Synthetic, shaped like a model's: a power-law head, mostly at low ids, over a wide floor."""
    uniform = functools.partial(torch.rand, batch, ROWS, device="cuda")
    ranks = torch.arange(1, 257, device="cuda").log()
    head = 15 + 9 * uniform(1) - (1.2 + 1.8 * uniform(1)) * ranks
    ids = (VOCAB ** uniform(256)).long().clamp(max=VOCAB - 1)
    floor = 2 * torch.randn(batch, ROWS, VOCAB, device="cuda")
    return floor.scatter_reduce(-1, ids, head, "amax")


LOGITS = {"gaussian": gaussian_logits, "peaked": peaked_logits}


def microseconds(calls: list[Callable[[], object]]) -> float:
    for call in calls:
        call()
    torch.cuda.synchronize()
    started = time.perf_counter()
    calls[0]()
    torch.cuda.synchronize()
    # Short calls are repeated, so that the graph's own launch does not count.
    seconds = time.perf_counter() - started
    rounds = max(32 // len(calls), 1) if seconds < 1e-3 else 1
    calls = calls if seconds < 2e-3 else calls[:2]  # their inputs are far larger than L2 anyway
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls * rounds:
            call()
    graph.replay()
    times = []
    for _ in range(NUM_REPLAYS):
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end) / (len(calls) * rounds))
    return statistics.median(times)


def accepted_case(logits: torch.Tensor, options: dict[str, Any], first_seed: int) -> Case:
    """A case in which the `match` rule accepts every draft."""
    batch = len(logits)
    requests = [kernels.SamplingRequest(seed=first_seed + n, **options) for n in range(batch)]
    info = kernels.SamplingBatchInfo.from_requests(requests, VOCAB, "cuda")
    drafts = torch.zeros(batch, ROWS - 1, dtype=torch.int32, device="cuda")
    for _ in range(ROWS - 1):  # under penalties, a row's token depends on the drafts before it
        drafts = kernels.sample_tokens(logits, info, drafts).tokens[:, :-1].contiguous()
    assert kernels.verify_match(logits, drafts, info).num_accepted.min() == ROWS - 1
    return Case(logits=logits, drafts=drafts, info=info, options=requests[0])


def match(case: Case) -> Callable[[], object]:
    return lambda: kernels.verify_match(case.logits, case.drafts, case.info)


def rejection(case: Case) -> Callable[[], object]:
    return lambda: kernels.verify_rejection(case.logits, case.drafts, case.info)


def match_with_logprobs(case: Case) -> Callable[[], object]:
    def call() -> object:
        verdict = kernels.verify_match(case.logits, case.drafts, case.info)
        return kernels.token_logprobs(case.logits, verdict.tokens, 5)

    return call


def target_only_chain(batch: int) -> float:
    """The drop-in op on ready float32 probabilities, with random drafts and one input."""
    probs = gaussian_logits(batch).softmax(-1)
    integers = functools.partial(torch.randint, VOCAB, dtype=torch.int32, device="cuda")
    outputs = (integers((batch * ROWS,)), integers((batch, ROWS)), integers((batch,)))
    coins = (torch.rand(batch, ROWS, device="cuda"), torch.rand(batch, device="cuda"))
    op = kernels.chain_speculative_sampling_target_only
    call = functools.partial(op, *outputs, integers((batch, ROWS)), *coins, probs, enable_pdl=True)
    return microseconds([call])


def measure(peers: list[str]) -> Iterator[dict[str, Any]]:
    """Yield the table's rows. A pipeline that fails is reported and left out."""

    def row(setting: str, kind: str, pipeline: str, times: list[float]) -> dict[str, Any]:
        rounded = [round(each, 1) for each in times]
        return {"setting": setting, "logits": kind, "pipeline": pipeline, "microseconds": rounded}

    yield row("target-only chain op", "gaussian", "specframe", [*map(target_only_chain, BATCHES)])
    for kind, make_logits in LOGITS.items():
        inputs = [[make_logits(batch).bfloat16() for _ in range(NUM_INPUTS)] for batch in BATCHES]
        for setting, options in (SETTINGS | ADJUSTED_SETTINGS).items():
            cases = [
                [accepted_case(x, options, n * len(x)) for n, x in enumerate(of_batch)]
                for of_batch in inputs
            ]
            for name, pipeline in pipelines_for(setting, peers).items():
                try:
                    times = [microseconds([*map(pipeline, each)]) for each in cases]
                except Exception as error:
                    print(f"{name} failed on {setting}: {error}", file=sys.stderr)
                else:
                    yield row(setting, kind, name, times)


def pipelines_for(setting: str, peers: list[str]) -> dict[str, Pipeline]:
    pipelines: dict[str, Pipeline] = {"specframe": match}
    if setting == "temperature 1":
        pipelines["specframe, top-5 logprobs"] = match_with_logprobs
    if setting == "greedy":
        return pipelines | (PEERS["pytorch"] if "pytorch" in peers else {})
    if setting in SETTINGS:
        pipelines["specframe, rejection rule"] = rejection
        pipelines |= {name: each for peer in peers for name, each in PEERS[peer].items()}
    return pipelines


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", type=Path, help="where to write the figures")
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    args = parser.parse_args()
    torch.manual_seed(0)
    rows: list[dict[str, Any]] = []
    results = {"device": torch.cuda.get_device_name(), "batches": BATCHES, "rows": rows}
    print(results["device"])
    print("| Setting | Logits | Pipeline |", " | ".join(map(str, BATCHES)), "|")
    print("|---" * (3 + len(BATCHES)) + "|")
    for row in measure(args.peers):
        rows.append(row)
        *labels, times = row.values()
        print("|", " | ".join([*labels, *map(str, times)]), "|", flush=True)
        if args.json:
            args.json.write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main()
