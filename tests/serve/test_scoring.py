"""`echo` and prompt logprobs, as lm-eval and vLLM's clients ask for them."""

import json

import pytest

from support.models import EOS
from support.replies import USER
from support.servers import CHAT_ROUTE, COMPLETION_ROUTE

LM_EVAL = {"model": "tiny", "echo": True, "max_tokens": 1, "logprobs": 1, "temperature": 0}


@pytest.fixture
def complete(server):
    return server.client().completions.create


def test_echoed_logprobs_are_those_of_generating_the_same_tokens(complete):
    generated = complete(model="tiny", prompt="Hi", max_tokens=20, temperature=0, logprobs=1)
    start = complete(prompt="Hi", **LM_EVAL | {"max_tokens": 20})
    expected = generated.choices[0].logprobs
    assert start.choices[0].text == "Hi" + generated.choices[0].text
    assert start.choices[0].logprobs.token_logprobs[2:] == pytest.approx(expected.token_logprobs)

    letters = {str(token): 100 for token in range(40, 60)}
    options = {"model": "tiny", "max_tokens": 20, "seed": 0, "logprobs": 1, "logit_bias": letters}
    (sampled,) = complete(prompt="Hi", **options).choices
    for _ in ("cold", "with its pages cached"):
        (scored,) = complete(prompt="Hi" + sampled.text, **LM_EVAL).choices
        assert scored.logprobs.token_logprobs[2:-1] == pytest.approx(
            sampled.logprobs.token_logprobs
        )
        assert scored.logprobs.text_offset == list(range(23))


def test_lm_eval_gets_an_entry_for_each_prompt_token_and_one_more(complete):
    prompts = [[5, 6, 7, 8], [9]]
    reply = complete(prompt=prompts, logit_bias={str(EOS): 100}, **LM_EVAL)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        scores = choice.logprobs
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        assert len(scores.token_logprobs) == len(scores.top_logprobs) == len(prompt) + 1
        assert (scores.tokens[-1], choice.finish_reason) == ("<eos>", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 2)


def test_a_greedy_token_equals_its_top_logprob_exactly(server, complete):
    greedy = {"prompt": [5], "max_tokens": 1, "temperature": 0, "prompt_logprobs": 1}
    reply = json.loads(server.fetch(COMPLETION_ROUTE, greedy | {"prompt": [5, 6]})[1])
    first, by_id = reply["choices"][0]["prompt_logprobs"]
    (best,) = (int(token) for token, entry in by_id.items() if entry["rank"] == 1)
    assert (first, by_id["6"]["rank"], by_id["6"]["decoded_token"]) == (None, None, "&")
    scores = complete(prompt=[5, best], **LM_EVAL).choices[0].logprobs
    assert scores.token_logprobs[1] == max(scores.top_logprobs[1].values())


@pytest.mark.parametrize("stream", [False, True])
def test_echo_alone_generates_nothing(server, stream):
    body = {"prompt": "aé", "echo": True, "max_tokens": 0, "logprobs": 0, "n": 2, "stream": stream}
    reply = server.generate(COMPLETION_ROUTE, body)
    assert (reply.texts, reply.finish_reasons) == (["aé"] * 2, ["length"] * 2)
    assert [chunk["text_offset"] for (chunk,) in reply.logprobs] == [[0, 1, 2]] * 2
    assert reply.usage["completion_tokens"] == 0


def test_a_chat_has_its_prompt_logprobs_once(server):
    body = {"messages": USER, "max_tokens": 2, "n": 2, "prompt_logprobs": 0}
    reply = json.loads(server.fetch(CHAT_ROUTE, body)[1])
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]
    assert "prompt_logprobs" not in reply["choices"][0]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [[5] * 500] * 101, "echo": True, "logprobs": 20, "stream": True}, "echo"),
        ({"prompt": [[5] * 500] * 101, "prompt_logprobs": 20}, "prompt_logprobs"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens"),
    ],
)
def test_the_limits_come_before_the_first_byte(server, fields, param):
    status, text = server.fetch(COMPLETION_ROUTE, fields)
    assert (status, json.loads(text)["error"]["param"]) == (400, param)
