"""How long a new server keeps a stream waiting, and how soon `specframe generate` gives a token.

    python benchmarks/stalls.py gaps CONFIG QUESTIONS.jsonl [KEY=VALUE ...]
    python benchmarks/stalls.py start CONFIG [KEY=VALUE ...]

The keys are engine settings that override the config's, such as `model` and `load_format`. Run each
twice: the first run fills Triton's cache. `gaps` streams a mix of greedy, sampled, penalised,
logprob and grammar requests from the moment that the server is ready, at each concurrency in turn.
"""

import asyncio
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from serving import environment, send_chat, serving

from specframe.bench.run import frozen_gc
from specframe.config.prompt_files import read_prompts

CONCURRENCIES = (16, 1, 64)
SECONDS_EACH = 5.0
MAX_TOKENS = 128
GAP_LIMIT_MS = 50
SCHEMA = {
    "type": "object",
    "properties": {"summary": {"type": "string"}, "confidence": {"type": "integer"}},
    "required": ["summary", "confidence"],
}
MIX: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0, "logprobs": True, "top_logprobs": 5},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 40},
    {"temperature": 0, "structured_outputs": {"json": SCHEMA}},
    {"temperature": 0.8, "frequency_penalty": 0.5},
    {"temperature": 1, "structured_outputs": {"regex": r"The answer is [a-z ]{20,200}\."}},
]


def describe_waits(streams: list[list[float]]) -> str:
    """Each stream has the times of its request and its chunks, in ms after the clients' start."""
    first_token_waits = [times[1] - times[0] for times in streams]
    spans = [span for times in streams for span in itertools.pairwise(times[1:])]
    gaps = [later - earlier for earlier, later in spans]
    # This tells the clients' opening burst from a later stall.
    longest_began, _ = spans[np.argmax(gaps)]
    return (
        f"{len(streams)} requests, {len(gaps):,} gaps: "
        f"median {statistics.median(gaps):.1f} ms, p99 {np.percentile(gaps, 99):.1f}, "
        f"longest {max(gaps):.1f} (from {longest_began:,.0f} ms after the clients' start), "
        f"{sum(x > GAP_LIMIT_MS for x in gaps)} above {GAP_LIMIT_MS}; "
        f"longest wait for a first token {max(first_token_waits):.1f} ms"
    )


async def stream(reader: Any, writer: Any, fields: dict[str, Any]) -> list[float]:
    """The times of the request and of its chunks."""
    send_chat(writer, fields | {"stream": True, "max_tokens": MAX_TOKENS})
    times = [time.perf_counter()]
    if b" 200 " not in await reader.readuntil(b"\r\n\r\n"):
        sys.exit(f"a request was refused: {await reader.read(1000)!r}")
    while size := int(await reader.readline(), 16):
        chunk = await reader.readexactly(size + 2)
        if b'data: {"error"' in chunk:
            sys.exit(f"a request failed: {chunk!r}")
        if b'"choices"' in chunk:
            times.append(time.perf_counter())
    await reader.readline()
    return times


async def run_clients(port: int, requests: Iterator[dict[str, Any]], concurrency: int) -> str:
    streams = []
    started = time.perf_counter()

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**20)
        while time.perf_counter() < started + SECONDS_EACH:
            streams.append(await stream(reader, writer, next(requests)))
        writer.close()

    await asyncio.gather(*(client() for _ in range(concurrency)))
    return describe_waits([[1e3 * (each - started) for each in times] for times in streams])


@frozen_gc()
def gaps(port: int, questions: list[str]) -> None:
    requests = (
        {"messages": [{"role": "user", "content": question}], "seed": seed} | options
        for seed, question, options in zip(
            itertools.count(), itertools.cycle(questions), itertools.cycle(MIX)
        )
    )
    for concurrency in CONCURRENCIES:
        print(f"concurrency {concurrency}: {asyncio.run(run_clients(port, requests, concurrency))}")


def start(config: Path, **settings: str) -> None:
    command = [sys.executable, "-P", "-m", "specframe", "generate", "--config", config]
    command += ["--prompt", "Name three rivers.", "--seed", "0"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment(settings)) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.stdout.read()
    if process.returncode:
        sys.exit("the command failed")
    print(f"the first token came {seconds:.1f} s after the command")


def main(kind: str, config: Path, arguments: list[str]) -> None:
    if kind == "start":
        start(config, **dict(each.split("=", 1) for each in arguments))
        return
    questions = read_prompts(Path(arguments[0]))
    started = time.perf_counter()
    with serving(config, **dict(each.split("=", 1) for each in arguments[1:])) as port:
        print(f"the server was ready {time.perf_counter() - started:.1f} s after the command")
        gaps(port, questions)


if __name__ == "__main__":
    if len(sys.argv) < {"start": 3, "gaps": 4}.get("".join(sys.argv[1:2]), sys.maxsize):
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
