"""The last layer's MLP runs only on the rows whose final states are read."""

from dataclasses import replace

import pytest
import torch

from specframe import Drafter, Drafts, SamplingParams
from specframe.engine.warm_up import warm_up
from support.graphs import WITH_GRAPHS
from support.hybrids import save_hybrid
from support.models import NATIVE_MIXTURES, ids, random_prompts, save_tiny_model, tiny_llm

PARAMS = SamplingParams(seed=0, max_tokens=2, ignore_eos=True)
SCORED = replace(PARAMS, prompt_logprobs=0)


class Repeater(Drafter):
    def draft(self, batch):
        return Drafts(batch.last_tokens[:, None])


class Reader(Repeater):
    def run(self, outcome):
        assert len(outcome.hidden) == len(outcome.tokens)


def count_last_mlp_rows(llm):
    """A list that gains the number of rows in each call of the last layer's MLP."""
    layers = llm._engine.runner.model._layers
    feed_forward = layers[-1].feed_forward
    counts = []

    def mlp(normed):
        counts.append(len(normed))
        return feed_forward.mlp(normed)

    layers[-1] = replace(layers[-1], feed_forward=replace(feed_forward, mlp=mlp))
    return counts


@pytest.mark.parametrize(
    ("drafter", "params", "expected"),
    [
        (None, PARAMS, [0, 1, 1]),
        (Repeater, PARAMS, [0, 1, 2]),
        (None, SCORED, [16, 4, 1]),
        (Reader, PARAMS, [16, 4, 2]),
    ],
    ids=["plain", "drafter", "prompt logprobs", "drafter with an update"],
)
def test_a_prefill_keeps_only_the_rows_that_are_read(tiny, drafter, params, expected):
    llm = tiny_llm(tiny, drafter, k=1, max_num_batched_tokens=16)
    counts = count_last_mlp_rows(llm)
    llm.generate(random_prompts([20]), params)
    assert counts == expected


def test_decodes_beside_a_prefill_keep_their_rows(tiny):
    llm = tiny_llm(tiny, Repeater, k=1, max_num_batched_tokens=16)
    counts = count_last_mlp_rows(llm)
    llm.generate(random_prompts([3, 20]), PARAMS)
    assert counts == [1, 2 + 1, 2]


def test_a_graph_keeps_a_row_for_each_chunk(tiny):
    llm = tiny_llm(tiny, platform=WITH_GRAPHS, max_num_batched_tokens=64)
    counts = count_last_mlp_rows(llm)
    llm.generate(random_prompts([20]), PARAMS)
    assert counts == [2, 1]  # the padding is a chunk too


def test_a_warm_up_runs_the_last_mlp_at_the_sizes_that_prompt_logprobs_need(tiny):
    """It may be the only one of its kind, so other layers need not load its kernels."""
    llm = tiny_llm(tiny, platform=WITH_GRAPHS, max_num_seqs=2, max_num_batched_tokens=64)
    counts = count_last_mlp_rows(llm)
    warm_up(llm._engine, max_logprobs=1)
    assert {16, 32, 48, 64} <= set(counts)


@pytest.mark.parametrize("family", ["llama", *NATIVE_MIXTURES, "qwen3_5_moe", "gpt2"])
def test_the_logprobs_are_those_of_a_pass_over_every_row(tmp_path, backend, family):
    if family == "qwen3_5_moe":
        folder = save_hybrid(tmp_path, family)
    else:
        folder = save_tiny_model(tmp_path, family, **NATIVE_MIXTURES.get(family, {}))
    settings = {"max_num_batched_tokens": 4, "enable_prefix_caching": False}
    llm = tiny_llm(folder, device=backend.device, dtype="float32", **settings)
    prompts = random_prompts([5, 4])  # the first step has no row to keep, and the last a decode
    outputs = llm.generate(prompts, replace(PARAMS, logprobs=0))
    expected = llm.generate(prompts, replace(SCORED, logprobs=0))
    assert ids(outputs) == ids(expected)
    for ours, whole in zip(outputs, expected, strict=True):
        assert ours.logprobs == [pytest.approx(row, abs=1e-4) for row in whole.logprobs]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_taps_have_the_same_rows_as_the_hidden_states(tmp_path, family):
    runner = tiny_llm(save_tiny_model(tmp_path, family))._engine.runner
    batch = runner.batch
    tokens = batch.upload(range(5))
    rows = batch.rows(batch.upload([batch.padding_slot] * 5), tokens, batch.uniform_group(1, 5))
    kept = batch.upload([1, 4])
    with torch.inference_mode():
        whole = runner.model.forward(tokens, rows, runner.kv_layers, (0, 1, 2))
        output = runner.model.forward(tokens, rows, runner.kv_layers, (0, 1, 2), kept)
    torch.testing.assert_close(output.hidden, whole.hidden[kept])
    torch.testing.assert_close(output.taps, whole.taps[kept])
