"""No request, thread or plugin harms another request."""

import asyncio
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from specframe import Drafter, Drafts, SamplingParams, SpecframeError
from specframe.engine.loop import EngineLoop
from support.drafters import Oracle, Scripted
from support.graphs import WITH_GRAPHS
from support.models import (
    VOCAB,
    assert_all_pages_free,
    byte_tokenizer,
    ids,
    poison_embedding,
    random_prompts,
    tiny_llm,
)
from support.solo import assert_same_outputs, solo_runs

PROMPTS = random_prompts([5, 8, 3, 7])
SEEDED = SamplingParams(max_tokens=24, seed=1, ignore_eos=True)
O_ID, X_ID = byte_tokenizer().convert_tokens_to_ids(["o", "x"])
# After an "x" it forces a million letters, which exhausts the lexer.
FORKED = SamplingParams(regex="o{12}|x((a{100}){100}){100}", temperature=0)
TAKES_O = replace(FORKED, logit_bias={O_ID: 100})
TAKES_X = replace(FORKED, logit_bias={X_ID: 100})
POISON = VOCAB - 1  # no tokenizer id, so that only a prompt or a draft can bring it in


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def test_threads_share_one_llm(tiny):
    def run(index):
        params = replace(SEEDED, seed=index, regex=f"[a-z]{{{9 + index}}}" if index % 3 else None)
        if index % 2:
            return list(llm.stream(PROMPTS[index % 4], params))[-1].output
        return llm.generate([PROMPTS[index % 4]], params)[0]

    llm = tiny_llm(tiny, speculative={"method": "ngram"}, page_size=4, num_pages=24)
    expected = list(map(run, range(16)))
    with ThreadPoolExecutor(4) as threads:
        assert_same_outputs(list(threads.map(run, range(16))), expected)
    assert_all_pages_free(llm)


@pytest.mark.parametrize("platform", [None, WITH_GRAPHS])
@pytest.mark.parametrize("budget", [9, 64])
def test_a_drafter_that_overwrites_its_inputs_changes_no_text(tiny, platform, budget):
    class Vandal(Drafter):
        capturable = True

        def draft(self, batch):
            drafts = Drafts(batch.last_tokens[:, None].clone())
            rows = batch.rows(0)
            for tensor in (batch.slots, batch.last_tokens, rows.slots, rows.positions):
                tensor.zero_()
            return drafts

        def run(self, outcome):
            tensors = [outcome.slots, outcome.tokens, outcome.hidden, outcome.logits]
            tensors += [outcome.next_tokens, outcome.last_rows, outcome.num_accepted]
            for rows in filter(None, [outcome.rows, outcome.opening_rows]):
                tensors += [rows.slots, rows.positions]
            for tensor in tensors:
                tensor.zero_()

    params = [replace(SEEDED, logprobs=2, logit_bias={10: 9.0})] * len(PROMPTS)
    llm = tiny_llm(tiny, Vandal, k=2, platform=platform, max_num_batched_tokens=budget)
    outputs = llm.generate(PROMPTS, params)
    assert_same_outputs(outputs, solo_runs(tiny, PROMPTS, params))
    assert sum(output.stats.accepted for output in outputs) > 0


@pytest.mark.faulty_drafter
@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError, Unprintable, GeneratorExit])
def test_whatever_a_drafter_raises_is_contained(tiny, caplog, error):
    def propose(tokens, k):
        raise error

    outputs = tiny_llm(tiny, Scripted(propose)).generate(PROMPTS, SEEDED)
    assert ids(outputs) == ids(tiny_llm(tiny).generate(PROMPTS, SEEDED))
    assert caplog.text.count(error.__name__) == 1


def test_a_request_at_the_lexers_limit_spares_those_that_share_its_grammar(tiny):
    llm = tiny_llm(tiny)
    before, failed, after = llm.generate(["a"] * 3, [TAKES_O, TAKES_X, TAKES_O])
    (later,) = llm.generate("a", TAKES_O)
    assert [output.text for output in (before, after, later)] == ["o" * 12] * 3
    assert failed.error.startswith("the grammar failed")


def test_a_rejected_draft_at_the_lexers_limit_spares_its_own_request(tiny):
    params = SamplingParams(regex="o(o{11}|x((a{100}){100}){100})", logit_bias={O_ID: 100})
    (output,) = tiny_llm(tiny, Scripted(lambda tokens, k: [X_ID])).generate("a", params)
    assert (output.text, output.finish_reason) == ("o" * 12, "stop")


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": "((a{100}){100}){100}"},
        {"regex": "a{1000000}"},
        {"grammar": "start: /((ab){100}){10000}/"},
        {"json_schema": {"type": "string", "pattern": "^((a{100}){100}){100}$"}},
    ],
)
def test_a_grammar_that_forces_endless_text_is_refused_before_any_step(tiny, constraint):
    with pytest.raises(SpecframeError, match="forces more than 32,768 bytes") as raised:
        tiny_llm(tiny).stream("a", SamplingParams(**constraint))
    assert raised.value.param in constraint


def ordinary_params(draw):
    return SamplingParams(
        seed=draw.randrange(99),
        max_tokens=draw.randint(1, 16),
        temperature=draw.choice([0, 1]),
        logprobs=draw.choice([None, 2]),
        frequency_penalty=draw.choice([0, 0.5]),
        logit_bias={POISON: -torch.inf},
        regex=draw.choice([None, None, "[a-c]{3,9}"]),
    )


@pytest.mark.faulty_drafter
@pytest.mark.parametrize("seed", range(12))
def test_ordinary_requests_among_failing_ones_equal_their_solo_runs(tiny, seed):
    draw = random.Random(seed)
    prompts = random_prompts([draw.randint(1, 14) for _ in range(10)], seed)
    params = [TAKES_O, *(ordinary_params(draw) for _ in range(4))]
    expected = solo_runs(tiny, prompts[:5], params)
    no_id_left = replace(SEEDED, logit_bias=dict.fromkeys(range(VOCAB), -torch.inf))
    endless = replace(SEEDED, max_tokens=40, logit_bias={POISON: -torch.inf})
    params += [TAKES_X, no_id_left, SEEDED, endless, endless]
    prompts[7].append(POISON)
    oracle = Oracle(prompts[:5], expected, accuracy=0.8)

    def propose(tokens, k):
        drafts = oracle.propose(tokens, k)
        if (chance := draw.random()) < 0.15:
            sys.exit(1)
        return [*drafts[:-1], POISON] if chance < 0.4 else drafts

    llm = tiny_llm(
        tiny,
        Scripted(propose),
        k=draw.randint(1, 5),
        platform=draw.choice([None, WITH_GRAPHS]),
        page_size=4,
        num_pages=draw.randint(15, 40),
        max_num_seqs=draw.randint(2, 8),
        max_num_batched_tokens=draw.choice([13, 64]),
    )
    poison_embedding(llm, POISON)
    llm._engine.overlap = draw.random() < 0.5
    requests = [llm._make_request(*x, is_chat=False) for x in zip(prompts, params, strict=True)]
    aborts = dict(zip(draw.sample(range(6), 2), requests[8:], strict=True))
    with EngineLoop(llm._engine, draw.sample(requests, len(requests))) as loop:
        for step, _ in enumerate(loop):
            llm._engine.scheduler.audit()
            if step in aborts:
                loop.abort(aborts[step])

    outputs = [request.output.result for request in requests]
    assert_same_outputs(outputs[:5], expected)
    assert Counter(output.finish_reason for output in outputs[5:]) == {"error": 3, "abort": 2}
    counts = llm.draft_counts()  # the drafter's, and the grammars'
    assert sum(x.num_draft_tokens for x in counts.values()) == sum(x.stats.drafted for x in outputs)
    num_accepted = sum(each.num_accepted_tokens for each in counts.values())
    assert num_accepted == sum(output.stats.accepted for output in outputs)
    assert counts["user_provided"].num_accepted_tokens > 0
    for output in outputs:
        assert 0 <= output.stats.steps + output.stats.accepted - len(output.token_ids) <= 1
    assert_all_pages_free(llm)
