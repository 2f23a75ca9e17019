"""However ranks end, all of them do, and one error says why."""

import contextlib
import gc
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from specframe import LLM, Drafter, Drafts, SamplingParams, SpecframeError
from specframe.model_loader.weights import Weights
from support.models import ids, tiny_llm
from support.servers import COMPLETION_ROUTE, KEY, Server, eventually, serving, write_config

PARAMS = SamplingParams(max_tokens=12, seed=1, ignore_eos=True)
# It has no `__main__` guard, and a `Drafter` that no other process can import.
SCRIPT = """
import sys, torch
from specframe import LLM, Drafter, Drafts, SamplingParams

class Sevens(Drafter):
    def draft(self, batch):
        return Drafts(torch.full((len(batch.slots), batch.k), 7))

for _ in range(int(sys.argv[2])):
    llm = LLM(sys.argv[1], drafter=Sevens, device="cpu", tensor_parallel_size=2)
    params = SamplingParams(max_tokens=12, seed=1, ignore_eos=True)
    print(llm.generate([[1, 2]], params)[0].token_ids, flush=True)
while "forever" in sys.argv:
    llm.generate([[1, 2]], params)
"""


@pytest.fixture(autouse=True)
def _own_threads_and_signals(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    num_threads = torch.get_num_threads()
    # A background job starts with it ignored, and passes that on to its scripts.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)
    torch.set_num_threads(num_threads)


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "script.py").write_text(SCRIPT)
    return path


def followers_of(pid=None):
    children = filter(is_alive, psutil.Process(pid).children(recursive=True))
    return [child for child in children if "specframe.engine.follower" in child.cmdline()]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def listening(processes):
    sockets = [each for process in processes for each in process.net_connections()]
    return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}


def start(tiny, size=2, *, rank=None, step=None, action=None):
    """The `LLM` and its followers. `action` runs on `rank`, in its drafter's call number `step`."""

    class Acting(Drafter):
        num_calls = 0

        def draft(self, batch):
            self.num_calls += 1
            if (self.context.target.mapping.rank, self.num_calls) == (rank, step):
                action()
            self.context.model.embed(batch.last_tokens)  # a collective
            return Drafts(torch.full((len(batch.slots), batch.k), 7))

    earlier = followers_of()
    llm = tiny_llm(tiny, Acting, tensor_parallel_size=size)
    return llm, [each for each in followers_of() if each not in earlier]


def test_ranks_listen_on_loopback_outlast_ctrl_c_and_end_with_their_llm(tiny):
    before = listening([psutil.Process()])
    llm, followers = start(tiny, rank=0, step=3, action=lambda: signal.raise_signal(signal.SIGINT))
    assert {ip for ip, _ in listening([psutil.Process(), *followers]) - before} == {"127.0.0.1"}
    with pytest.raises(KeyboardInterrupt):
        llm.generate([[1, 2]], PARAMS)
    assert ids(llm.generate([[1, 2]], PARAMS)) == ids(tiny_llm(tiny).generate([[1, 2]], PARAMS))
    del llm
    gc.collect()
    assert [is_alive(each) for each in followers] == [False]


@pytest.mark.parametrize(
    ("size", "rank", "action", "message"),
    [
        (2, 1, lambda: signal.raise_signal(signal.SIGKILL), "rank 1 was ended by signal 9"),
        (2, 1, lambda: 1 / 0, "rank 1 failed: Acting.draft of user_provided raised ZeroDivision"),
        pytest.param(2, 0, lambda: 1 / 0, "rank 0 failed: .*ZeroDivision", marks=pytest.mark.slow),
        pytest.param(
            4, 2, lambda: os._exit(3), "rank 2 exited with status 3", marks=pytest.mark.slow
        ),
        pytest.param(4, 3, lambda: 1 / 0, "rank 3 failed: .*ZeroDivision", marks=pytest.mark.slow),
    ],
)
def test_a_rank_that_fails_ends_the_others(tiny, capfd, size, rank, action, message):
    llm, followers = start(tiny, size, rank=rank, step=3, action=action)
    capfd.readouterr()
    started = time.monotonic()
    for _ in ("in the step", "in every later call"):
        with pytest.raises(SpecframeError, match=f"^{message}"):
            llm.generate([[1, 2]], PARAMS)
    eventually(lambda: not any(map(is_alive, followers)), 10)
    assert time.monotonic() - started < 20  # and not a collective's timeout
    assert (len(followers), capfd.readouterr().err) == (size - 1, "")


@pytest.mark.slow
def test_a_failure_at_start_up_ends_the_ranks(tiny):
    class Broken(Drafter):
        def __init__(self, context):
            assert context.target.mapping.rank == 0, "not here"

        def draft(self, batch):
            raise NotImplementedError

    earlier = followers_of()
    with pytest.raises(SpecframeError, match=r"^rank 1 failed: get_spec_drafter .*not here"):
        tiny_llm(tiny, Broken, tensor_parallel_size=2)
    eventually(lambda: followers_of() == earlier, 10)


def test_rank_zero_stops_loading_once_another_has_died(tiny, monkeypatch):
    earlier = followers_of()
    read = Weights.read
    names = []

    def read_and_kill(weights, name, *arguments):
        if not names:
            (follower,) = set(followers_of()) - set(earlier)
            follower.kill()
            eventually(lambda: not psutil.pid_exists(follower.pid), 10)
        names.append(name)
        time.sleep(0.1)
        return read(weights, name, *arguments)

    monkeypatch.setattr(Weights, "read", read_and_kill)
    with pytest.raises(SpecframeError, match=r"^rank 1 was ended by signal 9"):
        tiny_llm(tiny, tensor_parallel_size=2)
    assert not any(name.startswith("model.layers.1.") for name in names)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_no_rank_outlives_its_script(tiny, script, number):
    with subprocess.Popen(
        [sys.executable, script, tiny, "1", "forever"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        try:
            token_ids = json.loads(process.stdout.readline())
            (follower,) = followers_of(process.pid)
            os.killpg(process.pid, number)  # as a terminal does
            _, errors = process.communicate(timeout=20)
        finally:
            process.kill()
    assert [token_ids] == ids(tiny_llm(tiny).generate([[1, 2]], PARAMS))
    assert errors.count(b"Traceback") == (number == signal.SIGINT)
    eventually(lambda: not is_alive(follower), 10)


@contextlib.contextmanager
def two_machines(folder, *command):
    """A `torchrun` launch for each, with one rank. Yields their processes and their logs."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    logs = [folder / f"machine{index}.log" for index in range(2)]
    processes = []
    for index, log in enumerate(logs):
        flags = ["--nnodes=2", f"--node-rank={index}", "--nproc-per-node=1"]
        flags += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        with log.open("w") as output:
            launch = [sys.executable, "-P", "-m", "torch.distributed.run", *flags, *command]
            processes.append(psutil.Popen(launch, stdout=output, stderr=output))
    try:
        yield processes, logs
    finally:
        for launcher in filter(is_alive, processes):
            for process in [*launcher.children(recursive=True), launcher]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def test_two_torchrun_launches_serve_a_request_until_a_rank_dies(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECFRAME_API_KEY", KEY)
    config = write_config(tmp_path, tiny, speculative_config={"method": "ngram"})
    command = ["-m", "specframe", "serve", "--config", config, "--port", "0", "-tp", "2"]
    with two_machines(tmp_path, *command) as (launchers, logs):

        def url():
            assert all(map(is_alive, launchers)), [log.read_text() for log in logs]
            return re.search(r"url=(\S+)\n", logs[0].read_text())

        server = Server(eventually(url, 180)[1], launchers[0], logs[0])
        body = {"model": tiny, "prompt": "a", "seed": 1, "max_tokens": 12, "ignore_eos": True}
        (expected,) = tiny_llm(tiny).generate("a", PARAMS)
        assert server.generate(COMPLETION_ROUTE, body).texts == [expected.text]
        ranks = [each for launcher in launchers for each in launcher.children(recursive=True)]
        assert {ip for ip, _ in listening(ranks)} == {"127.0.0.1"}
        ranks[-1].kill()
        eventually(lambda: "rank 1 has ended" in logs[0].read_text(), 10)


@pytest.mark.slow
def test_a_script_under_torchrun_builds_two_engines_and_exits(tiny, tmp_path, script):
    with two_machines(tmp_path, script, tiny, "2") as (launchers, logs):
        assert [launcher.wait(120) for launcher in launchers] == [0, 0]
    (expected,) = ids(tiny_llm(tiny).generate([[1, 2]], PARAMS))
    assert [log.read_text().count(str(expected)) for log in logs] == [2, 0]


@pytest.mark.slow
def test_an_idle_server_notices_a_dead_rank(tiny, tmp_path):
    with serving(write_config(tmp_path, tiny, tensor_parallel_size=2)) as server:
        (follower,) = followers_of(server.process.pid)
        follower.kill()
        eventually(lambda: "rank 1 was ended by signal 9" in server.log.read_text(), 10)


@pytest.mark.slow
@pytest.mark.real_model
@pytest.mark.parametrize("config", ["fastest", "dspark", "mtp"])
def test_the_real_model_on_three_ranks(config):
    model = os.environ.get("SMOLLM2_135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
    settings = {"model": model, "device": "cpu", "max_num_seqs": 4, "max_model_len": 512}
    path = Path(__file__).parents[2] / "examples" / f"{config}.yaml"
    chats = [[{"role": "user", "content": x}] for x in ("Say hello.", "How do tides work?")]
    llm = LLM.from_config(path, tensor_parallel_size=3, **settings)
    plain = LLM(**settings)
    for temperature in (0, 1):
        params = SamplingParams(max_tokens=40, temperature=temperature, seed=1)
        assert ids(llm.chat(chats, params)) == ids(plain.chat(chats, params))
    assert sum(counts.num_drafts for counts in llm.draft_counts().values())
