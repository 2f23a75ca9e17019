"""The server against the offline engine, and a chat's second turn against a cold one.

    python benchmarks/serving.py throughput CONFIG QUESTIONS.jsonl
    python benchmarks/serving.py turns CONFIG QUESTIONS.jsonl

Throughput counts output tokens over the whole time, prefill included: greedy, up to 128 tokens, at
concurrency 64, without the prefix cache. For turns, the history is 2,000 tokens of the prompts.
"""

import asyncio
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specframe import LLM, Checkpoint, SamplingParams
from specframe.bench.run import frozen_gc
from specframe.config.prompt_files import read_prompts
from specframe.config.settings import load_settings

CONCURRENCY = 64
ROUNDS = 3
HISTORY_TOKENS = 2000
SETTINGS = {"max_num_seqs": CONCURRENCY, "num_pages": 8192, "enable_prefix_caching": False}


def environment(settings: dict[str, Any]) -> dict[str, str]:
    """For a command whose config these settings override."""
    return os.environ | {f"SPECFRAME_{key.upper()}": str(value) for key, value in settings.items()}


@contextlib.contextmanager
def serving(config: Path, **settings: Any) -> Iterator[int]:
    """Run a server, and yield its port."""
    command = [sys.executable, "-P", "-m", "specframe", "serve", "--config", config, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment(settings)) as server:
        try:
            for line in server.stderr:
                sys.stderr.buffer.write(line)
                if b"url=" in line:
                    break
            else:
                sys.exit("the server did not start")
            threading.Thread(target=sys.stderr.buffer.writelines, args=(server.stderr,)).start()
            yield int(line.rpartition(b":")[2])
        finally:
            server.kill()


def send_chat(writer: Any, fields: dict[str, Any]) -> None:
    """In bare HTTP: the official client would be the bottleneck."""
    body = json.dumps(fields).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
    writer.write(head.encode() + body)


async def post(reader: Any, writer: Any, fields: dict[str, Any]) -> str:
    send_chat(writer, {"temperature": 0} | fields)
    length = re.search(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
    reading = reader.readexactly(int(length[1])) if length else reader.readuntil(b"\r\n0\r\n\r\n")
    return (await reading).decode()


async def served_tokens(port: int, chats: list[Any], stream: bool) -> int:
    waiting = iter(chats)
    extra = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}

    async def client() -> int:
        connection = await asyncio.open_connection("127.0.0.1", port, limit=2**20)
        tokens = 0
        for chat in waiting:
            answer = await post(*connection, {"messages": chat, "max_tokens": 128} | extra)
            tokens += int(re.search(r'"completion_tokens": (\d+)', answer)[1])
        connection[1].close()
        return tokens

    return sum(await asyncio.gather(*(client() for _ in range(CONCURRENCY))))


@frozen_gc()
def throughput(llm: LLM, port: int, questions: list[str], rounds: int = ROUNDS) -> None:
    chats = [[{"role": "user", "content": question}] for question in questions * 2]
    params = SamplingParams(temperature=0, max_tokens=128)
    runs = {
        "offline": lambda: sum(len(output.token_ids) for output in llm.chat(chats, params)),
        "served": lambda: asyncio.run(served_tokens(port, chats, stream=False)),
        "served, streamed": lambda: asyncio.run(served_tokens(port, chats, stream=True)),
    }
    rates: dict[str, list[float]] = {name: [] for name in runs}
    for name, run in [*runs.items()] * rounds:
        started = time.perf_counter()
        rates[name].append(run() / (time.perf_counter() - started))
    for name, each in rates.items():
        ratio = statistics.median(each) / statistics.median(rates["offline"])
        print(f"{name}: {' '.join(f'{x:,.0f}' for x in each)} tok/s, {ratio:.2f}x offline")


async def turns(port: int, tokenizer: Any, questions: list[str]) -> None:
    connection = await asyncio.open_connection("127.0.0.1", port)
    ids = tokenizer.encode(" ".join(questions), verbose=False)

    async def timed_chat(chat: list[Any], max_tokens: int) -> tuple[float, Any]:
        started = time.perf_counter()
        answer = json.loads(await post(*connection, {"messages": chat, "max_tokens": max_tokens}))
        return 1e3 * (time.perf_counter() - started), answer

    for start in range(0, ROUNDS * HISTORY_TOKENS, HISTORY_TOKENS):
        chat = [{"role": "user", "content": tokenizer.decode(ids[start:][:HISTORY_TOKENS])}]
        chat.append((await timed_chat(chat, 32))[1]["choices"][0]["message"])
        chat.append({"role": "user", "content": "Now say that more briefly."})
        warm, answer = await timed_chat(chat, 1)
        cold, _ = await timed_chat([{"role": "system", "content": f"Chat {start}."}, *chat], 1)
        tokens = answer["usage"]["prompt_tokens"]
        print(f"{tokens} tokens: {cold:,.0f} ms cold, {warm:,.0f} ms as a second turn")


def main(kind: str, config: Path, questions: list[str]) -> None:
    if kind == "turns":
        tokenizer = Checkpoint(load_settings(config, {}).engine.model).tokenizer
        with serving(config) as port:
            asyncio.run(turns(port, tokenizer, questions))
        return
    llm = LLM.from_config(config, **SETTINGS)
    with serving(config, **SETTINGS) as port:
        print("warming up")
        throughput(llm, port, questions, rounds=1)
        print("measuring")
        throughput(llm, port, questions)


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[1] not in ("throughput", "turns"):
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]), read_prompts(Path(sys.argv[3])))
