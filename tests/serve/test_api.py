"""The official client against a real server."""

import json
from dataclasses import replace

import jsonschema
import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from specframe import SamplingParams
from support.heads import save_untrained_head
from support.models import tiny_llm
from support.servers import KEY, serving, write_config

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "a secret prompt"}]
# Few ids are in play, so that drafts are accepted. The last two make up "!é".
BIAS = dict.fromkeys([65, 66, 261, 103], 300.0)
PARAMS = SamplingParams(seed=7, max_tokens=40, temperature=9.0, logit_bias=BIAS)
OPTIONS = {"model": "tiny", "seed": 7, "max_tokens": 40, "temperature": 9.0, "logit_bias": BIAS}


def start(tiny, folder, **speculative):
    speculative["adaptive"] = False
    config = write_config(folder, tiny, speculative_config=speculative, page_size=4)
    return serving(config, "--served-model-name", "tiny")


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    with start(tiny, tmp_path_factory.mktemp("ngram"), method="ngram") as running:
        yield running


@pytest.fixture(scope="module")
def eagle3_server(tiny, tmp_path_factory):
    head = save_untrained_head("eagle3", tiny, tmp_path_factory.mktemp("head"))
    with start(tiny, tmp_path_factory.mktemp("eagle3"), method="eagle3", model=head) as running:
        yield running


@pytest.fixture(scope="module")
def llm(tiny):
    return tiny_llm(tiny)


@pytest.mark.parametrize("mode", ["server", "eagle3_server"])
def test_streamed_and_whole_and_offline_text_agree(request, llm, mode):
    server = request.getfixturevalue(mode)
    create, (expected,) = server.client().chat.completions.create, llm.chat(CHAT, PARAMS)
    names = [f"spec_decode_num_{x}_total" for x in ("accepted_tokens", "draft_tokens")]
    before = [*map(server.metric, names)]
    whole = create(messages=CHAT, **OPTIONS)
    accepted, drafted = (server.metric(x) - then for x, then in zip(names, before, strict=True))
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
        expected.text,
        "length",
    )
    details = whole.usage.completion_tokens_details
    assert details.accepted_prediction_tokens == accepted > 0
    assert details.rejected_prediction_tokens == drafted - accepted > 0

    *chunks, last = create(
        messages=CHAT, stream=True, stream_options={"include_usage": True}, **OPTIONS
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]
    assert (last.choices, last.usage.completion_tokens) == ([], 40)
    assert last.usage.completion_tokens_details == details  # though the prompt was cached
    assert last.usage.prompt_tokens_details.cached_tokens == (last.usage.prompt_tokens - 1) // 4 * 4
    assert "secret" not in server.log.read_text()


def test_completions_take_several_prompts_and_choices(server, llm):
    create = server.client().completions.create
    choices = create(prompt=["one", "two"], n=2, **OPTIONS).choices
    texts = [choice.text for choice in choices]
    assert texts[::2] == [output.text for output in llm.generate(["one", "two"], PARAMS)]
    assert len(set(texts)) == 4
    streamed = [""] * 4
    for chunk in create(prompt=["one", "two"], n=2, stream=True, **OPTIONS):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts
    assert create(prompt=[5, 6], **OPTIONS).choices[0].text == llm.generate([5, 6], PARAMS)[0].text


def test_every_sampling_option_reaches_the_engine(server, llm):
    standard = {"top_p": 0.9, "presence_penalty": 0.4, "frequency_penalty": 0.3, "seed": 2}
    extra = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.3, "min_tokens": 3}
    params = SamplingParams(max_tokens=60, ignore_eos=True, **standard, **extra)
    stop = "".join(filter(str.isascii, llm.chat(CHAT, params)[0].text))[-1]
    (expected,) = llm.chat(CHAT, replace(params, stop=stop))
    parts = [{"type": "text", "text": text} for text in ("a secret", " prompt")]
    answer = server.client().chat.completions.create(
        model="tiny",
        messages=[
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": parts},
        ],
        max_completion_tokens=60,
        stop=stop,
        extra_body=extra | {"ignore_eos": True},
        **standard,
    )
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (
        expected.text,
        "stop",
    )
    assert answer.usage.completion_tokens == len(expected.token_ids)


def test_logprobs_come_with_exact_bytes(server, llm):
    (expected,) = llm.chat(CHAT, replace(PARAMS, logprobs=3))
    body = {"messages": CHAT, "logprobs": True, "top_logprobs": 3, **OPTIONS}
    create = server.client().chat.completions.create
    content = create(**body).choices[0].logprobs.content
    assert (
        bytes(x for entry in content for x in entry.bytes).decode(errors="replace") == expected.text
    )
    for entry, token, logprobs in zip(content, expected.token_ids, expected.logprobs, strict=True):
        assert entry.logprob == pytest.approx(logprobs[token])
        top = sorted(logprobs.values(), reverse=True)[:3]
        assert [each.logprob for each in entry.top_logprobs] == pytest.approx(top)
    streamed = [
        x for chunk in create(stream=True, **body) for x in chunk.choices[0].logprobs.content
    ]
    assert [entry.bytes for entry in streamed] == [entry.bytes for entry in content]

    body = {"model": "tiny", "prompt": "a", "logprobs": 0, "extra_body": {"regex": "xyz"}}
    legacy = server.client().completions.create(**body).choices[0].logprobs
    assert (legacy.tokens, legacy.text_offset) == (["x", "y", "z", "<eos>"], [0, 1, 2, 3])
    assert legacy.top_logprobs[0] == {"x": legacy.token_logprobs[0]}


def test_response_format_binds_the_answer(server):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    wanted = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": schema}}
    create = server.client().chat.completions.create
    answer = create(model="tiny", messages=CHAT, response_format=wanted)
    jsonschema.validate(json.loads(answer.choices[0].message.content), schema)
    answer = create(
        model="tiny", messages=CHAT, response_format={"type": "json_object"}, max_tokens=3
    )
    assert answer.choices[0].message.content.startswith("{")


def test_a_parsed_answer_can_be_sent_back(server):
    class Answer(pydantic.BaseModel):
        ok: bool

    completions = server.client().chat.completions
    message = completions.parse(messages=CHAT, response_format=Answer, **OPTIONS).choices[0].message
    history = [*CHAT, message, {"role": "assistant", "content": None}, CHAT[1]]
    labels = {"metadata": {"run": "1"}, "service_tier": "auto", "prompt_cache_key": "k"}
    assert completions.create(messages=history, **OPTIONS, **labels).choices[0].message.content


def test_offsets_do_not_count_special_tokens(server):
    body = {"model": "tiny", "prompt": "a", "max_tokens": 3, "logit_bias": {0: 100}, "logprobs": 0}
    (choice,) = server.client().completions.create(**body, extra_body={"ignore_eos": True}).choices
    assert (choice.text, choice.logprobs.text_offset) == ("", [0, 0, 0])


def test_roles_are_read_as_in_python(server, llm):
    chat = [CHAT[0] | {"role": "System"}, CHAT[1] | {"role": "human"}]
    answer = server.client().chat.completions.create(messages=chat, **OPTIONS)
    assert answer.choices[0].message.content == llm.chat(CHAT, PARAMS)[0].text


def test_a_bad_regex_is_refused_with_its_cause(server):
    with pytest.raises(openai.BadRequestError, match="unclosed group"):
        server.client().chat.completions.create(messages=CHAT, extra_body={"regex": "("}, **OPTIONS)


def test_responses_pass_the_clients_own_types_strictly(server):
    """The client builds its objects without checking them."""
    body = {"max_tokens": 5, "seed": 0}
    chat = body | {"messages": CHAT, "logprobs": True, "top_logprobs": 1}
    whole = server.fetch("/v1/chat/completions", chat)[1]
    assert ChatCompletion.model_validate_json(whole, strict=True).choices
    whole = server.fetch("/v1/completions", body | {"prompt": "a", "logprobs": 1})[1]
    assert Completion.model_validate_json(whole, strict=True).choices
    chat |= {"stream": True, "stream_options": {"include_usage": True}}
    *events, done, _ = server.fetch("/v1/chat/completions", chat)[1].split("\n\n")
    chunks = [ChatCompletionChunk.model_validate_json(x[6:], strict=True) for x in events]
    assert (done, chunks[-1].usage.completion_tokens) == ("data: [DONE]", 5)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [{"type": "function"}]}, "tools[0]: expected"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "'image_url' is not",
        ),
        ({"messages": [{"role": "function", "content": "1"}]}, "role 'function'"),
        ({"messages": []}, "messages"),
        ({"messages": [1] * 10**6}, "more than 1024 items"),
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"temperature": -1}, "temperature must be"),
        ({"n": 17}, "less than or equal to 16"),
        ({"stop": ["a"] * 17}, "at most 16"),
        ({"stop": "a" * 257}, "at most 256"),
        ({"logit_bias": {"300": 1}}, "logit_bias holds id 300"),
        ({"top_logprobs": 2}, "needs `logprobs: true`"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "disagree"),
        ({"json_schema": nested(40)}, "nested more than 32"),
        ({"json_schema": {"title": "a" * 70000}}, "over 65536 characters"),
        ({"json_schema": {"type": "nope"}}, "invalid json_schema"),
        ({"messages": [{"role": "user", "content": "x" * 300}]}, "max_model_len 256"),
        ({"messages": [{"role": "user", "content": "x" * 9000}]}, "far too long"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "nicode"),
    ],
)
def test_a_bad_request_gets_a_400_before_any_of_its_stream(server, fields, message):
    status, text = server.fetch("/v1/chat/completions", {"messages": CHAT, "stream": True} | fields)
    error = json.loads(text)["error"]
    assert (status, error["type"]) == (400, "invalid_request_error")
    assert message in error["message"]


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b"\xff", b"[" * 100000], ids=len)
def test_a_body_that_is_no_json_object_gets_a_400(server, body):
    status, text = server.fetch("/v1/completions", body)
    assert status == 400
    assert "JSON" in json.loads(text)["error"]["message"]


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    with server.start_request(b"", content_length=5000000) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_long_chain_of_rules_does_not_kill_the_engine(server):
    for name in ("a", "A"):
        chain = "".join(f"{name}{n}: {name}{n + 1}\n" for n in range(4500))
        body = {
            "prompt": "a",
            "n": 2,
            "top_p": 0,
            "grammar": f'start: {name}0\n{chain}{name}4500: "x"',
        }
        assert server.fetch("/v1/completions", body)[0] in (200, 400)
    assert server.fetch("/v1/completions", {"prompt": "a", "top_p": 0})[0] == 200


def test_keys_models_and_routes(server):
    assert [model.id for model in server.client().models.list()] == ["tiny"]
    assert server.client().models.retrieve("tiny").id == "tiny"
    stranger = server.client(key=KEY + "x")
    for call in (
        stranger.models.list,
        lambda: stranger.completions.create(model="tiny", prompt="a"),
    ):
        with pytest.raises(openai.AuthenticationError):
            call()
    with pytest.raises(openai.NotFoundError, match="has the model 'tiny' only"):
        server.client().completions.create(model="other", prompt="a")
    assert server.fetch("/health")[0] == 200
    assert json.loads(server.fetch("/v1/embeddings", {})[1])["error"]["message"] == "Not Found"


def test_a_request_that_fails_midway_is_an_error_in_the_stream(server):
    body = {"model": "tiny", "prompt": "a", "extra_body": {"regex": "[xy]((a{100}){100}){100}"}}
    stream = server.client().completions.create(stream=True, **body)
    with pytest.raises(openai.APIError, match="the grammar failed"):
        list(stream)
