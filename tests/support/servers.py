"""A real server process on a free loopback port."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import openai

KEY = "test-key"


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: Path

    def client(self, kind=openai.OpenAI, key=KEY):
        return kind(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120)

    def fetch(self, path, body=None):
        """(status, text). A body that is not bytes is sent as JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"authorization": f"Bearer {KEY}"})
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(request, timeout=60) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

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
