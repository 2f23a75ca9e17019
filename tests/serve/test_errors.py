"""A refusal names the field at fault, and a prompt that is too long gets OpenAI's error."""

import json

import pytest

from specframe.serve.errors import api_error_for
from support.servers import CHAT_ROUTE, COMPLETION_ROUTE

PROMPTS = {
    CHAT_ROUTE: {"messages": [{"role": "user", "content": "a"}]},
    COMPLETION_ROUTE: {"prompt": "a"},
}
BAD_SCHEMA = {"type": "nope"}


def refusal(server, route, fields):
    """The same error must come whole and streamed, for one choice and for two."""
    errors = []
    for more in ({}, {"stream": True, "n": 2}):
        status, text = server.fetch(route, PROMPTS[route] | more | fields)
        assert status == 400, text
        errors.append(json.loads(text)["error"])
    assert errors[0] == errors[1]
    return errors[0]


def chat(content, role="user"):
    return {"messages": [{"role": role, "content": content}]}


def response_format(schema):
    return {"type": "json_schema", "json_schema": {"schema": schema}}


BAD_OPTIONS = [
    ("temperature", -1),
    ("temperature", "hot"),
    ("temperature", float("nan")),
    ("top_p", 2),
    ("top_k", -2),
    ("min_p", 2),
    ("seed", 2**70),
    ("max_tokens", 0),
    ("min_tokens", -1),
    ("repetition_penalty", 0),
    ("presence_penalty", 1e99),
    ("frequency_penalty", -1e99),
    ("ignore_eos", "perhaps"),
    ("logit_bias", {"300": 1}),
    ("logit_bias", {"word": 1}),
    ("logit_bias", {"1": 1e99}),
    ("stop", ""),
    ("stop", ["a", 1]),
    ("stop", "a" * 257),
    ("stop_token_ids", [-1]),
    ("stop_token_ids", ["word"]),
    ("regex", "("),
    ("regex", "(max_model_len"),
    ("regex", "\ud800"),
    ("grammar", "start: missing"),
    ("json_schema", BAD_SCHEMA),
    ("json_schema", {"const": "\ud800"}),
    ("json_schema", {"title": "a" * 70000}),
    ("response_format", response_format(BAD_SCHEMA)),
    ("response_format", response_format({"title": "a" * 70000})),
    ("response_format", {"type": "yaml"}),
]


@pytest.mark.parametrize("route", PROMPTS)
@pytest.mark.parametrize(("name", "value"), BAD_OPTIONS, ids=[name for name, _ in BAD_OPTIONS])
def test_a_bad_option_is_named(server, route, name, value):
    error = refusal(server, route, {name: value})
    assert (error["param"], error["code"]) == (name, None)


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (CHAT_ROUTE, {"min_tokens": 3, "max_completion_tokens": 2}, "min_tokens"),
        (CHAT_ROUTE, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (CHAT_ROUTE, {"regex": "a", "grammar": 'start: "a"'}, "grammar"),
        (CHAT_ROUTE, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT_ROUTE, chat("\ud800"), "messages"),
        (CHAT_ROUTE, chat(1), "messages"),
        (CHAT_ROUTE, chat("a", role="narrator"), "messages"),
        (COMPLETION_ROUTE, {"logprobs": -1}, "logprobs"),
        (COMPLETION_ROUTE, {"prompt": ""}, "prompt"),
        (COMPLETION_ROUTE, {"prompt": []}, "prompt"),
        (COMPLETION_ROUTE, {"prompt": [[1], [300]]}, "prompt"),
        (COMPLETION_ROUTE, {"prompt": {"text": "a"}}, "prompt"),
    ],
)
def test_other_mistakes_are_named(server, route, fields, param):
    error = refusal(server, route, fields)
    assert (error["param"], error["code"]) == (param, None)


@pytest.mark.parametrize("length", [512, 17000])
def test_a_long_prompt_is_a_context_error(server, length):
    for route, fields in [
        (CHAT_ROUTE, chat("x" * length)),
        (COMPLETION_ROUTE, {"prompt": "x" * length}),
        (COMPLETION_ROUTE, {"prompt": [1] * length}),
        (COMPLETION_ROUTE, {"prompt": ["short", "x" * length]}),
    ]:
        error = refusal(server, route, fields)
        assert error["message"].startswith("This model's maximum context length is 512 tokens")
        assert (error["param"], error["code"]) == (*fields, "context_length_exceeded")


def test_a_fault_of_our_own_is_a_500_and_is_logged(caplog):
    error = api_error_for(KeyError("x"), {})
    assert (error.status, error.body["error"]["message"]) == (500, "KeyError: 'x'")
    assert "a request failed" in caplog.text
