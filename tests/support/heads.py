"""Watching a neural drafter. Verification hides its faults, so its own logits are compared."""

import functools
import importlib
import os
from dataclasses import dataclass, field, replace
from unittest import mock

import pytest
import torch

from specframe import SamplingParams
from specframe.config.settings import load_settings
from specframe.engine.target import resolve_target
from specframe.registry.discovery import find_plugin
from specframe.spec_decode.draft_batch import ChainDraftBatch
from specframe.testing import tiny
from support.models import ids, random_prompts, tiny_llm

PROMPTS = random_prompts([23, 1, 9])
# Few ids are in play, so that even a random head has drafts accepted.
NARROW = SamplingParams(
    max_tokens=14, seed=3, temperature=9.0, logit_bias={10: 300.0, 20: 300.0}, ignore_eos=True
)


def oracle(name):
    """A reference package. Without it the test is skipped, except in CI."""
    if "CI" not in os.environ:
        pytest.importorskip(name, reason="docs/architecture.md says how to install it")
    return importlib.import_module(name)


def save_untrained_head(method, model, folder):
    target = resolve_target(load_settings(None, {"model": model, "device": "cpu"}).engine)
    tiny.save_untrained_head(find_plugin(method), target, folder)
    return str(folder)


@dataclass
class Round:
    """One request's drafting in one step."""

    drafts: list = field(default_factory=list)
    logits: list = field(default_factory=list)


def record_rounds(llm, prompts, params):
    """The outputs, and each round by the tokens that it followed."""
    rounds, sample = {}, ChainDraftBatch.sample
    sequences = llm._engine.runner.batch.token_table

    def recording(batch, logits, earlier=None, **options):
        drafts = sample(batch, logits, earlier, **options)
        for row, slot in enumerate(batch.slots.tolist()):
            history = tuple(sequences.tokens[slot, : sequences.lengths[slot]].tolist())
            if earlier is None:
                rounds[history] = Round()
            rounds[history].drafts = drafts.tokens[row].tolist()
            rounds[history].logits.append(logits[row].cpu().clone())
        return drafts

    with mock.patch.object(ChainDraftBatch, "sample", recording):
        return llm.generate(prompts, params), rounds


def drafting_checker(target, speculative):
    """A check that recorded rounds equal those of a request that was prefilled in one piece."""
    alone = tiny_llm(target, k=3, speculative=speculative, enable_prefix_caching=False)

    @functools.cache
    def from_one_prefill(history):
        # The noise is keyed by position, so the history's last token is sampled again.
        return record_rounds(alone, [history[:-1]], replace(NARROW, max_tokens=3))[1][history]

    def check(rounds):
        assert len(rounds) > 5
        for history, drafting in rounds.items():
            expected, count = from_one_prefill(history), len(drafting.drafts)
            assert drafting.drafts == expected.drafts[:count]
            torch.testing.assert_close(drafting.logits, expected.logits[:count])

    return check


def assert_drafts_do_not_depend_on_the_engine(target, speculative, *variants):
    """Whole or chunked, preempted or not, alone or in a batch, and under each of `variants`."""
    check = drafting_checker(target, speculative)
    plain = tiny_llm(target).generate(PROMPTS, NARROW)
    engines = [
        {},
        {"max_num_batched_tokens": 5, "max_num_seqs": 1},
        {"max_num_batched_tokens": 13},
        {"page_size": 2, "num_pages": 22},
    ]
    for options, settings in [*(({}, each) for each in engines), *((v, {}) for v in variants)]:
        llm = tiny_llm(target, k=3, speculative=speculative | options, **settings)
        outputs, rounds = record_rounds(llm, PROMPTS, NARROW)
        assert ids(outputs) == ids(plain)
        assert 0 < sum(o.stats.accepted for o in outputs) < sum(o.stats.drafted for o in outputs)
        check(rounds)

    greedy = SamplingParams(max_tokens=12, temperature=0)
    assert ids(llm.generate(PROMPTS, greedy)) == ids(tiny_llm(target).generate(PROMPTS, greedy))


def assert_graphs_draft_as_the_cpu_does(target, speculative):
    for nodes, enforce_eager in [(None, False), (None, True), (5, False)]:
        shape = {"k": 3, "speculative": speculative | {"max_total_draft_tokens": nodes}}
        expected = tiny_llm(target, **shape).generate(PROMPTS, NARROW)
        on_gpu = {"device": "cuda", "dtype": "float32", "enforce_eager": enforce_eager}
        llm = tiny_llm(target, **shape, **on_gpu)
        for _ in ("capture", "replay"):
            assert llm.generate(PROMPTS, NARROW) == expected  # the stats too
