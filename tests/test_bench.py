"""`specframe bench`: its arithmetic on made-up answers, and whole runs on a tiny model."""

import json
import random
import re
from collections import Counter
from dataclasses import replace

import pytest

from specframe import TokenDrafter
from specframe.bench import report
from specframe.bench.backends import RequestResult
from specframe.bench.cases import BenchConfig, build_cases
from specframe.bench.options import BenchOptions
from specframe.bench.results import summarise
from specframe.bench.run import run_benchmark
from specframe.bench.workload import waves
from specframe.config.settings import load_settings
from specframe.spec_decode.draft_length import AdaptiveLength
from support.drafters import Scripted

NO_DRAFTS = {"simulated": False, "ms_by_phase": {}, "drafts": {}, "acceptance_by_position": {}}
NO_DRAFTS["draft_sizes"] = Counter()


def answer(group, tokens, seconds, last=0):
    return RequestResult(
        group=group,
        token_ids=[1, last],
        ttft_seconds=seconds / 10,
        seconds=seconds * 1.1,
        decode_tokens=tokens,
        decode_steps=5,
        decode_seconds=seconds,
    )


def test_rates_weigh_waves_by_their_time_and_a_wave_lasts_until_its_last_answer():
    plain = [[answer("a", 10, 4), answer("b", 10, 5)], [answer("a", 5, 5), answer("b", 5, 5)]]
    ours = [[answer("a", 10, 1), answer("b", 10, 2)], [answer("a", 5, 2), answer("b", 5, 4, 9)]]
    result = summarise("x", ours, plain, **NO_DRAFTS)
    assert (result.tokens_per_second, result.tokens_per_step) == (5, 1.5)
    assert result.speed_up == pytest.approx(10 / 6)
    # The waves give 1.25 and 2.5: a standard error of 0.625, and t is 12.71 for two samples.
    assert result.speed_up_interval == pytest.approx((0, 10 / 6 + 12.71 * 0.625), rel=0.02)
    assert (result.answers_equal_to_plain, result.median_ms_to_first_token) == (3, 200)
    assert result.groups["a"].speed_up == pytest.approx(3)


def test_latencies_and_the_throughput_with_prefill():
    slow = replace(answer("a", 10, 1), token_ids=[1] * 11, ttft_seconds=0.3, seconds=2.3)
    fast = replace(slow, ttft_seconds=0.1, seconds=1.1)
    one_token = replace(fast, token_ids=[1], seconds=0.1)
    waves = [[slow, fast], [fast, one_token]]
    result = summarise("x", waves, waves, **NO_DRAFTS)
    assert result.tokens_per_second_with_prefill == pytest.approx(34 / 3.4)
    assert (result.ttft_ms.p50, result.ttft_ms.p99) == pytest.approx((100, 294))
    assert (result.tpot_ms.p50, result.tpot_ms.p99) == pytest.approx((100, 198))


@pytest.mark.parametrize(
    ("keys", "shown"),
    [({}, "chain of 4 (100%)"), ({"max_total_draft_tokens": 7}, "tree of 7, depth 4 (100%)")],
)
def test_the_report_names_the_draft_size(tiny, capsys, keys, shown):
    speculative = {"method": "ngram", "adaptive": False} | keys
    settings = load_settings(
        None, {"model": tiny, "device": "cpu", "speculative_config": speculative}
    )
    options = BenchOptions(context=8, sample=1, max_tokens=4)
    cases = build_cases({"mine": BenchConfig(settings=settings)}, options)
    results = list(run_benchmark(cases, 1, time_phases=False))
    report.print_tables(results, "a CPU")
    assert capsys.readouterr().out.count(shown) == 1
    assert 0 < results[1].ttft_ms.p50 <= results[1].ttft_ms.p99


@pytest.mark.parametrize("num_waves", [3, 8])
def test_the_interval_holds_the_true_speed_up_19_times_in_20(num_waves):
    noise = random.Random(0)
    num_held = 0
    for _ in range(200):
        ours = [[answer("a", 10, noise.gauss(1, 0.1))] for _ in range(num_waves)]
        plain = [[answer("a", 10, noise.gauss(2, 0.2))] for _ in range(num_waves)]
        low, high = summarise("x", ours, plain, **NO_DRAFTS).speed_up_interval
        num_held += low <= 2 <= high
    assert 183 <= num_held <= 197


def bench_cases(tiny, drafter, **options):
    settings = load_settings(None, {"model": tiny, "device": "cpu"})
    configs = {"mine": BenchConfig(settings=settings, drafter=drafter)}
    return build_cases(configs, BenchOptions(max_tokens=4, **options))


@pytest.mark.parametrize(("sample", "has_interval"), [(3, False), (5, True)])
def test_the_report_admits_few_waves_and_no_drafts(tiny, capsys, sample, has_interval):
    cases = bench_cases(tiny, Scripted(lambda tokens, k: []), context=4, sample=sample)
    results = list(run_benchmark(cases, 1))
    report.print_tables(results, "a CPU")
    out = capsys.readouterr().out
    assert bool(re.search(r"\(\d+\.\d\d-\d+\.\d\d\)", out)) == has_interval
    assert ("3 waves at concurrency 1 are too few" in out) != has_interval
    assert "mine drafted nothing at concurrency 1" in out
    assert "plain drafted" not in out
    assert "0%" not in out
    assert (results[1].waves, list(results[1].drafts.values())) == (sample, [0])


def test_only_the_timed_waves_teach_the_drafter_and_the_draft_length(tiny, tmp_path):
    seen = []

    class Watching(TokenDrafter):
        def for_request(self, request):
            seen.append(set(request.tokens))
            return self

        def propose(self, tokens, k):
            return [1]

    class Counting(AdaptiveLength):
        num_steps = 0

        def record(self, *arguments):
            self.num_steps += 1
            super().record(*arguments)

    (tmp_path / "prompts.txt").write_text("ZQZ\n")
    cases = bench_cases(tiny, Watching(), prompts=tmp_path / "prompts.txt", raw=True)
    engine = cases[1].backend.engine
    engine.draft_length = Counting(engine.spec.max_drafts)
    list(run_benchmark(cases, 1))
    warm_up, first_timed, *_ = seen
    assert first_timed == set(cases[1].requests[0].token_ids)
    assert not warm_up & first_timed
    assert 0 < engine.draft_length.num_steps <= 3 * 3  # three waves of three decode steps


@pytest.mark.parametrize(("count", "concurrency"), [(1, 1), (2, 1), (7, 1), (10, 4), (3, 8)])
def test_waves_are_full_and_ask_every_question(count, concurrency):
    planned = waves(list(range(count)), concurrency)
    assert {len(wave) for wave in planned} == {concurrency}
    assert {request for wave in planned for request in wave} == set(range(count))


def test_a_run_reports_each_config_at_each_concurrency(run, tiny, tmp_path):
    own = {"method": "draft_target", "model": tiny, "adaptive": False, "max_draft_len": 3}
    (tmp_path / "itself.json").write_text(json.dumps({"model": tiny, "speculative_config": own}))
    records = [{"category": name, "turns": [name]} for name in ("qa", "writing", "stem")]
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, records)))
    status, out, err = run(
        *("bench", "--config", tmp_path / "itself.json", "--method", "ngram", "--transformers"),
        *("--prompts", tmp_path / "q.jsonl", "--concurrency", "1,2", "--max-tokens", 9),
        *("--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"),
    )
    assert status == 0, err
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    names = ["plain", "itself", "ngram"]
    assert [each["name"] for each in results] == [*names, "transformers", *names]
    assert all(each["answers_equal_to_plain"] == each["answers"] for each in results)
    itself = results[1]
    assert itself["tokens_per_step"] == 4
    assert itself["acceptance_by_position"] == {"draft_target": [1, 1, 1]}
    assert list(itself["groups"]) == ["qa", "conversation"]
    assert min(itself["ms_by_phase"].values()) > 0
    assert "draft_target 100% 100% 100%" in out
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("rate", "per_step"), [(0, 1), (0.5, 1.94), (1, 5)])
def test_a_forced_rate_is_met_and_labelled(run, tiny, tmp_path, monkeypatch, rate, per_step):
    monkeypatch.setenv("SPECFRAME_LOAD_FORMAT", "dummy")
    monkeypatch.setenv("SPECFRAME_SPECULATIVE_CONFIG", '{"method": "ngram", "adaptive": false}')
    arguments = (
        "--context",
        100,
        "--max-tokens",
        101,
        "--concurrency",
        16,  # each slot has its own draws, and the tolerance is then over four standard errors
        "--json",
        tmp_path / "o",
    )
    _, out, _ = run("bench", "--model", tiny, "--acceptance-rate", rate, *arguments)
    plain, forced = json.loads((tmp_path / "o").read_text())["results"]
    assert (plain["simulated"], forced["simulated"]) == (False, True)
    assert forced["tokens_per_step"] == pytest.approx(per_step, rel=0.1)
    assert "configured (simulated)" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--concurrency", "1,x"), "concurrency"),
        (("--acceptance-rate", 0.5, "--context", 9), "needs random weights"),
        (("--transformers", "--concurrency", 2), "concurrency 1 only"),
        (("--context", 300), "prompt 1: This model's maximum context length is 256 tokens"),
        (("--context", 200), "room for --max-tokens 56 only"),
        (("--json", "/no/such/folder/a.json"), "cannot write"),
        (("--plot", "a.txt"), ".png"),
    ],
)
def test_a_mistake_is_named_before_the_run(run, tiny, arguments, message):
    status, out, err = run("bench", "--model", tiny, "--method", "ngram", *arguments)
    assert (status, out) == (2, "")
    assert message in err
