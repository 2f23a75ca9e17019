"""Qwen3.5 and Qwen3-Next, whose recurrent state must survive all that the engine does."""

from dataclasses import replace

import pytest
import torch

from specframe import SamplingParams, SpecframeError
from specframe.engine.warm_up import warm_up
from specframe.executor import memory_budget
from support.drafters import Oracle, TreeOracle
from support.graphs import WITH_GRAPHS
from support.heads import NARROW, drafting_checker, record_rounds, save_untrained_head
from support.hybrids import HYBRIDS, hybrid_model, save_hybrid
from support.models import VOCAB, assert_all_pages_free, count_rows, ids, random_prompts, tiny_llm
from support.policy import choose_lengths

PROMPTS = random_prompts([23, 1, 9, 14])
HISTORY, QUESTION, OTHER = random_prompts([41, 6, 11], seed=1)
SEEDED = SamplingParams(max_tokens=14, seed=5, ignore_eos=True)
# Chunks beside decodes, a slot that is used again, and preemption with and without snapshots.
ENGINES = [
    {"max_num_batched_tokens": 13, "max_num_seqs": 2, "page_size": 4, "platform": WITH_GRAPHS},
    {"page_size": 2, "num_pages": 24},
    {"page_size": 2, "num_pages": 24, "enable_prefix_caching": False},
]


@pytest.fixture(scope="module", params=HYBRIDS)
def family(request, tmp_path_factory):
    return request.param, save_hybrid(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_hybrid(tmp_path_factory.mktemp("hybrid"))


def assert_logprobs_match(name, prompt, output):
    with torch.no_grad():
        logits = hybrid_model(name)(input_ids=torch.tensor([prompt + output.token_ids])).logits
    rows = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    for actual, expected in zip(output.logprobs, rows, strict=True):
        assert list(actual.values()) == pytest.approx(expected[list(actual)].tolist(), abs=1e-4)


def test_logprobs_match_transformers(family):
    name, folder = family
    llm = tiny_llm(folder, dtype="float32", max_num_batched_tokens=13)
    (output,) = llm.generate(PROMPTS[:1], replace(SEEDED, max_tokens=4, logprobs=VOCAB))
    assert_logprobs_match(name, PROMPTS[0], output)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_the_kernels_match_transformers_under_speculation(hybrid, backend):
    params = replace(SEEDED, max_tokens=5, logprobs=3)
    drafter = Oracle([QUESTION], tiny_llm(hybrid).generate([QUESTION], params), 0.6)
    llm = tiny_llm(hybrid, drafter, k=2, device=backend.device, dtype="float32", max_num_seqs=1)
    (output,) = llm.generate([QUESTION], params)
    assert 0 < output.stats.accepted < output.stats.drafted
    assert_logprobs_match("qwen3_5", QUESTION, output)


@pytest.mark.parametrize(("accuracy", "settings"), list(zip([0.5, 0, 1], ENGINES, strict=True)))
def test_drafts_do_not_change_the_text(family, accuracy, settings):
    _, folder = family
    plain = tiny_llm(folder, enable_prefix_caching=False).generate(PROMPTS, SEEDED)
    llm = tiny_llm(folder, Oracle(PROMPTS, plain, accuracy), dtype="float32", **settings)
    for overlap in (False, True):  # the second time, from the prefix cache
        llm._engine.overlap = overlap
        outputs = llm.generate(PROMPTS, SEEDED)
        assert ids(outputs) == ids(plain)
        assert any(output.stats.accepted for output in outputs) == bool(accuracy)
    assert bool(llm._engine.stats().num_preemptions) == ("num_pages" in settings)
    assert_all_pages_free(llm)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("method", [None, "mtp", "eagle3", "dspark", "draft_target", "ngram"])
def test_every_mode_drafts_and_resumes_a_chat_from_a_snapshot(hybrid, tmp_path, method, overlap):
    speculative = method and {"method": method}
    if method in ("eagle3", "dspark"):
        speculative["model"] = save_untrained_head(method, hybrid, tmp_path)
    elif method == "draft_target":
        speculative["model"] = hybrid
    warm = tiny_llm(hybrid, k=2, speculative=speculative, page_size=4)
    warm._engine.overlap = overlap
    params = replace(NARROW, max_tokens=26, logprobs=1)
    second_turn = HISTORY + warm.generate([HISTORY], params)[0].token_ids + QUESTION
    rows = count_rows(warm)
    (output,) = warm.generate([second_turn], params)
    # With overlap, a snapshot is placed beyond the drafts that may still be accepted.
    assert rows[0] <= len(QUESTION) + (12 if overlap else 8)
    (cold,) = tiny_llm(hybrid).generate([second_turn], params)
    assert output.token_ids == cold.token_ids
    assert output.logprobs == [pytest.approx(each) for each in cold.logprobs]
    assert bool(output.stats.accepted) == bool(method)
    assert_all_pages_free(warm)


def test_snapshots_serve_a_system_prompt_and_a_changed_generation_prompt(hybrid):
    llm = tiny_llm(hybrid, page_size=4)
    prompts = [
        HISTORY + QUESTION,
        HISTORY + OTHER,
        HISTORY + OTHER[::-1],
        HISTORY + OTHER[:-4] + [1],
    ]
    params = replace(SEEDED, max_tokens=1, logprobs=1)
    cold = tiny_llm(hybrid).generate(prompts, params)
    rows = count_rows(llm)
    for prompt, expected in zip(prompts, cold, strict=True):
        assert llm.generate([prompt], params)[0].logprobs[0] == pytest.approx(expected.logprobs[0])
    assert [len(prompt) - n for prompt, n in zip(prompts, rows, strict=True)] == [0, 36, 40, 40]


@pytest.mark.parametrize("adaptive", [False, True])
def test_a_recurrent_draft_model_is_rolled_back(hybrid, tiny, adaptive):
    """Its logits must be those of one unbroken pass, after deferred updates too."""
    speculative = {"method": "draft_target", "model": hybrid}
    llm = tiny_llm(tiny, k=3, speculative=speculative | {"adaptive": adaptive}, **ENGINES[1])
    if adaptive:
        lengths = iter([3, 0, 0, 0, 2, 0, 1] * 99)
        choose_lengths(llm._engine, lambda: next(lengths))
    outputs, rounds = record_rounds(llm, PROMPTS[:3], NARROW)
    assert 0 < sum(x.stats.accepted for x in outputs) < sum(x.stats.drafted for x in outputs)
    drafting_checker(tiny, speculative)(rounds)


def test_a_prediction_is_rolled_back(hybrid):
    params = replace(SEEDED, max_tokens=30, allowed_token_ids=list(range(66, 90)))
    llm = tiny_llm(hybrid)
    (plain,) = llm.generate([QUESTION], params)
    edited = plain.text[:12] + "#" + plain.text[13:]
    (output,) = llm.generate([QUESTION], replace(params, prediction=edited))
    assert output.token_ids == plain.token_ids
    assert output.stats.accepted > 5


def test_a_tree_falls_back_to_a_chain_with_one_line(hybrid, caplog):
    plain = tiny_llm(hybrid).generate(PROMPTS, SEEDED)
    llm = tiny_llm(hybrid, TreeOracle(PROMPTS, plain), speculative={"max_total_draft_tokens": 9})
    assert ids(llm.generate(PROMPTS, SEEDED)) == ids(plain)
    assert caplog.text.count("drafts are chains") == 1


def test_scarce_memory_limits_the_batch_and_the_snapshots(hybrid, monkeypatch, caplog):
    plain = tiny_llm(hybrid).generate(PROMPTS, SEEDED)
    layers = tiny_llm(hybrid)._engine.runner.kv_layers
    request_bytes = sum(layer[0].nbytes for layer in layers if layer.ndim == 2)
    monkeypatch.setattr(memory_budget, "total_memory", lambda device: 4 * 6.5 * request_bytes)
    llm = tiny_llm(hybrid, page_size=2, num_pages=200)
    assert llm._engine.max_num_seqs == 3
    assert "the memory for recurrent states limits the batch" in caplog.text
    for _ in ("cold", "with the one snapshot overwritten again and again"):
        assert ids(llm.generate(PROMPTS, SEEDED)) == ids(plain)
    assert_all_pages_free(llm)


def test_graphs_stop_at_the_batch_that_fits_and_a_warm_up_changes_no_state(hybrid, monkeypatch):
    plain = tiny_llm(hybrid).generate(PROMPTS, SEEDED)
    layers = tiny_llm(hybrid)._engine.runner.kv_layers
    request_bytes = sum(layer[0].nbytes for layer in layers if layer.ndim == 2)
    monkeypatch.setattr(memory_budget, "total_memory", lambda device: 4 * 6.5 * request_bytes)
    llm = tiny_llm(hybrid, num_pages=50, max_num_batched_tokens=32, platform=WITH_GRAPHS)
    warm_up(llm._engine, max_logprobs=5)
    graphs = llm._engine.runner.graphs
    assert max(shape.batch_size for shape, *_ in graphs._graphs) == llm._engine.max_num_seqs == 3
    when_ready = graphs.num_warm_ups
    assert ids(llm.generate(PROMPTS, SEEDED)) == ids(plain)
    assert graphs.num_warm_ups == when_ready


def test_a_head_trains_on_a_recurrent_target(hybrid, tmp_path, run):
    arguments = ["--model", hybrid, "--out", tmp_path, "--steps", 1, "--max-length", 64]
    assert run("train", "eagle3", *arguments)[0] == 0
    llm = tiny_llm(hybrid, speculative={"method": "eagle3", "model": tmp_path})
    assert ids(llm.generate(PROMPTS, SEEDED)) == ids(tiny_llm(hybrid).generate(PROMPTS, SEEDED))


def test_a_sigmoid_output_gate_is_refused(tmp_path):
    with pytest.raises(SpecframeError, match="output_gate_type 'sigmoid'"):
        tiny_llm(save_hybrid(tmp_path, "qwen3_5_text", output_gate_type="sigmoid"))


@pytest.mark.gpu
def test_graphs_equal_eager_and_bf16_is_reproducible(family):
    name, folder = family
    on_gpu = {"device": "cuda", "dtype": "bfloat16", "reproducible": True}
    params = replace(SEEDED, max_tokens=40, logprobs=1)
    alone = tiny_llm(folder, enforce_eager=True, max_num_seqs=1, **on_gpu)
    plain = alone.generate(PROMPTS, params)
    drafters = [{"drafter": Oracle(PROMPTS, plain, 0.6)}]
    drafters += [{"speculative": {"method": "mtp"}}] * (name != "qwen3_5_text")
    for drafter in drafters:
        llm = tiny_llm(folder, max_num_seqs=4, max_num_batched_tokens=32, **drafter, **on_gpu)
        for _ in ("capture", "replay, from the prefix cache"):
            outputs = llm.generate(PROMPTS, params)
            assert [x.logprobs for x in outputs] == [x.logprobs for x in plain]
