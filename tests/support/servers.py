"""A real server process on a free loopback port."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import openai

KEY = "test-key"
ORIGIN = "http://localhost:3000"
CHAT_ROUTE = "/v1/chat/completions"
COMPLETION_ROUTE = "/v1/completions"


@dataclass(kw_only=True)
class Generation:
    """A response, whole or streamed. The lists have an item for each choice."""

    texts: list[str]
    finish_reasons: list[str | None]
    logprobs: list[list[dict]]  # of each chunk
    usage: dict | None
    error: dict | None


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: Path

    def client(self, kind=openai.OpenAI, key=KEY):
        return kind(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120)

    def open(self, path, body=None, *, method=None, headers=None):
        """The response, unread. A body that is not bytes is sent as JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = headers or {"authorization": f"Bearer {KEY}"}
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return direct.open(request, timeout=60)
        except urllib.error.HTTPError as error:
            return error

    def fetch(self, path, body=None):
        with self.open(path, body) as response:
            return response.status, response.read().decode()

    def generate(self, path, body):
        if body.get("stream"):
            body = body | {"stream_options": {"include_usage": True}}
        _, text = self.fetch(path, body)
        chunks = list(map(json.loads, re.findall(r"^(?:data: )?({.*})$", text, re.MULTILINE)))
        by_index = defaultdict(list)
        for chunk in chunks:
            for choice in chunk.get("choices", ()):
                by_index[choice["index"]].append(choice)
        choices = [by_index[index] for index in sorted(by_index)]
        return Generation(
            texts=["".join(map(_text_of, parts)) for parts in choices],
            finish_reasons=[parts[-1]["finish_reason"] for parts in choices],
            logprobs=[[part["logprobs"] for part in parts] for parts in choices],
            usage=chunks[-1].get("usage"),
            error=chunks[-1].get("error"),
        )

    def start_request(self, body, content_length):
        """A socket on which a completion's headers and `body` have been sent."""
        connection = socket.create_connection(("127.0.0.1", self.url.rpartition(":")[2]), 60)
        headers = f"host: x\r\nauthorization: Bearer {KEY}\r\ncontent-length: {content_length}"
        connection.sendall(f"POST {COMPLETION_ROUTE} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body)
        return connection

    def metric(self, name):
        """The sum over its labels."""
        pattern = rf"^specframe:{name}(?:{{.*}})? (\S+)$"
        values = re.findall(pattern, self.fetch("/metrics")[1], re.MULTILINE)
        assert values, name
        return sum(map(float, values))

    @property
    def engine_pid(self):
        pid = self.process.pid
        return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())


def _text_of(choice):
    return (
        choice["text"]
        if "text" in choice
        else (choice.get("delta") or choice["message"])["content"]
    )


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return result


def write_config(folder, model, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps({"model": model, "device": "cpu", "dtype": "float64"} | settings))
    return path


@contextlib.contextmanager
def serving(config, *flags):
    log = config.with_name("server.log")
    command = [sys.executable, "-P", "-m", "specframe", "serve", "--config", config, "--port", "0"]
    environment = os.environ | {"SPECFRAME_API_KEY": KEY, "OMP_NUM_THREADS": "1"}
    with log.open("w") as stderr:
        process = subprocess.Popen([*command, *flags], stderr=stderr, env=environment)

    def url():
        assert process.poll() is None, log.read_text()
        return re.search(r"url=(\S+)\n", log.read_text())

    try:
        yield Server(eventually(url)[1], process, log)
    finally:
        process.kill()
        process.wait()
