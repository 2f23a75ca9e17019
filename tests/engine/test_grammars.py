"""Structured output, with and without speculation."""

import json
import random
import re

import jsonschema
import pytest
from llguidance import LLMatcher

from specframe import Checkpoint, SamplingParams, SpecframeError
from specframe.sampling.grammar_compiler import GrammarCompiler
from specframe.sampling.grammar_source import GrammarSource
from support.drafters import Oracle, Scripted
from support.models import (
    EOS,
    assert_all_pages_free,
    byte_tokenizer,
    random_prompts,
    save_tiny_model,
    tiny_llm,
)
from support.solo import assert_same_outputs, plain_llm, solo_runs

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "tag": {"type": "string", "maxLength": 4}},
    "required": ["ok", "tag"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("accuracy", [1.0, 0.6])
def test_json_schema_output_validates(tiny, accuracy):
    prompts = random_prompts([3, 4, 5, 6])
    params = [SamplingParams(json_schema=SCHEMA, seed=seed, max_tokens=90) for seed in range(4)]
    plain = solo_runs(tiny, prompts, params)
    outputs = tiny_llm(tiny, Oracle(prompts, plain, accuracy)).generate(prompts, params)
    assert_same_outputs(outputs, plain)
    for output in outputs:
        assert output.finish_reason == "stop"
        jsonschema.validate(json.loads(output.text), SCHEMA)


@pytest.mark.parametrize("script", [["b", "x", "d"], ["b", "c", "<eos>", "a"], ["b", "d", "d"]])
@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": "xb(c|d)"},
        {"grammar": 'start: "x" "b" ("c" | "d")'},
        {"grammar": 'start: "x" middle ("c" | "d")\nmiddle[max_tokens=1]: /b/'},
    ],
)
def test_an_illegal_draft_is_an_ordinary_rejection(tiny, caplog, script, constraint):
    drafts = byte_tokenizer().convert_tokens_to_ids(script)
    llm = tiny_llm(tiny, Scripted(lambda tokens, k: drafts))
    params = [SamplingParams(seed=seed, temperature=9.0, **constraint) for seed in range(6)]
    outputs = llm.generate([[5]] * 6, params)
    assert_same_outputs(outputs, solo_runs(tiny, [[5]] * 6, params))
    assert all(re.fullmatch("xb[cd]", output.text) for output in outputs)
    assert all(output.stats.accepted for output in outputs)
    assert not caplog.records


@pytest.mark.parametrize(
    "constraint",
    [{"regex": "("}, {"json_schema": "{"}, {"json_schema": {"type": 3}}, {"grammar": "?"}],
)
def test_a_bad_grammar_raises_before_any_work(tiny, constraint):
    with pytest.raises(SpecframeError, match=f"invalid {next(iter(constraint))}"):
        plain_llm(tiny).generate(["a", "b"], [SamplingParams(), SamplingParams(**constraint)])
    assert_all_pages_free(plain_llm(tiny))


def test_a_rejected_branch_leaves_no_mask_behind(tmp_path):
    """Both branches are in the same lexeme at the same depth, but must end differently."""
    tokenizer = byte_tokenizer([("a", "a"), ("b", "a")])
    folder, id_of = save_tiny_model(tmp_path, tokenizer=tokenizer), tokenizer.convert_tokens_to_ids
    params = SamplingParams(
        grammar='start: "x" ("a" X "1" | "b" X "2")\nX: /[ab]+/',
        logit_bias={id_of("ba"): 50, id_of("1"): 100, id_of("2"): 100},
        temperature=0,
    )
    llm = tiny_llm(folder, Scripted(lambda tokens, k: [id_of("aa")] * (len(tokens) == 2)))
    (output,) = llm.generate("q", params)
    assert (output.text, output.finish_reason, output.stats.drafted) == ("xba2", "stop", 1)


def test_drafts_from_other_valid_texts_change_nothing(tmp_path):
    merges = [("a", "a"), ("b", "a"), ("(", "a"), ("[", "a"), ("a", ")"), ("a", "]")]
    folder = save_tiny_model(tmp_path, tokenizer=byte_tokenizer(merges))
    nested = 'start: item+\nitem: "(" item ")" | "[" item "]" | /[ab]+/'
    prompts = [[5]] * 40
    params = [
        SamplingParams(grammar=nested, seed=n, temperature=5, max_tokens=14) for n in range(40)
    ]
    plain, choose = solo_runs(folder, prompts, params), random.Random(0).choice
    drafter = Scripted(lambda tokens, k: choose(plain).token_ids[len(tokens) - 1 :][:k])
    outputs = tiny_llm(folder, drafter).generate(prompts, params)
    assert_same_outputs(outputs, plain)
    assert sum(output.stats.accepted for output in outputs) > 0


@pytest.mark.parametrize("rest", ['rest: rest "b"', "rest: X\nX: /[b-c]+/ & /[d-e]+/"])
def test_a_dead_end_reached_by_drafts_is_the_same_error(tiny, rest):
    params = SamplingParams(grammar=f"start: /a/ /a/ rest\n{rest}", temperature=0)
    (plain,) = plain_llm(tiny).generate("x", params)
    llm = tiny_llm(tiny, Scripted(lambda tokens, k: plain.token_ids[:1] * k))
    (output,) = llm.generate("x", params)
    assert plain.error.startswith("the grammar failed: ")
    assert (output.text, output.error, output.stats.accepted) == ("aa", plain.error, 1)


def test_the_tokenizer_may_have_more_ids_than_the_model(tmp_path):
    llm = tiny_llm(save_tiny_model(tmp_path, vocab_size=200))
    (output,) = llm.generate([[5]], SamplingParams(regex="[0-9]{6}", seed=0))
    assert re.fullmatch("[0-9]{6}", output.text)


@pytest.mark.parametrize("constraint", [{"regex": '"<eos>"'}, {"json_schema": {"const": "<eos>"}}])
def test_a_literal_may_spell_a_special_token(tiny, constraint):
    llm = tiny_llm(tiny, Scripted(lambda tokens, k: [EOS] * k))
    (output,) = llm.generate("a", SamplingParams(seed=0, **constraint))
    assert (output.text, output.finish_reason) == ('"<eos>"', "stop")


@pytest.mark.parametrize(
    "regex", ["[a-z ]{3,34}\\.", "[a-z]{1,33}", "[b-z ]{0,40}", "[^.]{12,31}", "(ab| ){1,40}"]
)
def test_masks_of_long_word_tokens_stop_at_a_regexs_bound(tmp_path, regex):
    """The tokens have 1 to 32 letters, on both sides of each limit of the word slices."""
    merges = [("b" * length, "b") for length in range(1, 32)] + [("a", "b"), ("Ġ", "b")]
    tokenizer = byte_tokenizer(merges)
    checkpoint = Checkpoint(save_tiny_model(tmp_path, tokenizer=tokenizer, vocab_size=320))
    compiled = GrammarCompiler(checkpoint).compile(GrammarSource(answer={"regex": regex}))
    matcher = compiled.start.deep_copy()
    unsliced = LLMatcher(compiled.tokenizer.with_slices([]), LLMatcher.grammar_from_regex(regex))
    token = tokenizer.convert_tokens_to_ids("ab" if "ab" in regex else "b")
    for _ in range(31):
        assert matcher.compute_bitmask() == unsliced.compute_bitmask()
        assert matcher.consume_token(token)
        assert unsliced.consume_token(token)
