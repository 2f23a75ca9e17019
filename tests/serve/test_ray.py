"""Two CPU replicas on a local Ray, one of which is killed under load."""

import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from specframe import SamplingParams, SpecframeError
from support.models import tiny_llm
from support.servers import KEY, Server, eventually, write_config

ON_LOOPBACK_AND_SILENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@pytest.fixture
def serve(monkeypatch):
    assert "ray" not in sys.modules  # it reads these as it is imported
    for variable, value in (ON_LOOPBACK_AND_SILENT | {"OMP_NUM_THREADS": "1"}).items():
        monkeypatch.setenv(variable, value)
    import ray
    from ray import serve

    sizes = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 2**27}
    ray.init("local", _node_ip_address="127.0.0.1", include_dashboard=False, **sizes)
    yield serve
    serve.shutdown()
    ray.shutdown()


def test_the_service_outlives_a_replica(serve, tiny, tmp_path):
    from specframe.serve.ray_app import build

    for gpus, size in [("2", 1), ("1", 2), ("1.5", 2)]:
        config = write_config(tmp_path, tiny, tensor_parallel_size=size)
        with pytest.raises(SpecframeError, match=f"gpus is {gpus} .*_size is {size}$"):
            build({"config": str(config), "gpus": gpus})

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = write_config(tmp_path, tiny, speculative_config={"method": "ngram"})
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    serve.run(build({"config": str(config), "replicas": "2", "api_key": KEY}))
    create = Server(f"http://127.0.0.1:{port}", None, None).client().completions.create
    params = [SamplingParams(seed=seed, max_tokens=30) for seed in range(4)]
    expected = [output.text for output in tiny_llm(tiny).generate(["a"] * 4, params)]

    def replicas():
        details = serve.context._get_global_client().get_serve_details()
        deployment = details["applications"]["default"]["deployments"]["specframe"]
        return {each["pid"] for each in deployment["replicas"] if each["state"] == "RUNNING"}

    answers, failures, done = [], [], threading.Event()

    def client(seed):
        body = {"model": tiny, "prompt": "a", "seed": seed, "max_tokens": 30}
        while not done.wait(0.1):
            try:
                chunks = create(stream=True, **body) if seed % 2 else [create(**body)]
                choices = [chunk.choices[0] for chunk in chunks]
                if choices and choices[-1].finish_reason:
                    answers.append("".join(choice.text for choice in choices) == expected[seed])
                    continue
                failures.append("cut short")
            except openai.APITimeoutError:
                raise
            except Exception as error:
                failures.append(error)

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client, seed) for seed in range(4)]
        try:
            eventually(lambda: len(answers) > 8)
            victim, _survivor = replicas()
            children = "".join(
                x.read_text() for x in Path(f"/proc/{victim}/task").glob("*/children")
            )
            os.kill(victim, signal.SIGKILL)
            eventually(lambda: len(replicas() - {victim}) == 2, 120)
            so_far = len(answers)
            eventually(lambda: len(answers) > so_far + 8)
        finally:
            done.set()
    assert [each.result() for each in clients] == [None] * 4
    assert all(answers)
    assert len(failures) <= 2 * len(clients), failures  # those in flight on the victim
    status = Path(f"/proc/{int(children)}/status")
    assert not status.exists() or "zombie" in status.read_text()  # its engine went with it
