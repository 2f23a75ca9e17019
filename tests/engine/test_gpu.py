"""CUDA graphs, on a tiny model."""

import itertools
from dataclasses import replace

import pytest
import torch

from specframe import Drafter, SamplingParams, SplitWorker
from specframe.registry import defaults
from support.drafters import Oracle, TreeOracle
from support.models import assert_all_pages_free, ids, random_prompts, save_tiny_model, tiny_llm
from support.policy import choose_lengths

pytestmark = pytest.mark.gpu

PROMPTS = random_prompts([3, 40, 9, 17, 130])
BASE = SamplingParams(max_tokens=40, ignore_eos=True, seed=5)
PARAMS = [
    replace(BASE, temperature=0),
    replace(BASE, top_k=9, top_p=0.9, logprobs=3, max_tokens=30),
    replace(BASE, frequency_penalty=0.7, logit_bias={4: 3.0}, max_tokens=50),
    replace(BASE, regex="[a-z]{12}"),
    BASE,
]
ON_GPU = {"device": "cuda", "dtype": "float32"}
TREE = {"max_total_draft_tokens": 11}
CHAIN_MODES = ["plain", "ngram", "adaptive", "itself", "other", "host", "eager drafter", "cascade"]


class Repeater(Drafter):
    """Not declared capturable, and rightly so."""

    def draft(self, batch):
        logits = torch.zeros(len(batch.slots.tolist()), 300, device="cuda")
        return batch.sample(logits, batch.sample(logits))


@pytest.fixture(scope="module")
def on_cpu(tiny):
    return tiny_llm(tiny).generate(PROMPTS, PARAMS)


@pytest.fixture(scope="module")
def modes(tmp_path_factory, tiny, on_cpu):
    other = save_tiny_model(tmp_path_factory.mktemp("other"), seed=1, num_hidden_layers=1)
    return {
        "plain": {},
        "ngram": {"speculative": {"method": "ngram"}},
        "adaptive": {"speculative": {"method": "ngram", "adaptive": True}},
        "itself": {"speculative": {"method": "draft_target", "model": tiny}},
        "other": {"speculative": {"method": "draft_target", "model": other}},
        "host": {"drafter": Oracle(PROMPTS, on_cpu, 0.7)},
        "eager drafter": {"drafter": Repeater},
        "cascade": {
            "speculative_config": [
                {"method": "ngram", "prompt_lookup_min": 2},
                {"method": "draft_target", "model": other},
            ]
        },
        "tree": {"speculative": {"method": "draft_target", "model": other} | TREE},
        "host tree": {"drafter": TreeOracle(PROMPTS, on_cpu, 0.7), "speculative": TREE},
        "eager tree": {"drafter": Repeater, "speculative": TREE},
        "merged": {
            "speculative_config": [
                {"method": "ngram", "prompt_lookup_min": 2} | TREE,
                {"method": "draft_target", "model": tiny},
            ]
        },
    }


@pytest.mark.parametrize("enforce_eager", [False, True])
@pytest.mark.parametrize("mode", [*CHAIN_MODES, "tree", "host tree", "eager tree", "merged"])
def test_graphs_and_eager_give_the_cpus_text(tiny, modes, on_cpu, mode, enforce_eager):
    tight = {"page_size": 4, "num_pages": 60, "max_num_batched_tokens": 64}
    llm = tiny_llm(tiny, **modes[mode], **ON_GPU, **tight, enforce_eager=enforce_eager)
    assert (llm._engine.runner.graphs is None) == enforce_eager
    for _ in ("capture", "replay"):
        outputs = llm.generate(PROMPTS, PARAMS)
        assert ids(outputs) == ids(on_cpu)
        for ours, expected in zip(outputs[1].logprobs, on_cpu[1].logprobs, strict=True):
            assert ours == pytest.approx(expected, abs=1e-3)
    assert_all_pages_free(llm)


@pytest.mark.parametrize("acceptance", ["match", "rejection"])
@pytest.mark.parametrize("is_split", [False, True])
def test_the_target_drafting_for_itself_is_always_accepted(tiny, monkeypatch, acceptance, is_split):
    if is_split:
        monkeypatch.setattr(defaults, "FusedWorker", SplitWorker)
    speculative = {"method": "draft_target", "model": tiny, "acceptance": acceptance}
    llm = tiny_llm(tiny, speculative=speculative, **ON_GPU)
    for output in llm.generate(PROMPTS[:3], PARAMS[:3]):
        assert output.stats.accepted == output.stats.drafted > 0


def test_a_drafter_that_was_off_catches_up_inside_graphs(tiny):
    speculative = {"method": "draft_target", "model": tiny, "adaptive": True}
    llm = tiny_llm(tiny, speculative=speculative, **ON_GPU)
    lengths = itertools.cycle([4, 0, 4, 0, 0, 0, 2, *[0] * 18])
    choose_lengths(llm._engine, lambda: next(lengths))
    for output in llm.generate(PROMPTS * 6, BASE):
        assert output.stats.accepted == output.stats.drafted > 0


@pytest.mark.parametrize("mode", ["plain", "ngram", "itself", "cascade", "tree", "merged"])
@pytest.mark.parametrize("enforce_eager", [False, True])
def test_launching_a_step_never_waits_for_the_device(tiny, modes, mode, enforce_eager):
    llm = tiny_llm(tiny, **modes[mode], **ON_GPU, enforce_eager=enforce_eager)
    expected = llm.generate(PROMPTS[:3], PARAMS[:3])
    # The one wait left, for the event of the step before, is not of the kind that this mode flags.
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchroniz"):
            torch.ones(1, device="cuda").item()
        assert ids(llm.generate(PROMPTS[:3], PARAMS[:3])) == ids(expected)
    finally:
        torch.cuda.set_sync_debug_mode("default")
