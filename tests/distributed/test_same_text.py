"""Several ranks give the text of one, in float32 on the CPU."""

import functools
import gc
import json
from dataclasses import replace

import pytest
import torch
import transformers

from specframe import Drafter, Drafts, SamplingParams
from specframe.engine import start
from specframe.engine.warm_up import warm_up
from support.agreement import assert_logprobs_match
from support.drafters import Oracle, TreeOracle
from support.graphs import WITH_GRAPHS
from support.heads import NARROW, save_untrained_head
from support.hybrids import save_hybrid
from support.models import (
    NATIVE_MIXTURES,
    assert_all_pages_free,
    count_rows,
    ids,
    random_prompts,
    save_tiny_model,
    tiny_llm,
)
from support.quantized import SIZES, save_quantized

PROMPTS = random_prompts([23, 1, 9])
GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
SEEDED = SamplingParams(max_tokens=8, seed=1, ignore_eos=True, logprobs=1)
TREE = {"max_total_draft_tokens": 7}
FOUR_KEY_HEADS = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}


@pytest.fixture(scope="module", params=[2, pytest.param(4, marks=pytest.mark.slow)])
def on_ranks(request):
    """`tiny_llm` on ranks that all these tests share, since each takes seconds to import torch."""
    size = request.param
    num_threads = torch.get_num_threads()
    leader = start.lead(size, torch.device("cpu"), follower_module=start.follower.__name__)
    leader.add_engine()  # or they would end with the first test's
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(start, "lead", lambda *_, **__: leader)
        yield functools.partial(tiny_llm, dtype="float32", tensor_parallel_size=size, num_pages=32)
    leader.end()
    torch.set_num_threads(num_threads)


def alone(folder, **settings):
    return tiny_llm(folder, dtype="float32", **settings)


def assert_same(llm, expected_llm, all_params=(GREEDY, SEEDED)):
    for params in all_params:
        outputs = llm.generate(PROMPTS, params)
        expected = expected_llm.generate(PROMPTS, params)
        assert ids(outputs) == ids(expected)
        for output, other in zip(outputs, expected, strict=True):
            for own, others in zip(output.logprobs or (), other.logprobs or (), strict=True):
                assert own == pytest.approx(others, abs=1e-4)
    assert_all_pages_free(llm)
    return outputs


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen3", {"num_key_value_heads": 1, "tie_word_embeddings": True}),
        *NATIVE_MIXTURES.items(),
    ],
)
def test_logprobs_match_transformers(on_ranks, tmp_path, family, options):
    folder = save_tiny_model(tmp_path, family, **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_logprobs_match(on_ranks(folder, max_num_batched_tokens=16), model, PROMPTS)


def test_a_vocabulary_need_not_divide(on_ranks, tmp_path):
    folder = save_tiny_model(tmp_path, vocab_size=301)
    last_id = replace(SEEDED, logit_bias={300: 5.0})
    outputs = assert_same(on_ranks(folder), alone(folder), [last_id])
    assert 300 in outputs[0].token_ids[:-1]


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
def test_recurrent_layers_roll_back_and_resume(on_ranks, tmp_path, family):
    folder = save_hybrid(tmp_path, family, sizes=FOUR_KEY_HEADS)
    llm = on_ranks(folder, speculative={"method": "mtp"}, page_size=4)
    rows = count_rows(llm)
    outputs = assert_same(llm, alone(folder), [NARROW, replace(NARROW, logprobs=1)])
    assert any(output.stats.accepted for output in outputs)
    assert sorted(rows)[-2] < len(PROMPTS[0])  # the second call began at snapshots


@pytest.mark.parametrize(
    "layout",
    ["fp8 by block", "compressed fp8 by channel", "compressed int4 with zeros", "gptq", "awq"],
)
def test_quantized_weights(on_ranks, tmp_path, layout):
    options = NATIVE_MIXTURES["glm4_moe"] | SIZES | {"moe_intermediate_size": 32}
    source = save_tiny_model(tmp_path / "source", "glm4_moe", **options)
    folder, _ = save_quantized(source, tmp_path, layout, modules=("_proj", "lm_head"))
    assert_same(on_ranks(folder), alone(folder), [SEEDED])


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next"])
def test_weights_that_are_rounded_as_they_load(on_ranks, tmp_path, family):
    sizes = FOUR_KEY_HEADS | {"moe_intermediate_size": 32}
    folder = save_hybrid(tmp_path, family, sizes=sizes)
    assert_same(on_ranks(folder, quantization="fp8"), alone(folder, quantization="fp8"), [SEEDED])


def test_random_weights(on_ranks, tiny):
    block = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    settings = {"load_format": "dummy", "hf_overrides": {"quantization_config": block}}
    assert_same(on_ranks(tiny, **settings), alone(tiny, **settings), [SEEDED])


@pytest.mark.parametrize(
    "shape", [{}, TREE, TREE | {"adaptive": True}], ids=["chain", "tree", "adaptive"]
)
@pytest.mark.parametrize("method", ["ngram", "draft_target", "eagle3", "mtp", "dflash", "dspark"])
def test_every_mode(on_ranks, tiny, tmp_path, method, shape):
    speculative = shape | {"method": method}
    if method == "draft_target":
        speculative["model"] = tiny
    elif method != "ngram":
        speculative["model"] = save_untrained_head(method, tiny, tmp_path)
    llm = on_ranks(tiny, k=3, speculative=speculative)
    outputs = assert_same(llm, alone(tiny), [GREEDY, NARROW])
    if not shape.get("adaptive"):  # a draft that differs from one rank's would show in the counts
        one_rank = alone(tiny, k=3, speculative=speculative)
        expected = [one_rank.generate(PROMPTS, each) for each in (GREEDY, NARROW)][-1]
        assert [x.stats.accepted for x in outputs] == [x.stats.accepted for x in expected]
        assert any(output.stats.accepted for output in outputs)


def test_all_ranks_warm_up_and_then_choose_the_same_graphs(on_ranks, tiny):
    small = {"max_num_seqs": 3, "max_num_batched_tokens": 32}
    speculative = {"method": "draft_target", "model": tiny}
    llm = on_ranks(tiny, k=2, speculative=speculative, platform=WITH_GRAPHS, **small)
    warm_up(llm._engine, max_logprobs=5)
    when_ready = llm._engine.runner.graphs.num_warm_ups
    assert_same(llm, alone(tiny), (GREEDY, SEEDED, replace(SEEDED, regex="[a-z]{8}")))
    assert llm._engine.runner.graphs.num_warm_ups == when_ready


@pytest.mark.parametrize("platform", [None, WITH_GRAPHS], ids=["eager", "graphs"])
def test_preemption_and_the_prefix_cache(on_ranks, tiny, tmp_path, platform):
    head = save_untrained_head("eagle3", tiny, tmp_path)
    llm = on_ranks(
        tiny,
        speculative={"method": "eagle3", "model": head, "adaptive": bool(platform)},
        platform=platform,
        max_num_seqs=3,
        max_num_batched_tokens=16,
        page_size=4,
        num_pages=14,
    )
    llm._engine.overlap = bool(platform)
    assert_same(llm, alone(tiny), [NARROW])
    assert llm._engine.stats().num_preemptions
    llm.generate(PROMPTS[:1], GREEDY)
    rows = count_rows(llm)
    assert ids(llm.generate(PROMPTS[:1], GREEDY)) == ids(alone(tiny).generate(PROMPTS[:1], GREEDY))
    assert platform or rows[0] < 8


@pytest.mark.parametrize("speculative", [{}, TREE], ids=["chain", "tree"])
def test_grammars_predictions_and_prompt_logprobs(on_ranks, tiny, speculative):
    plain = alone(tiny)
    tokenizer = plain.get_tokenizer()
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    params = [
        SamplingParams(max_tokens=20, seed=2, json_schema=schema | {"additionalProperties": False}),
        replace(SEEDED, prediction="ab" * 9, logit_bias={tokenizer.encode("ab")[0]: 9.0}),
        replace(SEEDED, prompt_logprobs=1, repetition_penalty=1.5),
    ]
    llm = on_ranks(tiny, speculative=speculative | {"method": "draft_target", "model": tiny})
    outputs = llm.generate(PROMPTS, params)
    expected = plain.generate(PROMPTS, params)
    assert ids(outputs) == ids(expected)
    assert llm.draft_counts()["prediction"].num_drafts
    assert json.loads(outputs[0].text).keys() == {"a"}
    for own, others in zip(*(x[2].prompt_logprobs[1:] for x in (outputs, expected)), strict=True):
        assert own == pytest.approx(others, abs=1e-4)


def test_a_token_drafter_runs_on_rank_zero_alone(on_ranks, tiny):
    drafter = TreeOracle(PROMPTS, alone(tiny).generate(PROMPTS, SEEDED))
    drafter.unpicklable = (each for each in PROMPTS)
    outputs = assert_same(on_ranks(tiny, drafter, speculative=TREE), alone(tiny), [SEEDED])
    assert all(output.stats.accepted for output in outputs)


@pytest.mark.parametrize("speculative", [{}, TREE, {"acceptance": "rejection"}])
def test_ranks_that_draft_differently_agree_on_the_text(on_ranks, tiny, speculative):
    class ByRank(Drafter):
        def draft(self, batch):
            mapping = self.context.target.mapping
            count = torch.ones(1)
            torch.distributed.all_reduce(count, group=mapping.group)
            assert count == mapping.size
            return Drafts(torch.full((len(batch.slots), batch.k), 10 + 10 * mapping.rank))

    class AsRankZero(Drafter):
        def draft(self, batch):
            return Drafts(torch.full((len(batch.slots), batch.k), 10))

    llm = on_ranks(tiny, ByRank, speculative=speculative)
    expected = alone(tiny, drafter=AsRankZero, speculative=speculative)
    outputs = assert_same(llm, expected, [replace(NARROW, logprobs=1)])
    assert any(output.stats.accepted for output in outputs)


def test_reproducible_sums_keep_the_text(on_ranks, tiny):
    drafter = Oracle(PROMPTS, alone(tiny).generate(PROMPTS, SEEDED), 0.6)
    assert_same(on_ranks(tiny, drafter, reproducible=True), alone(tiny), [SEEDED])


def test_a_sum_in_rank_order_does_not_depend_on_the_batch(on_ranks, tiny):
    class Checker(Drafter):
        def __init__(self, context):
            from specframe.layers.collectives import sum_in_rank_order

            mapping = context.target.mapping
            generator = torch.Generator().manual_seed(0)
            terms = torch.randn(mapping.size, 256, 999, generator=generator)
            expected = functools.reduce(torch.add, terms)
            for num_rows in (1, 5, 255, 256):  # the last is added up in slices
                total = sum_in_rank_order(terms[mapping.rank, :num_rows].clone(), mapping)
                assert torch.equal(total, expected[:num_rows])

        def draft(self, batch):
            raise NotImplementedError

    on_ranks(tiny, Checker)


def test_a_dropped_engine_is_freed_on_every_rank(on_ranks, tiny, tmp_path):
    class Marker(Drafter):
        def draft(self, batch):
            raise NotImplementedError

        def __del__(self):
            (tmp_path / str(self.context.target.mapping.rank)).touch()

    on_ranks(tiny, Marker)
    gc.collect()
    size = on_ranks(tiny)._engine.runner._mapping.size
    assert len(list(tmp_path.iterdir())) == size


def test_bench(on_ranks, tiny, run):
    size = on_ranks.keywords["tensor_parallel_size"]
    flags = ["--model", tiny, "--method", "ngram", "--sample", 1, "--max-tokens", 4, "-tp", size]
    status, out, _ = run("bench", *flags)
    assert (status, out.count("3 of 3"), f"{size} ranks" in out) == (0, 2, True)
