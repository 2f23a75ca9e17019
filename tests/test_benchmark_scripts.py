"""The scripts in benchmarks/ import, and their parts that need no GPU run on a tiny model."""

import asyncio
import importlib
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch

from specframe import Checkpoint, SamplingParams
from specframe.bench.cases import build_cases
from specframe.bench.options import BenchOptions
from support.heads import save_untrained_head
from support.live_bytes import LiveBytes
from support.models import tiny_llm
from support.servers import write_config

FOLDER = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setenv("SPECFRAME_DEVICE", "cpu")
    return importlib.import_module


@pytest.fixture
def prompts(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("one\ntwo\n")
    return path


@pytest.fixture
def config(tiny, tmp_path):
    return write_config(tmp_path, tiny, speculative_config={"method": "ngram"})


@pytest.mark.parametrize("name", sorted({x.stem for x in FOLDER.glob("*.py")} - {"vllm_own_head"}))
def test_each_script_imports(script, name):
    assert Path(script(name).__file__).parent == FOLDER


def test_never_slower(script, tiny, prompts, tmp_path, monkeypatch, capsys):
    never_slower = script("never_slower")
    head = save_untrained_head("eagle3", tiny, tmp_path / "head")
    flags = ["--model", tiny, "--head", str(head), "--concurrency", "2"]
    monkeypatch.setattr(sys, "argv", ["never_slower.py", str(prompts), *flags])
    monkeypatch.setattr(never_slower, "LENGTHS", {"adaptive": {}})
    monkeypatch.setattr(never_slower, "BenchOptions", lambda **x: BenchOptions(max_tokens=4, **x))
    never_slower.main()
    out = capsys.readouterr().out
    assert all(name in out for name in ("useless head", "useless TokenDrafter", "good, adaptive"))


def test_step_costs_without_prefill(script, tiny):
    step_costs = script("step_costs")
    ngram = step_costs.large_config({"method": "ngram"}, 0.0, model=tiny)
    cases = build_cases({"ngram": ngram}, BenchOptions(context=40, max_tokens=4, concurrency=[2]))
    with step_costs.without_prefill(cases):
        assert list(step_costs.step_ms(cases, batch=2, context=20)) == ["plain", "ngram"]
    assert step_costs.ttft_ms(cases[0], context=20) > 0
    shapes = [tuple(weight.shape) for weight in step_costs.gemm_weights(cases[0].target)]
    assert shapes == [(64, 32), (32, 32), (96, 32), (32, 48)] * 2 + [(300, 32)]


def test_reproducible_costs(script, tiny):
    costs = script("reproducible_costs")
    lines = costs.measure(costs.prepare([1, 6], [40], model=tiny), [1, 6], [40])
    assert [int(re.search(r"\d+", line)[0]) for line in lines] == [1, 5, 6, 40]


def test_quantized_memory(script, monkeypatch, capsys):
    live = LiveBytes()
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: setattr(live, "peak", 0))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: live.now)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: live.peak)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 8}
    with live:
        script("quantized_memory").measure_all(torch.device("cpu"), **sizes)
    ratios = [float(x) for x in re.findall(r"\(([\d.]+)x\)", capsys.readouterr().out)]
    assert ratios == pytest.approx([1, 0.5, 1, 1, 1, 1], abs=0.05)


def test_same_text(script, prompts, config, monkeypatch, capsys):
    monkeypatch.setenv("SPECFRAME_DTYPE", "float64")
    script("same_text").main(prompts, [config])
    assert capsys.readouterr().out.count(": 2 of 2\n") == 8


def test_step_timers(script, tiny):
    llm = tiny_llm(tiny)
    assert script("long_running").host_microseconds(llm, context=10, waiting=2) > 0
    params = SamplingParams(max_tokens=20, ignore_eos=True)
    assert script("step_profile").microseconds_a_step(llm, [1], params, nullcontext()) > 0
    assert script("ngram_lookup").on_cpu(64) > 0


def test_serving(script, tiny, config, monkeypatch, capsys):
    serving = script("serving")
    monkeypatch.setattr(serving, "HISTORY_TOKENS", 8)
    with serving.serving(config) as port:
        serving.throughput(tiny_llm(tiny), port, ["one"], rounds=1)
        asyncio.run(serving.turns(port, Checkpoint(tiny).tokenizer, ["a question"] * 3))
    out = capsys.readouterr().out
    assert (out.count("x offline"), out.count("as a second turn")) == (3, 3)


def test_stalls(script, tiny, config, prompts, monkeypatch, capsys):
    stalls = script("stalls")
    monkeypatch.setattr(stalls, "CONCURRENCIES", [len(stalls.MIX)])
    monkeypatch.setattr(stalls, "SECONDS_EACH", 0.5)
    monkeypatch.setattr(stalls, "MAX_TOKENS", 20)
    stalls.main("gaps", config, [str(prompts), "max_num_seqs=4"])
    stalls.main("start", config, [f"model={tiny}"])
    out = capsys.readouterr().out
    assert re.search(r"concurrency 7: \d+ requests, [\d,]+ gaps: median", out)
    assert re.search(r"the first token came [\d.]+ s after", out)


def test_stalls_says_when_the_longest_gap_began(script):
    streams = [[0, 90, 100, 110], [5, 10], [1000, 1010, 1020, 1080, 1085]]
    waits = script("stalls").describe_waits(streams)
    assert "3 requests, 5 gaps" in waits
    assert "longest 60.0 (from 1,020 ms after the clients' start), 1 above 50" in waits
    assert "first token 90.0 ms" in waits


def test_request_drafts_goes_on_after_a_part_fails(script, tiny, monkeypatch, capsys):
    request_drafts = script("request_drafts")
    llm = tiny_llm(tiny)
    monkeypatch.setattr(request_drafts, "ANSWER_TOKENS", 30)
    monkeypatch.setattr(request_drafts, "SCORED_TOKENS", 8)
    monkeypatch.setitem(request_drafts.WIDE_MODEL, "vocab_size", 300)
    monkeypatch.setattr(sys, "argv", ["request_drafts.py", "--model", tiny, "--rounds", "1"])
    monkeypatch.setenv("SPECFRAME_HF_OVERRIDES", '{"max_position_embeddings": 512}')
    monkeypatch.setattr(request_drafts, "QUESTION", "a" * 600)  # longer than the context
    with pytest.raises(SystemExit, match=r"failed: prediction$"):
        request_drafts.main()
    monkeypatch.setattr(request_drafts, "QUESTION", "a")
    request_drafts.predictions(llm, rounds=1)
    out = capsys.readouterr().out
    assert (out.count("same text: True"), out.count("the peak grows by")) == (5, 1)


def test_rank_share(script, tiny, tmp_path, monkeypatch):
    rank_share = script("rank_share")
    monkeypatch.setattr(rank_share, "CONTEXT", 20)
    tree = rank_share.TREE | {"model": save_untrained_head("eagle3", tiny, tmp_path)}
    assert list(rank_share.measure(tree, model=tiny)) == ["plain", "a tree of 31 nodes"]


def test_beside_vllm_goes_on_without_an_engine(script, tiny, monkeypatch, capsys):
    beside_vllm = script("beside_vllm")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setitem(beside_vllm.CASES, "tiny", beside_vllm.Case(Path(tiny), [(1, 8)]))
    beside_vllm.main(["tiny"], ["specframe", "no_such_engine"])
    absent, step, prefill = capsys.readouterr().out.splitlines()
    assert absent == "tiny: no_such_engine did not start"
    assert step.startswith("tiny, batch 1, context 8, specframe 0.")
    assert prefill.startswith("tiny, prefill of 8, specframe 0.")


def test_beside_vllm_times_no_round_that_stalled(script):
    median_ms = script("beside_vllm").median_ms
    link = mock.Mock()
    link.recv.side_effect = [1, 1, 2, 2, 2, 1, 1.25, 1.25]
    assert median_ms({"engine": link}, range(8), num_tokens=2) == {"engine": 1250}
    link.recv.side_effect = [1, 2] * 4
    with pytest.raises(RuntimeError, match="kept stalling"):
        median_ms({"engine": link}, range(8), num_tokens=2)
