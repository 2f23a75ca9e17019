"""A request's life: limits, preemption, aborts and failures."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from specframe import Drafter, Drafts, SamplingParams, SpecframeError, TokenDrafter
from support.drafters import Oracle, Scripted
from support.models import (
    VOCAB,
    assert_all_pages_free,
    ids,
    poison_embedding,
    random_prompts,
    tiny_llm,
)
from support.policy import choose_lengths

LONG = SamplingParams(max_tokens=24, seed=1, ignore_eos=True)
PROMPTS = random_prompts([5, 8, 3, 7])


@pytest.fixture(scope="module")
def plain(tiny):
    return tiny_llm(tiny).generate(PROMPTS, LONG)


def test_admitting_a_burst_takes_no_more_operations_than_one_request(tiny):
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            counts[-1] += 1
            return function(*args, **(kwargs or {}))

    llm = tiny_llm(tiny)
    params = SamplingParams(max_tokens=1, repetition_penalty=1.2, regex="[ab]+")
    llm.generate(PROMPTS, params)  # which allocates the tables of these options
    engine = llm._engine
    update_batch = engine._update_batch
    counts = []

    def counted(scheduled):
        counts.append(0)
        with Counting():
            update_batch(scheduled)

    engine._update_batch = counted
    llm.generate(PROMPTS[:1], params)
    llm.generate(PROMPTS, params)
    for_one, for_four = counts
    assert 0 < for_four <= for_one


def test_requests_admitted_together_inherit_no_deferred_rows(tiny):
    seen = []

    class Late(Drafter):
        may_run_late = True

        def draft(self, batch):
            return Drafts(batch.last_tokens[:, None])

        def run(self, outcome):
            seen.extend(outcome.rows.positions.tolist())

    llm = tiny_llm(tiny, Late, speculative={"adaptive": True}, enable_prefix_caching=False)
    choose_lengths(llm._engine, lambda: 0)
    llm.generate(random_prompts([2] * 3), SamplingParams(max_tokens=4, ignore_eos=True))
    seen.clear()
    llm.generate(random_prompts([10] * 3), LONG)
    assert seen.count(2) == 3  # in the prefills alone, although the slots had buffered it before
    assert seen.count(10) == 3


def test_preempted_requests_equal_their_solo_runs_and_the_drafter_is_told(tiny, plain):
    events = []

    class Watching(Oracle):
        def for_request(self, request):
            events.append(("start", request.id))
            return self

        def on_request_end(self, request):
            events.append(("end", request.id))

    llm = tiny_llm(tiny, Watching(PROMPTS, plain, 0.6), page_size=4, num_pages=14)
    assert ids(llm.generate(PROMPTS, LONG)) == ids(plain)
    assert len(events) > 2 * len(PROMPTS)
    for request in range(len(PROMPTS)):
        own = [kind for kind, owner in events if owner == request]
        assert own == ["start", "end"] * (len(own) // 2)
    assert_all_pages_free(llm)


def test_prefill_and_verification_share_a_step(tiny, plain):
    shapes = []

    class Watching(Drafter):
        def draft(self, batch):
            return Drafts(torch.ones(len(batch.slots), 1, dtype=torch.int64))

        def run(self, outcome):
            shapes.append((len(outcome.logits), len(outcome.slots), len(outcome.tokens)))

    llm = tiny_llm(tiny, Watching, k=2, max_num_batched_tokens=9)
    assert ids(llm.generate(PROMPTS, LONG)) == ids(plain)
    assert any(0 < verifying < requests for verifying, requests, _ in shapes)
    assert max(rows for _, _, rows in shapes) == 9


@pytest.mark.parametrize("length", [28, 60, 61, 62, 63])
def test_the_context_limit_ends_a_request(tiny, length):
    prompts, params = random_prompts([length]), SamplingParams(seed=0, ignore_eos=True)
    expected = tiny_llm(tiny, max_model_len=64).generate(prompts, params)
    (output,) = tiny_llm(tiny, Oracle(prompts, expected), 5, max_model_len=64).generate(
        prompts, params
    )
    assert (output.finish_reason, len(output.token_ids)) == ("length", 64 - length)
    assert output.token_ids == expected[0].token_ids


def test_a_small_pool_limits_the_length_and_says_so(tiny, caplog):
    llm = tiny_llm(tiny, page_size=4, num_pages=3)
    fits, too_long = llm.generate(random_prompts([5, 12]), LONG)
    assert (len(fits.token_ids), fits.finish_reason, too_long.finish_reason) == (
        7,
        "length",
        "error",
    )
    assert "max_model_len=12" in caplog.text


def test_bad_prompts_fail_alone(tiny, plain):
    bad = {"empty": "", "holds id 300": [1, VOCAB], "no room": [1] * 256, "token ids": [1.5]}
    bad["not valid Unicode"] = "a\ud800"
    *failed, good = tiny_llm(tiny).generate([*bad.values(), PROMPTS[0]], LONG)
    assert good == plain[0]
    for cause, output in zip(bad, failed, strict=True):
        assert (output.finish_reason, output.token_ids) == ("error", [])
        assert cause in output.error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature must be"),
        ({"top_p": 1.5}, "top_p must be"),
        ({"top_k": -2}, "top_k must be"),
        ({"frequency_penalty": 1e39}, "frequency_penalty must be"),
        ({"max_tokens": None, "min_tokens": 2**63}, "min_tokens must be"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"min_tokens": 9, "max_tokens": 3}, "exceeds max_tokens"),
        ({"stop": [""]}, "must not be empty"),
        ({"regex": "a", "grammar": "b"}, "only one of"),
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"logit_bias": {VOCAB: 1}}, "logit_bias holds id 300"),
        ({"stop_token_ids": [-1]}, "stop_token_ids holds id -1"),
        ({"logprobs": VOCAB + 1}, "only 300 ids"),
    ],
)
def test_bad_parameters_raise_before_any_work(tiny, options, message):
    with pytest.raises(ValueError, match=message):
        tiny_llm(tiny).stream("a", SamplingParams(**options))


def test_parameters_must_match_the_prompts(tiny):
    with pytest.raises(SpecframeError, match="1 SamplingParams were given for 2 prompts"):
        tiny_llm(tiny).generate(["a", "b"], [LONG])


def test_chat_applies_the_template(tiny):
    llm, messages = tiny_llm(tiny), [{"role": "user", "content": "hi"}]
    expected = llm.generate("user: hi\nassistant:", LONG)
    assert llm.chat(messages, LONG) == expected
    assert list(llm.stream(messages, LONG))[-1].output == expected[0]
    good, bad = llm.chat([messages, [{"content": "no role"}]], LONG)
    assert (good, bad.finish_reason) == (expected[0], "error")


@pytest.mark.parametrize("overlap", [False, True])
def test_closing_a_stream_frees_its_slot_for_the_next(tiny, plain, overlap):
    llm = tiny_llm(tiny, max_num_seqs=1)
    llm._engine.overlap = overlap  # a step of the closed stream is then still in flight
    for steps in (1, 2, 5):
        stream = llm.stream(PROMPTS[0], LONG)
        assert len(list(itertools.islice(stream, steps))) == steps
        stream.close()
        assert_all_pages_free(llm)
        assert llm.generate([PROMPTS[1]], LONG) == [plain[1]]


def test_a_stream_collected_in_the_middle_of_a_step_harms_no_other(tiny, plain):
    dropped = []
    llm = tiny_llm(tiny, Scripted(lambda tokens, k: dropped.clear() or []))
    dropped.append(llm.stream(PROMPTS[0], LONG))
    next(dropped[0])
    assert ids(llm.generate(PROMPTS, LONG)) == ids(plain)
    assert_all_pages_free(llm)


def test_prompts_of_other_types_are_never_misread(tiny, plain):
    llm = tiny_llm(tiny)
    assert llm.generate(torch.tensor(PROMPTS[0]), LONG) == plain[:1]
    assert llm.generate([b"abc"])[0].finish_reason == "error"
    with pytest.raises(SpecframeError, match="got a dict"):
        llm.chat({"role": "user", "content": "abc"})


def test_prompts_may_be_in_vllms_form(tiny, plain):
    llm = tiny_llm(tiny)
    as_ids = {"prompt_token_ids": PROMPTS[0]}
    assert llm.generate(as_ids, LONG) == llm.generate([as_ids | {"prompt": "a"}], LONG) == plain[:1]
    assert llm.generate({"prompt": "abc"}, LONG) == llm.generate("abc", LONG)
    assert list(llm.stream(as_ids, LONG))[-1].output == plain[0]
    with_image, empty = llm.generate([{"prompt": "a", "multi_modal_data": {}}, {}])
    assert "multi_modal_data" in with_image.error
    assert "must be a string or a list" in empty.error


def test_roles_are_read_as_data_sets_write_them(tiny, caplog):
    def chat(*roles):
        return llm.chat([{"role": role, "content": "hi"} for role in roles], LONG)

    llm = tiny_llm(tiny)
    assert chat("System", "human", "gpt", " User") == chat("system", "user", "assistant", "user")
    assert "unknown role" not in caplog.text
    assert chat("narrator") == llm.generate("narrator: hi\nassistant:", LONG)
    assert "role=narrator" in caplog.text


def test_an_overlong_prompt_gets_the_message_that_clients_know(tiny):
    (output,) = tiny_llm(tiny).generate([1] * 256)
    assert output.error.startswith("This model's maximum context length is 256 tokens")


def test_a_stop_string_may_be_a_special_token(tiny):
    params = SamplingParams(stop=["<eos>"], ignore_eos=True, logit_bias={0: 100}, max_tokens=5)
    (output,) = tiny_llm(tiny).generate("a", params)
    assert (output.token_ids, output.finish_reason) == ([0], "stop")


def test_a_chats_text_parts_are_joined_and_other_parts_fail_it(tiny):
    parts = [{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]
    chats = [[{"role": "user", "content": x}] for x in ("hi", parts, [{"type": "image"}])]
    whole, joined, image = tiny_llm(tiny).chat(chats, SamplingParams(seed=0, max_tokens=8))
    assert joined == whole
    assert "a list of text parts" in image.error


def test_streams_can_be_interleaved(tiny, plain):
    llm = tiny_llm(tiny)
    streams = [llm.stream(prompt, LONG) for prompt in PROMPTS]
    rounds = list(itertools.zip_longest(*streams))
    for pieces, expected in zip(zip(*rounds, strict=True), plain, strict=True):
        assert "".join(piece.text for piece in pieces if piece) == expected.text


def test_an_interrupt_leaves_the_llm_usable(tiny, plain):
    calls = itertools.count()

    def interrupt_once(tokens, k):
        if next(calls) == 9:
            raise KeyboardInterrupt
        return [1]

    llm = tiny_llm(tiny, Scripted(interrupt_once))
    bystander = llm.stream(PROMPTS[0], LONG)
    first = next(bystander)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPTS, LONG)
    assert first.text + "".join(piece.text for piece in bystander) == plain[0].text
    assert_all_pages_free(llm)
    assert ids(llm.generate(PROMPTS, LONG)) == ids(plain)


def test_nan_logits_and_full_masks_fail_only_their_requests(tiny, plain):
    llm = tiny_llm(tiny, Oracle(PROMPTS, plain))
    unused = next(t for t in range(1, 257) if t not in PROMPTS[0] + plain[0].token_ids + [7])
    poison_embedding(llm, unused)
    nothing_allowed = SamplingParams(logit_bias=dict.fromkeys(range(VOCAB), -torch.inf))
    poisoned, masked, good = llm.generate(
        [[unused], [3], PROMPTS[0]], [LONG, nothing_allowed, LONG]
    )
    assert [poisoned.finish_reason, masked.finish_reason] == ["error", "error"]
    assert "NaN" in poisoned.error
    assert good.token_ids == plain[0].token_ids
    assert ids(llm.generate([PROMPTS[0]], LONG)) == ids(plain[:1])  # on the poisoned pages


@pytest.mark.parametrize(
    "answer",
    [
        lambda tokens, k: [-1],
        lambda tokens, k: [1, VOCAB + 5][-k:],
        lambda tokens, k: itertools.repeat(1),
        lambda tokens, k: "junk",
        lambda tokens, k: None,
        lambda tokens, k: tokens.clear(),
        lambda tokens, k: 1 / 0,
    ],
)
@pytest.mark.faulty_drafter
def test_a_faulty_token_drafter_is_named_once_and_changes_nothing(tiny, plain, caplog, answer):
    assert ids(tiny_llm(tiny, Scripted(answer)).generate(PROMPTS, LONG)) == ids(plain)
    assert caplog.text.count("Scripted.propose") == 1


@pytest.mark.faulty_drafter
def test_a_tensor_drafter_with_wild_ids_is_named_and_changes_nothing(tiny, plain, caplog):
    class Wild(Drafter):
        def draft(self, batch):
            return Drafts(torch.randint(-VOCAB, 3 * VOCAB, (len(batch.slots), batch.k)))

    assert ids(tiny_llm(tiny, Wild).generate(PROMPTS, LONG)) == ids(plain)
    assert caplog.text.count("Wild.draft") == 1


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda ones: Drafts(ones), "tokens of shape [4, 5]"),
        (lambda ones: Drafts(ones[:, 1:].float()), "torch.float32"),
        (lambda ones: Drafts(ones[:, 1:], ones), "counts of shape"),
        (lambda ones: ones, "must return Drafts"),
        (lambda ones: 1 / 0, "ZeroDivisionError"),
    ],
)
@pytest.mark.faulty_drafter
def test_a_faulty_tensor_drafter_is_named_and_changes_nothing(tiny, plain, caplog, answer, cause):
    class Faulty(Drafter):
        def draft(self, batch):
            return answer(torch.ones(len(batch.slots), batch.k + 1, dtype=torch.int32))

        def run(self, outcome):
            raise KeyError("lost")

    assert ids(tiny_llm(tiny, Faulty).generate(PROMPTS, LONG)) == ids(plain)
    assert [caplog.text.count(f"Faulty.{method}") for method in ("draft", "run")] == [1, 1]
    assert cause in caplog.text


def test_the_drafter_argument_is_checked(tiny):
    with pytest.raises(SpecframeError, match="must be a TokenDrafter instance"):
        tiny_llm(tiny, TokenDrafter)
    with pytest.raises(SpecframeError, match="not both"):
        tiny_llm(tiny, Scripted(list), speculative={"method": "ngram"})
