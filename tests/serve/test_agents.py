"""Tools, reasoning and vLLM's further routes and flags."""

import json

import jsonschema
import pydantic
import pytest
from openai import pydantic_function_tool
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from specframe.config.settings import Settings
from support.replies import (
    CLOCK,
    FIRST,
    PHRASES,
    SECOND,
    TOOLS,
    USER,
    WEATHER,
    marker_tokenizer,
    preferring,
    tool,
)
from support.servers import CHAT_ROUTE, COMPLETION_ROUTE, ORIGIN

TOKENIZER = marker_tokenizer("special", PHRASES)
TWO_CALLS = ["<think>", "Why", "</think>", "Sure.", "<tool_call>", FIRST, SECOND, "</tool_call>"]
NOT_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def saying(*texts):
    return {"model": "tiny"} | preferring(*TOKENIZER.convert_tokens_to_ids([*texts, "<eos>"]))


def post(server, route, body):
    status, text = server.fetch(route, body)
    assert status == 200, text
    return json.loads(text)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def complete(request, server):
    """The first choice, which the SDK puts together from the deltas of a stream."""
    completions = server.client().chat.completions

    def complete(**body):
        if not request.param:
            return completions.create(**body).choices[0]
        with completions.stream(**body) as stream:
            return stream.until_done().current_completion_snapshot.choices[0]

    return complete


def test_a_tool_loop_of_two_turns(server, complete):
    first = complete(messages=USER, tools=TOOLS, **saying(*TWO_CALLS))
    message = first.message
    assert (first.finish_reason, message.content) == ("tool_calls", "Sure.")
    assert (message.reasoning, message.reasoning_content) == ("Why", "Why")
    calls = [(x.function.name, json.loads(x.function.arguments)) for x in message.tool_calls]
    assert calls == [("weather", {"city": " Oslo", "days": 2}), ("clock", {})]
    one, other = (call.id for call in message.tool_calls)
    assert one != other

    results = [{"role": "tool", "tool_call_id": each, "content": "ok"} for each in (one, other)]
    second = complete(messages=[*USER, message, *results], tools=TOOLS, **saying("Sunny."))
    assert (second.finish_reason, second.message.content) == ("stop", "Sunny.")
    assert second.message.tool_calls is None
    history = {"messages": [*USER, message.model_dump(), *results], "tools": TOOLS}
    prompt = TOKENIZER.decode(post(server, "/tokenize", history)["tokens"])
    assert prompt == (
        "[file]tool weather|tool clock|user: Hi|assistant: <think>Why</think>Sure."
        '<tool_call>{"name": "weather", "arguments": {"city": " Oslo", "days": 2}}</tool_call>'
        '<tool_call>{"name": "clock", "arguments": {}}</tool_call>|'
        f"tool{one}: ok|tool{other}: ok|assistant:"
    )


def test_a_call_that_is_cut_off_is_text_after_the_complete_ones(server):
    body = {"messages": USER, "tools": TOOLS, **saying(*TWO_CALLS)}
    (choice,) = post(server, CHAT_ROUTE, body | {"max_tokens": 7})["choices"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("length", f"Sure.\n{SECOND}")
    (call,) = choice["message"]["tool_calls"]
    (single,) = post(server, CHAT_ROUTE, body | {"parallel_tool_calls": False})["choices"]
    (again,) = single["message"]["tool_calls"]
    assert again["function"] == call["function"]
    assert again["id"] != call["id"]


def test_a_named_tool_is_called_with_valid_arguments(complete):
    named = {"type": "function", "function": {"name": "weather"}}
    choice = complete(
        model="tiny", messages=USER, tools=TOOLS, tool_choice=named, seed=0, extra_body=NOT_THINKING
    )
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])


def test_the_sdk_parses_a_strict_call_and_sends_it_back(server):
    class Switch(pydantic.BaseModel):
        on: bool

    completions = server.client().chat.completions
    body = {"model": "tiny", "tools": [pydantic_function_tool(Switch)], "extra_body": NOT_THINKING}
    (choice,) = completions.parse(
        messages=USER, tool_choice="required", parallel_tool_calls=False, **body
    ).choices
    assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, Switch)
    assert completions.create(messages=[*USER, choice.message], max_tokens=1, **body).choices


def test_calls_pass_the_clients_own_types_and_every_chunk_has_usage(server):
    body = {"messages": USER, "tools": TOOLS, "store": True, **saying(*TWO_CALLS)}
    whole = ChatCompletion.model_validate_json(server.fetch(CHAT_ROUTE, body)[1], strict=True)
    options = {"include_usage": True, "continuous_usage_stats": True}
    _, text = server.fetch(CHAT_ROUTE, body | {"stream": True, "stream_options": options})
    *events, _, _ = text.split("\n\n")
    chunks = [ChatCompletionChunk.model_validate_json(x[6:], strict=True) for x in events]
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts[:-1] == sorted(set(counts))
    assert (counts[0], counts[-1]) == (1, whole.usage.completion_tokens)
    deltas = [chunk.choices[0].delta for chunk in chunks[:-1]]
    assert [call.index for delta in deltas for call in delta.tool_calls or ()] == [0, 1]


def test_a_format_binds_the_answer_and_not_the_reasoning(complete):
    extra = {"chat_template_kwargs": {"enable_thinking": True}}
    extra["structured_outputs"] = {"choice": ["yes", 'a "no"']}
    choice = complete(messages=USER, extra_body=extra, **saying("Why", "</think>", "Sure."))
    assert choice.message.reasoning == "Why"
    assert choice.message.content in ("yes", 'a "no"')


@pytest.mark.parametrize(
    ("given", "start"),
    [
        ({"json": {"const": [1]}}, "[1]"),
        ({"json": '{"const": [1]}'}, "[1]"),
        ({"json_object": True}, "{"),
        ({"regex": "x{3}"}, "xxx"),
        ({"grammar": 'root ::= "x" "y"'}, "xy"),
        ({"grammar": 'start: "x" "y"'}, "xy"),
    ],
)
def test_structured_outputs_are_read_as_in_vllm(server, given, start):
    body = {"prompt": "a", "max_tokens": 4, "structured_outputs": given}
    assert server.generate(COMPLETION_ROUTE, body).texts[0].startswith(start)


def test_special_tokens_count_in_offsets_once_they_are_shown(server):
    body = {"prompt": "a", "logprobs": 0, "skip_special_tokens": False, **saying("<think>", "Why")}
    (choice,) = post(server, COMPLETION_ROUTE, body)["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("<think>Why", [0, 7, 10])


def test_tokenize_and_detokenize_are_inverses(server):
    text = "<think>é" * 200  # longer than the context
    reply = post(server, "/tokenize", {"prompt": text, "return_token_strs": True})
    assert (reply["count"], reply["max_model_len"]) == (600, 512)
    assert (reply["tokens"], reply["token_strs"][0]) == (TOKENIZER.encode(text), "<think>")
    assert post(server, "/detokenize", {"tokens": reply["tokens"]}) == {"prompt": text}

    chat = {"messages": USER, "reasoning_effort": "low", "add_generation_prompt": False}
    tokens = post(server, "/tokenize", chat)["tokens"]
    assert TOKENIZER.decode(tokens) == "[file]effort low|user: Hi|"
    assert post(server, CHAT_ROUTE, chat | {"max_tokens": 1})["usage"]["prompt_tokens"] == len(
        tokens
    )


def test_cors_admits_the_listed_origins_only_and_keys_still_count(server):
    def preflight(origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        headers["access-control-request-headers"] = "authorization"
        with server.open(CHAT_ROUTE, method="OPTIONS", headers=headers) as response:
            return response.headers["access-control-allow-origin"]

    assert (preflight(ORIGIN), preflight("http://localhost:3001")) == (ORIGIN, None)
    with server.open("/tokenize", {"prompt": "a"}, headers={"origin": ORIGIN}) as response:
        assert (response.status, response.headers["access-control-allow-origin"]) == (401, ORIGIN)


def predicted(content):
    return {"prediction": {"type": "content", "content": content}}


def test_usage_counts_the_drafts_of_a_prediction_alone(server):
    """The server also has an n-gram drafter, which gets the repeats that follow the prediction."""
    words = "The quick brown fox jumps"
    body = {"model": "tiny", "messages": USER, "max_tokens": 70, "seed": 0}
    extra = NOT_THINKING | {"regex": f"[A-Z]{words[1:]}[x]*"}
    create = server.client().chat.completions.create
    plain = create(**body, extra_body=extra | {"ignore_eos": True, "min_tokens": 70})
    text = plain.choices[0].message.content
    parts = [{"type": "text", "text": each} for each in (text[:9], text[9:25], "yy")]
    reply = create(**body, **predicted(parts), extra_body=extra | {"min_tokens": 70})
    assert reply.choices[0].message.content == text
    details = reply.usage.completion_tokens_details
    assert details.accepted_prediction_tokens == len(words) - 1
    assert plain.usage.completion_tokens_details.accepted_prediction_tokens > 2 * len(words)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


def called(arguments, count=1):
    calls = [{"function": {"name": "clock", "arguments": arguments}}] * count
    return {"messages": [*USER, {"role": "assistant", "tool_calls": calls}]}


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"tools": [CLOCK] * 129}, "tools", "more than 128"),
        ({"tools": [tool("f", x=nested(40))]}, "tools", "nested more than 32"),
        ({"tools": [tool("f", x={"title": "a" * 2**18})]}, "tools", "over 262144"),
        ({"tools": [tool("f", x={"type": 1})], "tool_choice": "required"}, "tools", "invalid"),
        ({"tool_choice": "required"}, "tool_choice", "needs tools"),
        (called("{"), "messages", "not a JSON object"),
        (called(json.dumps(nested(40))), "messages", "nested more than 32"),
        (called("{}", count=129), "messages", "more than 128"),
        (called(json.dumps({"a": "a" * 20000})), "messages", "far too long"),
        ({"messages": [USER[0] | {"name": "a" * 20000}]}, "messages", "far too long"),
        ({"chat_template_kwargs": {"self": 1}}, "chat_template_kwargs", "cannot set self"),
        ({"chat_template": "{{ 1 }}"}, "chat_template", "--chat-template"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs", "cannot set"),
        ({"chat_template_kwargs": nested(40)}, "chat_template_kwargs", "nested more than 32"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs", "invalid regex"),
        ({"structured_outputs": {"grammar": "root ::= ("}}, "structured_outputs", "GBNF"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs", "one of"),
        ({"structured_outputs": {"structural_tag": "a"}}, "structural_tag", "not supported"),
        ({"structured_outputs": {"regex": "a"}, "regex": "a"}, "regex", "give either"),
        ({"bad_words": ["a"] * 1025}, "bad_words", "more than 1024"),
        ({"allowed_token_ids": [300]}, "allowed_token_ids", "holds id 300"),
        ({"prediction": {"type": "file", "content": "a"}}, "prediction", "'content'"),
        ({"prediction": 1}, "prediction", "prediction: Input should be an object"),
        (predicted([{"type": "image"}]), "prediction", "content.0.type: Input should be 'text'"),
        (predicted("a" * (2**20 + 1)), "prediction", "at most 1048576"),
        (predicted([{"type": "text", "text": "a"}] * 65), "prediction", "more than 64"),
        (predicted("\ud800"), "prediction", "unicode"),
        ({"prompt_logprobs": 0}, "prompt_logprobs", "stream: false"),
        ({"prompt_logprobs": 21}, "prompt_logprobs", "less than or equal to 20"),
        ({"echo": True}, "echo", "not supported"),
    ],
)
def test_new_inputs_are_refused_before_the_first_byte(server, fields, param, message):
    status, text = server.fetch(CHAT_ROUTE, {"messages": USER, "stream": True} | fields)
    error = json.loads(text)["error"]
    assert (status, error["param"]) == (400, param)
    assert message in error["message"]


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "\ud800"}, "prompt"),
        ("/tokenize", {"prompt": "a" * (32 * 512 + 1)}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": USER}, "prompt"),
        ("/detokenize", {"tokens": [300]}, "tokens"),
        ("/detokenize", {"tokens": "a"}, "tokens"),
        ("/detokenize", {"tokens": [1] * (32 * 512 + 1)}, "tokens"),
    ],
)
def test_the_tokenizer_routes_name_a_bad_field(server, route, body, param):
    status, text = server.fetch(route, body)
    assert (status, json.loads(text)["error"]["param"]) == (400, param)


def test_every_engine_setting_is_a_flag(run, monkeypatch):
    started = []
    monkeypatch.setattr("specframe.serve.server.run_server", lambda x, *_: started.append(x))
    switches = {"enable_prefix_caching", "enforce_eager", "reproducible", "trust_remote_code"}
    for name in Settings.model_fields:
        value = [] if name in switches else ["7"]
        assert run("serve", "--" + name.replace("_", "-"), *value)[0] == 0
        given = {key: x for key, x in started.pop().arguments.items() if x is not None}
        assert given in ({name: "7"}, {name: 7}, {name: True})
    run("serve", "m", "--block-size", "4", "--no-enable-prefix-caching")
    expected = {"model": "m", "page_size": 4, "enable_prefix_caching": False}
    assert started.pop().arguments.items() >= expected.items()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["a", "--model", "b"], "give the model once"),
        (["--method", "ngram", "--speculative-config", "{}"], "give either"),
        (["--allowed-origins", "http://localhost:3000/"], "with no path"),
        (["--swap-space", "4"], "--swap-space"),
    ],
)
def test_bad_flags_are_named(run, flags, message):
    status, _, err = run("serve", *flags)
    assert (status, message in err) == (2, True)
