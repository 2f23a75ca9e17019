"""Prompt logprobs equal transformers', however the prompt is chunked, cached or preempted."""

import functools
from unittest import mock

import pytest
import torch

from specframe import SamplingParams
from specframe.executor import prompt_logprobs
from support.graphs import WITH_GRAPHS
from support.heads import save_untrained_head
from support.models import VOCAB, assert_all_pages_free, random_prompts, tiny_llm, tiny_model
from support.solo import assert_same_outputs, plain_llm

PROMPTS = random_prompts([40, 1, 2, 23])
SCORING = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, prompt_logprobs=2)


@functools.cache
def reference(prompt):
    with torch.no_grad():
        return tiny_model().double()(torch.tensor([prompt])).logits[0].log_softmax(-1)


def assert_scored(output, top_n=2):
    prompt = output.prompt_token_ids
    first, *rest = output.prompt_logprobs
    assert first is None
    for token, actual, row in zip(prompt[1:], rest, reference(tuple(prompt))[:-1], strict=True):
        expected = {each: row[each].item() for each in [token, *row.topk(top_n).indices.tolist()]}
        assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("has_head", "settings"),
    [(False, {}), (False, {"max_num_batched_tokens": 7}), (True, {"platform": WITH_GRAPHS})],
)
def test_they_equal_transformers_also_for_a_cached_prompt(tiny, tmp_path, has_head, settings):
    head = None
    if has_head:
        head = {"method": "eagle3", "model": save_untrained_head("eagle3", tiny, tmp_path / "h")}
    llm = tiny_llm(tiny, speculative=head, max_num_seqs=3, page_size=4, **settings)
    unscored = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
    for llm._engine.overlap in (False, True):
        plain = llm.generate(PROMPTS, unscored)
        assert all(output.prompt_logprobs is None for output in plain)
        *outputs, other = llm.generate([*PROMPTS, PROMPTS[0]], [SCORING] * 4 + [unscored])
        assert_same_outputs([*outputs, other], [*plain, plain[0]])
        for output in outputs:
            assert_scored(output)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("enable_prefix_caching", [False, True])
def test_they_are_reported_once_despite_preemption(tiny, overlap, enable_prefix_caching):
    settings = {"max_num_batched_tokens": 9, "enable_prefix_caching": enable_prefix_caching}
    llm = tiny_llm(tiny, page_size=4, **settings)
    engine = llm._engine
    engine.overlap = overlap
    for preempted_at in range(1, 8):
        request = llm._make_request(PROMPTS[0], SCORING, is_chat=False)
        engine.add(request)
        for _ in range(preempted_at):
            engine.step()
        engine.preempt_all()
        while not request.is_finished:
            engine.step()
        assert_scored(request.output.result)
    assert_all_pages_free(llm)


def test_the_logits_come_a_few_rows_at_a_time(tiny, monkeypatch):
    monkeypatch.setattr(prompt_logprobs, "_MAX_LOGITS", 6 * VOCAB)
    llm = plain_llm(tiny)
    model = llm._engine.runner.model
    with mock.patch.object(model, "logits", wraps=model.logits) as logits:
        (output,) = llm.generate(PROMPTS[:1], SamplingParams(max_tokens=1, prompt_logprobs=0, n=2))
    assert max(len(call.args[0]) for call in logits.call_args_list) == 6
    assert_scored(output, top_n=0)


def test_a_prompt_that_cannot_run_has_none(tiny):
    (output,) = plain_llm(tiny).generate([[]], SCORING)
    assert (output.finish_reason, output.prompt_logprobs) == ("error", None)
