"""After a server's warm-up, no request compiles a kernel or captures a graph."""

import copy
import sys
from dataclasses import replace

import pytest
import torch
import triton

from specframe import Drafter, Drafts
from specframe.engine.warm_up import warm_up
from specframe_kernels import token_logprobs
from support.graphs import WITH_GRAPHS
from support.models import (
    OTHER_FAMILIES,
    assert_all_pages_free,
    ids,
    random_prompts,
    save_tiny_model,
    tiny_llm,
)
from support.policy import choose_lengths
from support.traffic import (
    BASE,
    PARAMS,
    mode_settings,
    prompts_up_to,
    run_traffic,
    try_every_draft_size,
)

MODES = ["plain", "ngram", "itself", "rejection", "tree", "cascade", "merged"]


@pytest.mark.parametrize("mode", MODES)
def test_no_request_captures_a_graph_and_the_outputs_are_the_same(tiny, mode, caplog):
    settings = mode_settings(mode, tiny) | {"max_num_batched_tokens": 64}
    llm = tiny_llm(tiny, platform=WITH_GRAPHS, **settings)
    warm_up(llm._engine, max_logprobs=5)
    graphs = llm._engine.runner.graphs
    when_ready = graphs.num_warm_ups
    try_every_draft_size(llm._engine)
    outputs = run_traffic(llm, prompts_up_to(44))
    assert graphs.num_warm_ups == when_ready, caplog.text
    assert_all_pages_free(llm)
    if mode != "rejection":  # its text depends on the drafts
        expected = run_traffic(tiny_llm(tiny), prompts_up_to(44))
        assert ids(outputs) == ids(expected)
        for ours, plain in zip(outputs, expected, strict=True):
            assert ours.logprobs == (plain.logprobs and list(map(pytest.approx, plain.logprobs)))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_its_steps_also_run_without_graphs(tmp_path, family):
    """As on a GPU with `enforce_eager`, or with a model that cannot be captured."""
    folder = save_tiny_model(tmp_path, family, **OTHER_FAMILIES.get(family, {}))
    llm = tiny_llm(folder, **mode_settings("plain", folder), max_num_batched_tokens=64)
    expected = llm.generate(["abc"] * len(PARAMS), PARAMS)
    llm._engine.warm_up(max_logprobs=5)
    assert ids(llm.generate(["abc"] * len(PARAMS), PARAMS)) == ids(expected)


def test_a_small_token_budget_cuts_the_drafts_to_sizes_that_have_graphs(tiny, caplog):
    settings = mode_settings("itself", tiny) | {"max_num_batched_tokens": 12}
    llm = tiny_llm(tiny, platform=WITH_GRAPHS, **settings)
    warm_up(llm._engine, max_logprobs=5)
    choose_lengths(llm._engine, lambda: 3)
    llm.generate(random_prompts([2] * 4), PARAMS[1])
    assert (0, 2) in llm._engine.draft_sizes
    assert "missed" not in caplog.text


def test_a_graph_that_was_missed_is_captured_with_a_warning(tiny, caplog):
    llm = tiny_llm(tiny, platform=WITH_GRAPHS, **mode_settings("plain", tiny))
    warm_up(llm._engine, max_logprobs=2)
    (output,) = llm.generate("a", replace(BASE, logprobs=4))
    assert len(output.logprobs[0]) >= 4
    assert "a graph that the warm-up missed" in caplog.text


def test_it_leaves_no_trace(tiny):
    settings = mode_settings("cascade", tiny) | {"seed": 3, "enable_prefix_caching": True}
    llm, cold = (tiny_llm(tiny, platform=WITH_GRAPHS, **settings) for _ in range(2))
    engine = llm._engine
    stats = engine.stats()
    acceptance = copy.deepcopy(engine.draft_length._num_accepted)
    engine.runner.notify = lambda *_: pytest.fail("a drafter was told of a request")
    warm_up(engine, max_logprobs=5)
    del engine.runner.notify
    assert engine.stats() == stats
    assert (engine.num_steps, engine.draft_sizes, engine.draft_length._costs) == (0, {}, {})
    assert engine.draft_length._num_accepted == acceptance
    assert not engine.scheduler.pages.prefix_cache.ref_counts
    unseeded = replace(BASE, seed=None)
    assert ids(llm.generate("abc", unseeded)) == ids(cold.generate("abc", unseeded))


def test_a_drafter_sees_nothing_but_padding(tiny):
    slots = set()

    class Watcher(Drafter):
        def draft(self, batch):
            slots.update(batch.slots.tolist())
            return Drafts(batch.last_tokens[:, None])

        def run(self, outcome):
            slots.update(outcome.slots.tolist(), outcome.rows.slots.tolist())

    llm = tiny_llm(tiny, Watcher, platform=WITH_GRAPHS, max_num_seqs=2, max_model_len=40)
    slots.clear()
    warm_up(llm._engine, max_logprobs=5)
    assert slots == {llm._engine.runner.batch.padding_slot}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mode", "enforce_eager"), [("plain", False), ("plain", True), ("merged", False)]
)
def test_no_request_loads_a_kernel(tiny, mode, enforce_eager, caplog):
    for kernel in triton_kernels():  # or an earlier test would have loaded them
        kernel.device_caches.clear()
    settings = mode_settings(mode, tiny) | {"max_model_len": 256, "max_num_batched_tokens": 300}
    llm = tiny_llm(tiny, **settings, device="cuda", dtype="bfloat16", enforce_eager=enforce_eager)
    warm_up(llm._engine, max_logprobs=5)
    try_every_draft_size(llm._engine)
    run_traffic(llm, prompts_up_to(230))
    assert "missed" not in caplog.text
    # The count does notice a kernel that is new.
    token_logprobs(torch.zeros(1, 1, 9001, device="cuda"), torch.zeros(1, 1, device="cuda").int())
    assert "a kernel that the warm-up missed" in caplog.text


def triton_kernels():
    modules = [x for name, x in sys.modules.items() if name.startswith("specframe_kernels")]
    members = (member for module in modules for member in vars(module).values())
    return [each for each in members if isinstance(each, triton.JITFunction)]
