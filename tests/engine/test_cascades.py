"""Several drafters at once, and drafters that are switched off and on."""

import itertools
from dataclasses import replace

import pytest

from specframe import LLM, SamplingParams, SpecframeError
from support.drafters import Oracle, Scripted
from support.graphs import WITH_GRAPHS
from support.heads import NARROW, PROMPTS, drafting_checker, record_rounds, save_untrained_head
from support.models import assert_all_pages_free, ids, tiny_llm
from support.policy import choose_lengths

LONG = replace(NARROW, max_tokens=60)
FIXED = {"num_speculative_tokens": 3, "adaptive": False}


@pytest.fixture(scope="module")
def heads(tiny, tmp_path_factory):
    folders = {
        m: save_untrained_head(m, tiny, tmp_path_factory.mktemp(m)) for m in ("eagle3", "mtp")
    }
    folders["draft_target"] = tiny
    return {method: {"method": method, "model": folder} for method, folder in folders.items()}


@pytest.fixture(scope="module")
def plain(tiny):
    return tiny_llm(tiny).generate(PROMPTS, LONG)


def cascade_llm(tiny, first, *later, **settings):
    return tiny_llm(tiny, speculative_config=[FIXED | first, *later], **settings)


@pytest.mark.parametrize("method", ["eagle3", "mtp", "draft_target"])
def test_a_head_drafts_the_same_after_steps_that_ngram_won(tiny, heads, plain, method):
    llm = cascade_llm(tiny, {"method": "ngram", "prompt_lookup_min": 4}, heads[method])
    outputs, rounds = record_rounds(llm, PROMPTS, LONG)
    assert ids(outputs) == ids(plain)
    drafting_checker(tiny, heads[method])(rounds)
    counts = llm.draft_counts()
    assert list(counts) == ["ngram", method]
    assert all(each.num_accepted_tokens for each in counts.values())
    for stat, counter in [("drafted", "num_draft_tokens"), ("accepted", "num_accepted_tokens")]:
        total = sum(getattr(each, counter) for each in counts.values())
        assert total == sum(getattr(output.stats, stat) for output in outputs)


def test_each_request_takes_the_first_drafter_with_drafts(tiny, heads, plain):
    only_first = Oracle(PROMPTS[:1], plain[:1])
    drafter = Scripted(lambda t, k: only_first.propose(t, k) if t[:23] == PROMPTS[0] else [])
    later = heads["draft_target"] | {"num_speculative_tokens": 1}
    llm = LLM(
        tiny,
        drafter=drafter,
        speculative_config=[FIXED | {"method": "user_provided"}, later, {"method": "ngram"}],
        dtype="float64",
        device="cpu",
    )
    outputs = llm.generate(PROMPTS, LONG)
    assert ids(outputs) == ids(plain)
    assert [output.stats.steps for output in outputs] == [16, 31, 31]
    by_position = {name: x.num_accepted_tokens_per_pos for name, x in llm.draft_counts().items()}
    assert by_position == {"user_provided": [15, 15, 14], "draft_target": [58], "ngram": [0, 0, 0]}


def test_two_heads_get_their_own_taps_and_layers(tiny, heads):
    mtp = heads["mtp"] | {"target_state": "before_norm"}
    both = record_rounds(cascade_llm(tiny, mtp, heads["eagle3"]), PROMPTS, LONG)[1]
    drafting_checker(tiny, heads["eagle3"])(
        both
    )  # the later drafter's rounds are the ones on record


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ({"method": "ngram", "acceptance": "rejection"}, r"conflicting samplers: .*\[1\]"),
        ({"method": "ngram", "prompt_lookup_mx": 3}, r"did you mean 'speculative_config\[1\]"),
        ({"prompt_lookup_max": 3}, r"speculative_config\[1\]\.method is required"),
        ("ngram", r"speculative_config\[1\] must be a mapping"),
    ],
)
def test_a_bad_entry_is_named(tiny, later, message):
    with pytest.raises(SpecframeError, match=message):
        cascade_llm(tiny, {"method": "ngram"}, later)


def test_a_plugins_own_sampler_conflicts_with_anothers(tiny, heads):
    thinking = {"begin_thinking_phase_token": 1, "end_thinking_phase_token": 2}
    relaxed = heads["mtp"] | {"use_relaxed_acceptance_for_thinking": True} | thinking
    with pytest.raises(SpecframeError, match="MatchSampler from ngram and RelaxedSampler from mtp"):
        cascade_llm(tiny, {"method": "ngram"}, relaxed)


def test_an_overruled_key_is_reported(tiny, caplog):
    llm = cascade_llm(tiny, {"method": "ngram"}, {"method": "ngram", "max_draft_len": 9})
    assert "speculative_config[1].num_speculative_tokens" in caplog.text
    assert len(llm.draft_counts()["ngram.2"].num_accepted_tokens_per_pos) == 3


def switched(llm, lengths):
    upcoming = itertools.cycle(lengths)
    choose_lengths(llm._engine, lambda: next(upcoming))
    return llm


@pytest.mark.parametrize("method", ["eagle3", "mtp", "draft_target"])
@pytest.mark.parametrize("settings", [{}, {"page_size": 2, "num_pages": 60, "max_num_seqs": 2}])
def test_a_head_that_was_off_catches_up(tiny, heads, plain, method, settings):
    llm = cascade_llm(tiny, heads[method] | {"adaptive": True}, **settings)
    switched(llm, [3, 0, 3, 2, 0, 0, 0, 3, 1, *[0] * 19, 3, 3])
    outputs, rounds = record_rounds(llm, PROMPTS, LONG)
    assert ids(outputs) == ids(plain)
    drafting_checker(tiny, heads[method])(rounds)
    assert_all_pages_free(llm)


def test_a_head_that_is_off_runs_once_for_many_steps(tiny, heads):
    llm = switched(cascade_llm(tiny, heads["eagle3"] | {"adaptive": True}), [0])
    drafter, rows = llm._engine.spec.entries[0].drafter, []
    drafter.run = lambda outcome: rows.append(len(outcome.tokens))
    llm.generate(PROMPTS[:1], LONG)
    assert rows == [23, 16, 16, 16]


def test_turning_a_head_off_and_on_captures_no_graph_after_start_up(tiny, heads):
    entry = heads["eagle3"] | {"adaptive": True}
    llm = cascade_llm(tiny, entry, max_num_seqs=3, platform=WITH_GRAPHS)
    graphs = switched(llm, [3, 0, 3, 0, 0, 0, 1, *[0] * 19])._engine.runner.graphs
    at_start_up = graphs.num_warm_ups
    for prompt in PROMPTS:
        llm.generate([prompt], SamplingParams(temperature=0, max_tokens=60, ignore_eos=True))
    assert graphs.num_warm_ups == at_start_up


@pytest.mark.parametrize(("overlap", "slots"), [(False, 3), (True, 3), (True, 1)])
@pytest.mark.parametrize("first", ["eagle3", "split", "draft_target", "ngram"])
def test_padded_and_replayed_steps_draft_as_eager_ones(tiny, heads, first, overlap, slots):
    entries = {
        "split": [heads["eagle3"] | {"eagle3_one_model": False}],
        "ngram": [{"method": "ngram", "prompt_lookup_min": 3}, heads["mtp"]],
    }.get(first) or [heads[first]]
    params = [
        LONG,
        replace(LONG, logprobs=2, max_tokens=9),
        SamplingParams(regex="[a-c]{9}", seed=1),
    ]
    prompts, settings = PROMPTS * 3, {"max_num_seqs": slots, "max_num_batched_tokens": 64}
    eager = cascade_llm(tiny, *entries, **settings)
    settings["platform"] = WITH_GRAPHS
    replayed = cascade_llm(tiny, *entries, **settings)
    adaptive = cascade_llm(tiny, entries[0] | {"adaptive": True}, *entries[1:], **settings)
    switched(adaptive, [3, 0, 0, 0, 3, 1, *[0] * 17])
    for llm in (replayed, adaptive):
        llm._engine.overlap = overlap
    expected = eager.generate(prompts, params * 3)
    outputs = replayed.generate(prompts, params * 3)
    assert [(x.token_ids, x.stats) for x in outputs] == [(x.token_ids, x.stats) for x in expected]
    assert ids(adaptive.generate(prompts, params * 3)) == ids(expected)
    if first == "draft_target":  # the target itself, so any stale KV would cost a draft
        stats = [output.stats for output in adaptive.generate(prompts, LONG)]
        assert all(each.accepted == each.drafted > 0 for each in stats)
    assert_all_pages_free(adaptive)
