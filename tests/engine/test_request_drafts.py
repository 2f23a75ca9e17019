"""Drafts that come with a request: a `prediction`, and the text that a grammar forces."""

import random
import string
from dataclasses import replace
from unittest import mock

import pytest
import torch

from specframe import Drafter, Drafts, DraftTree, SamplingParams
from specframe.spec_decode.prediction import PredictedText, Prediction
from specframe.spec_decode.request_drafts import (
    CPU_ROW_COSTS,
    GPU_ROW_COSTS,
    MAX_REQUEST_DRAFT_ROWS,
    RequestDraftPlanner,
)
from specframe.spec_decode.trees import DraftSize
from support.drafters import Oracle, Scripted
from support.graphs import WITH_GRAPHS
from support.heads import NARROW, drafting_checker, record_rounds, save_untrained_head
from support.models import (
    assert_all_pages_free,
    byte_tokenizer,
    random_prompts,
    save_tiny_model,
    tiny_llm,
)
from support.solo import assert_same_outputs, plain_llm, solo_runs

ID_OF = byte_tokenizer().convert_tokens_to_ids
PROMPTS = random_prompts([5, 9, 3])
# No two of these letters merge, so a text's tokens are the ones that were sampled.
LETTERS = SamplingParams(
    max_tokens=60,
    seed=1,
    temperature=5.0,
    logit_bias=dict.fromkeys(ID_OF(list(string.ascii_uppercase)), 300.0),
    logprobs=1,
)
KEYS = {
    "type": "object",
    "properties": {name: {"type": "boolean"} for name in ("north", "east", "south")},
    "required": ["north", "east", "south"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def llm(tiny):
    return tiny_llm(tiny)


@pytest.fixture(scope="module")
def head(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("head") / "eagle3"
    return {"method": "eagle3", "model": save_untrained_head("eagle3", tiny, folder)}


@pytest.fixture(scope="module")
def mixed(tiny):
    """A request with an edited prediction, one with a grammar, and one with neither."""
    params = [LETTERS, SamplingParams(json_schema=KEYS, seed=2), replace(LETTERS, max_tokens=20)]
    plain = solo_runs(tiny, PROMPTS, params)
    text = plain[0].text
    params[0] = replace(LETTERS, prediction=f"{text[:25]}??{text[26:]}")
    return params, plain


def steps_to_follow(predicted, output):
    """With drafts of full length wherever the prediction offers any."""
    prediction, position, steps = Prediction(PredictedText(predicted)), 0, 0
    while position < len(output):
        draft = prediction.draft(31)
        steps += 1
        for guess in [*(draft.token_ids if draft else ()), None][: len(output) - position]:
            prediction.advance(output[position])
            position += 1
            if guess != output[position - 1]:
                break
    return steps


@pytest.mark.parametrize(
    ("edit", "steps"),
    [
        (lambda x: x, 2),
        (lambda x: [*x[:20], 900, *x[21:]], 3),
        (lambda x: [*x[:20], 900, 901, 902, *x[21:]], 4),
        (lambda x: [*x[:20], 900, 901, 902, *x[20:]], 3),
        (lambda x: x[:20] + x[24:], 7),
        (lambda x: x[30:] + x[:30], 3),
        (lambda x: [*x[:20], *range(900, 1400), *x[20:]], 5),
        (lambda x: [], 60),
    ],
    ids=["same", "swap", "longer", "inserted", "deleted", "moved", "long gap", "empty"],
)
def test_a_prediction_finds_its_place_after_an_edit(edit, steps):
    output = list(range(60))
    assert steps_to_follow(edit(output), output) == steps


def test_repeated_passages_are_followed_in_their_order():
    line = [1, 2, 3, 4, 5, 6, 7, 8]
    predicted = [token for number in range(100, 107) for token in [*line, number]]
    output = [999 if token == 103 else token for token in predicted]
    assert steps_to_follow(predicted, output) == 3


@pytest.mark.parametrize("costs", [CPU_ROW_COSTS, GPU_ROW_COSTS])
def test_an_unrelated_prediction_is_seldom_drafted(costs):
    """Both texts draw on one vocabulary by Zipf's law, so short matches abound."""
    draw = random.Random(0).choices
    predicted, output = (draw(range(500), [1 / n for n in range(1, 501)], k=400) for _ in "ab")
    prediction = Prediction(PredictedText(predicted))
    is_gpu = costs == GPU_ROW_COSTS
    planner = RequestDraftPlanner(max_drafts=31, costs=costs, uses_graphs=is_gpu)
    num_matches = wasted_steps = 0
    for token in output:
        prediction.advance(token)
        if draft := prediction.draft(31):
            plan = planner.plan(
                {0: draft}, batch_size=1, cascade_size=DraftSize.chain(0), stalls_overlap=is_gpu
            )
            num_matches += 1
            if plan.drafts:  # on a GPU it also ends the overlap, which costs half a step
                wasted_steps += costs.of(1 + plan.length) / costs.of(1) - 1 + is_gpu / 2
    assert num_matches > 200
    assert wasted_steps <= 0.03 * len(output)


def test_the_length_suits_the_whole_batch_and_must_beat_the_cascade():
    planner = RequestDraftPlanner(max_drafts=31, costs=GPU_ROW_COSTS, uses_graphs=True)
    prediction = Prediction(PredictedText(range(100)))
    for token in range(10):
        prediction.advance(token)

    def length(num_drafts, batch_size, k=0, max_tokens=31):
        drafts = dict.fromkeys(range(num_drafts), prediction.draft(max_tokens))
        options = {
            "batch_size": batch_size,
            "cascade_size": DraftSize.chain(k),
            "stalls_overlap": False,
        }
        return planner.plan(drafts, **options).length

    assert (length(1, 1), length(1, 64), length(64, 64), length(200, 200)) == (31, 0, 4, 0)
    assert all(n * (1 + length(n, n)) <= MAX_REQUEST_DRAFT_ROWS for n in range(1, 257))
    planner.record_cascade([0])
    assert length(1, 1, k=4, max_tokens=2) == 31
    for _ in range(10):
        planner.record_cascade([3])
    assert (length(1, 1, k=4, max_tokens=2), length(1, 1, k=4)) == (0, 31)


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0, "frequency_penalty": 50.0}, {"regex": "[A-Z]{50}"}, {"n": 2}],
    ids=str,
)
def test_a_prediction_needs_no_speculative_config(tiny, llm, options):
    params = replace(LETTERS, **options)
    plain = plain_llm(tiny).generate(PROMPTS[:1], params)
    text = plain[0].text
    outputs = llm.generate(PROMPTS[:1], replace(params, prediction=f"{text[:20]}?{text[23:]}"))
    assert_same_outputs(outputs, plain)
    assert [x.text for x in outputs[0].outputs] == [x.text for x in plain[0].outputs]
    assert outputs[0].stats.steps <= 15
    assert llm.draft_counts()["prediction"].num_accepted_tokens >= outputs[0].stats.accepted


def test_a_stop_ends_the_request_inside_a_predicted_run(tiny, llm):
    text = plain_llm(tiny).generate(PROMPTS[:1], LETTERS)[0].text
    params = replace(LETTERS, stop=text[2:6])
    (output,) = llm.generate(PROMPTS[:1], replace(params, prediction=text))
    assert_same_outputs([output], plain_llm(tiny).generate(PROMPTS[:1], params))
    assert (output.text, output.stats.steps, output.stats.accepted) == (text[:2], 2, 5)
    assert output.stats.drafted > 5


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        (None, {"page_size": 2, "num_pages": 40, "max_model_len": 70}),
        (None, {"max_num_batched_tokens": 20}),
        (None, {"platform": WITH_GRAPHS}),
        ({"method": "ngram"}, {"platform": WITH_GRAPHS}),
        ({"method": "ngram", "max_total_draft_tokens": 7}, {}),
        ("head", {"platform": WITH_GRAPHS}),
        ("head with trees", {"platform": WITH_GRAPHS}),
        ("adaptive head", {}),
    ],
)
def test_the_text_is_the_same_beside_any_drafter(tiny, head, mixed, mode, settings):
    params, plain = mixed
    if isinstance(mode, str):
        trees = {"max_total_draft_tokens": 7} if "trees" in mode else {}
        mode = head | trees | {"adaptive": "adaptive" in mode}
    llm = tiny_llm(tiny, k=3, speculative=mode, max_num_seqs=4, **settings)
    for llm._engine.overlap in (False, True):
        outputs = llm.generate(PROMPTS, params)
        assert_same_outputs(outputs, plain)
        for output in outputs[:2]:
            assert output.stats.steps <= len(output.token_ids) / 2
    assert_all_pages_free(llm)


def test_steps_overlap_until_a_prediction_is_found_and_then_replay_one_graph(tiny):
    llm = tiny_llm(tiny, platform=WITH_GRAPHS, max_num_seqs=1)
    engine = llm._engine
    engine.overlap = True
    engine._planner = RequestDraftPlanner(max_drafts=31, costs=GPU_ROW_COSTS, uses_graphs=True)
    graphs = engine.runner.graphs._graphs
    assert not any(shape.num_drafts for shape, *_ in graphs)
    (plain,) = plain_llm(tiny).generate(PROMPTS[:1], LETTERS)
    for _ in ("capture", "replay"):
        pieces = llm.stream(PROMPTS[0], replace(LETTERS, prediction=plain.text[20:]))
        steps = [(piece, len(engine._in_flight)) for piece in pieces]
        assert_same_outputs([steps[-1][0].output], [plain])
        assert [num_in_flight for _, num_in_flight in steps[:20]] == [1] * 20
        assert len(steps) < 30
    assert [shape.num_drafts for shape, *_ in graphs if shape.num_drafts] == [31]


def test_a_head_drafts_as_before_after_predicted_steps(tmp_path, monkeypatch):
    # A text of two ids matches anywhere, and the head would never have its turn.
    monkeypatch.setattr(PredictedText, "places_after", lambda *_, around: [])
    tokenizer = byte_tokenizer([])
    folder = save_tiny_model(tmp_path / "model", tokenizer=tokenizer)
    head = {"method": "eagle3", "model": save_untrained_head("eagle3", folder, tmp_path / "head")}
    params = replace(NARROW, max_tokens=40)
    llm = tiny_llm(folder, k=3, speculative=head)
    prediction = llm.generate(PROMPTS[:1], params)[0].text[:16]
    _, rounds = record_rounds(llm, PROMPTS[:1], replace(params, prediction=prediction))
    assert min(map(len, rounds)) > len(PROMPTS[0]) + 16
    drafting_checker(folder, head)(rounds)


def test_forced_text_takes_no_steps_of_its_own(tiny, llm):
    params = SamplingParams(json_schema=KEYS, seed=0)
    (plain,) = plain_llm(tiny).generate("a", params)
    (output,) = llm.generate("a", params)
    assert_same_outputs([output], [plain])
    assert plain.stats.steps == len(plain.token_ids) > 40
    # The prefill, one up to each value's first letter, and one for the last value's rest.
    assert output.stats.steps == 5
    assert output.stats.drafted == output.stats.accepted
    assert llm.draft_counts()["grammar"].num_accepted_tokens == output.stats.accepted


class Fixed(Drafter):
    capturable = True
    tokens = parents = None

    def draft(self, batch):
        tokens, parents = (
            None if each is None else torch.tensor(each).expand(len(batch.slots), -1)
            for each in (self.tokens, self.parents)
        )
        return Drafts(tokens, parents=parents)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    ("letters", "parents", "num_allowed"),
    [
        ("AB?A", None, 2),
        ("?AAA", None, 0),
        ("?AABB?", [-1, -1, 0, 1, -1, 4], 3),
        ("??AB", [-1, -1, 0, 1], 0),
    ],
)
def test_forbidden_drafts_get_no_rows(tiny, on_device, letters, parents, num_allowed):
    tokens = ID_OF(list(letters))
    drafter = Scripted(lambda _, k: DraftTree(tokens, parents) if parents else tokens[:k])
    if on_device:
        drafter = type("Fixed", (Fixed,), {"tokens": tokens, "parents": parents})
    llm = tiny_llm(tiny, drafter, speculative={"max_total_draft_tokens": parents and 8})
    params = SamplingParams(regex="[AB]+", seed=0, max_tokens=20, min_tokens=20, temperature=5.0)
    model = llm._engine.runner.model
    with mock.patch.object(model, "forward", wraps=model.forward) as forward:
        outputs = llm.generate("a", params)
    assert_same_outputs(outputs, plain_llm(tiny).generate("a", params))
    # In the last step the length limit cuts the drafts, before the grammar sees them.
    assert max(len(call.args[0]) for call in forward.call_args_list[:-1]) == 1 + num_allowed
    assert (outputs[0].stats.accepted > 0) == (num_allowed > 0)
    assert llm.draft_counts()["user_provided"].num_draft_tokens == outputs[0].stats.drafted


def test_a_sampled_draft_stays_for_the_rejection_rule(tiny, head):
    """Dropping it would draw from p, where the rule needs what is left of p after q."""
    llm = tiny_llm(tiny, k=3, speculative=head | {"acceptance": "rejection"})
    (output,) = llm.generate("a", SamplingParams(regex="[AB]+", max_tokens=9, min_tokens=9, seed=0))
    assert output.stats.drafted > output.stats.steps + output.stats.accepted


def test_a_better_drafter_keeps_its_place(tiny):
    params = SamplingParams(regex="([A-Z]{6}-)+", seed=0, max_tokens=120, min_tokens=120)
    plain = solo_runs(tiny, PROMPTS[:1], [params])
    (output,) = tiny_llm(tiny, Oracle(PROMPTS[:1], plain)).generate(PROMPTS[:1], params)
    assert output.stats.steps <= 26


@pytest.mark.parametrize("prediction", ["\ud800", "a" * (2**20 + 1), [1]], ids=len)
def test_a_bad_prediction_is_named(prediction):
    with pytest.raises(ValueError, match="prediction"):
        SamplingParams(prediction=prediction)
