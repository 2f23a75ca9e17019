"""Tools, reasoning and the other chat arguments of `LLM`, with and without speculation."""

import copy
import functools
import json

import jsonschema
import pytest

from specframe import DraftTree, SamplingParams, SpecframeError
from specframe.core.chat_options import ChatOptions
from specframe.engine.parsers.registry import TOOL_FORMATS
from support.drafters import Oracle, Scripted, TreeOracle
from support.models import EOS, tiny_llm
from support.replies import (
    CLOCK,
    MARKER_KINDS,
    PARSERS,
    TOOLS,
    USER,
    WEATHER,
    preferring,
    save_chat_model,
    template,
    tool,
)
from support.solo import plain_llm

CALL_BODY = '\n{"name": "clock", "arguments": {}}\n'
NAMED = {"type": "function", "function": {"name": "weather"}}
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
NOT_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
ONE_TOKEN = SamplingParams(max_tokens=1)
HISTORY = [
    *USER,
    {
        "role": "assistant",
        "content": None,
        "reasoning": "Why",
        "tool_calls": [
            {"id": "1", "type": "function", "function": {"name": "clock", "arguments": '{"a":1}'}}
        ],
    },
    {"role": "tool", "tool_call_id": "1", "content": "noon"},
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def folder(kind):
        return save_chat_model(tmp_path_factory.mktemp(kind), kind, ["Why", "Sure.", CALL_BODY])

    return folder


@pytest.fixture(scope="module")
def llm(models):
    return plain_llm(models("added"))


def saying(llm, *texts, **options):
    ids = llm.get_tokenizer().convert_tokens_to_ids([*texts, "<eos>"])
    return SamplingParams(**preferring(*ids), **options)


def grammar_accepts(llm, text, params=None, **arguments):
    """Whether every mask allows the next token, with the whole reply as one chain of drafts."""
    chat = ChatOptions.from_arguments(**arguments)
    (request,) = llm._make_choices(USER, params or SamplingParams(), chat)
    tokens = llm.get_tokenizer().encode(text)
    masks = request.masks(DraftTree(tokens, range(-1, len(tokens) - 1)))
    pairs = zip(masks, [*tokens, EOS], strict=True)
    return all(mask[token // 32] >> token % 32 & 1 for mask, token in pairs)


@pytest.mark.parametrize("kind", ["added", "special"])
def test_a_reply_is_split_into_reasoning_text_and_calls(models, kind):
    llm = plain_llm(models(kind))
    script = ["<think>", "Why", "</think>", "Sure.", "<tool_call>", CALL_BODY, "</tool_call>"]
    params = saying(llm, *script)
    (output,) = llm.chat(USER, params, tools=TOOLS)
    (call,) = output.tool_calls
    assert (output.reasoning, output.text, output.finish_reason) == ("Why", "Sure.", "stop")
    assert (call["type"], call["function"]) == ("function", {"name": "clock", "arguments": "{}"})
    pieces = list(llm.stream(USER, params, tools=TOOLS))
    assert pieces[-1].output == output
    assert [(piece.reasoning, piece.text) for piece in pieces[1:4:2]] == [
        ("Why", ""),
        ("", "Sure."),
    ]
    assert [each for piece in pieces for each in piece.tool_calls] == [call]
    (cut_off,) = llm.chat(USER, saying(llm, *script, max_tokens=6), tools=TOOLS)
    assert (cut_off.text, cut_off.tool_calls) == (f"Sure.<tool_call>{CALL_BODY}", [])


def test_nothing_is_parsed_unless_it_is_asked_for(llm):
    script = ["<think>", "Why", "</think>", "<tool_call>", CALL_BODY, "</tool_call>"]
    (plain,) = llm.chat(USER, saying(llm, *script))
    assert (plain.text, plain.reasoning, plain.tool_calls) == ("".join(script), None, [])
    (none,) = llm.chat(USER, saying(llm, *script), tools=TOOLS, tool_choice="none")
    assert (none.text, none.reasoning, none.tool_calls) == ("".join(script[3:]), "Why", [])
    assert none.prompt.startswith("tool weather|tool clock|")


@pytest.mark.parametrize(("parser", "kind"), list(zip(PARSERS, MARKER_KINDS, strict=True)))
def test_a_forced_call_fits_its_schema_with_any_drafts(models, parser, kind):
    params = [SamplingParams(seed=seed, max_tokens=400) for seed in range(2)]
    arguments = {"tools": TOOLS, "chat_template": template(parser), **NOT_THINKING}
    llm = plain_llm(models(kind))
    named = llm.chat([USER] * 2, params, tool_choice=NAMED, **arguments)
    for output in named:
        (call,) = output.tool_calls
        assert (output.text, output.finish_reason, call["function"]["name"]) == (
            "",
            "stop",
            "weather",
        )
        schema = WEATHER["function"]["parameters"] | {"additionalProperties": False}
        jsonschema.validate(json.loads(call["function"]["arguments"]), schema)
    drafter = Oracle([output.prompt_token_ids for output in named], named, accuracy=0.9)
    drafted = tiny_llm(models(kind), drafter, k=8).chat(
        [USER] * 2, params, tool_choice=NAMED, **arguments
    )
    assert [output.tool_calls for output in drafted] == [output.tool_calls for output in named]
    assert all(output.stats.accepted for output in drafted)


@pytest.mark.parametrize("kind", MARKER_KINDS)
def test_the_grammar_follows_tool_choice(models, kind):
    accepts = functools.partial(grammar_accepts, plain_llm(models(kind)), tools=TOOLS)
    # Not `CALL_BODY`, which is one token.
    weather = '<tool_call>\n{"name": "weather", "arguments": {"city": "", "days": 1}}\n</tool_call>'
    two = f"{weather}\n{weather}"
    only_clock = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
    assert accepts(two, tool_choice="required")
    assert accepts(f"{weather}\n", tool_choice="required")
    assert accepts(f"<think>a</b>\n</think>\n\n{weather}", tool_choice=NAMED)
    assert accepts(f"a</think>{weather}", tool_choice=NAMED, **THINKING)
    assert not accepts(two, tool_choice="required", parallel_tool_calls=False)
    assert not accepts(two, tool_choice=NAMED)
    assert not accepts(weather, tool_choice=only_clock)
    assert not accepts("", tool_choice="required")
    assert not accepts(weather.replace("1", "0"), tool_choice="required")
    assert not accepts(weather, tool_choice=NAMED, **THINKING)
    assert not accepts(f"<think></think>{weather}", tool_choice=NAMED, **NOT_THINKING)


@pytest.mark.parametrize(
    ("parser", "call"),
    [
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>'),
        (
            "qwen3_coder",
            "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>",
        ),
        ("llama3_json", '{"name": "f", "parameters": {"n": 1}}'),
    ],
    ids=PARSERS,
)
def test_under_auto_a_call_stands_beside_a_schema_or_free_text(llm, parser, call):
    tools = [tool("f", n={"$ref": "#/$defs/One"})]
    tools[0]["function"]["parameters"]["$defs"] = {"One": {"type": "integer", "maximum": 1}}
    accepts = functools.partial(grammar_accepts, llm, tools=tools, chat_template=template(parser))
    params = SamplingParams(json_schema=tool("", ["ok"], ok={})["function"]["parameters"])
    assert accepts(call, params)
    assert accepts('{"ok": 1}', params)
    assert not accepts("Hello", params)
    tools[0]["function"]["strict"] = True
    assert accepts("Hello")
    assert accepts(f"<think>a</think>\n\n{call}")
    assert not accepts(call.replace("1", "2"))
    assert not accepts(f"<think>a</think>\n\n{call.replace('1', '2')}")


@pytest.mark.parametrize("parser", PARSERS)
@pytest.mark.parametrize(
    ("items", "keyword"),
    [
        ({"type": "string", "format": "path"}, "path"),
        ({"type": ["string", "array"], "uniqueItems": True}, "uniqueItems"),
        ({"oneOf": [{"maxLength": 1}, {"maxLength": 2}]}, "oneOf"),
    ],
)
def test_only_a_strict_tool_is_refused_for_what_no_grammar_can_enforce(llm, parser, items, keyword):
    def accepts(value):
        call = TOOL_FORMATS[parser].write("f", {"x": value})
        arguments = {"tool_choice": "required", "chat_template": template(parser)}
        return grammar_accepts(llm, call, tools=tools, **arguments)

    tools = [CLOCK, tool("f", ["x"], x={"type": "array", "items": items})]
    assert (accepts(["a"]), accepts(1)) == (True, False)
    tools[1]["function"]["strict"] = True
    with pytest.raises(SpecframeError, match=rf"tools: the parameters of 'f': .*{keyword}"):
        accepts(["a"])


def test_a_bad_schema_beside_good_tools_takes_the_blame(llm):
    with pytest.raises(SpecframeError, match=r"^invalid json_schema: "):
        llm.stream(USER, SamplingParams(json_schema={"type": 1}), tools=TOOLS)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string"}, "\n  a < b\n</tool_call>\n", "a</parameter>b"),
        ({"type": "string", "minLength": 2, "maxLength": 3}, "é€\n", "abcd"),
        ({"type": "string", "pattern": r"^\d/[a-c]"}, "1/bz", "z1/b"),
        ({"enum": ['a"b', 2]}, 'a"b', "3"),
        ({"const": "a\x7f"}, "a\x7f", "a"),
        ({"const": {"$ref": "#/a"}}, '{"$ref": "#/a"}', "{}"),
        ({"properties": {"enum": {"$ref": "#"}}, "type": "object"}, '{"enum": {"x": {}}}', "1"),
        ({"type": ["integer", "null"]}, "null", "x"),
        ({"type": "array", "items": {"$ref": "#"}}, '[{"x": []}]', "[1]"),
    ],
)
def test_xml_values_follow_their_schemas(llm, schema, good, bad):
    def accepts(value):
        parameter = f"<parameter=x>\n{value}\n</parameter>"
        return grammar_accepts(
            llm,
            f"<tool_call>\n<function=f>\n{parameter}\n</function>\n</tool_call>",
            tools=[tool("f", ["x"], x=schema)],
            tool_choice="required",
            chat_template=template("qwen3_coder"),
        )

    assert (accepts(good), accepts(bad)) == (True, False)


@pytest.mark.parametrize(
    ("constraint", "opening", "drafter_class"),
    [
        ({"json_schema": {"enum": [[1], [2]]}}, THINKING, Oracle),
        ({"regex": r"\[[12]\]", "stop": "Why"}, {}, TreeOracle),
        ({"grammar": 'start: "[" /[12]/ "]"'}, THINKING, Oracle),
    ],
)
def test_a_grammar_starts_after_the_reasoning_even_inside_a_draft(
    models, constraint, opening, drafter_class
):
    def start(drafter=None, **speculative):
        return tiny_llm(models("added"), drafter, 8, speculative or None, reasoning_parser="qwen3")

    llm = start()
    # The model would go on with "Sure." and end, if the grammar let it.
    script = [*([] if opening else ["<think>"]), "Why", "</think>", "Sure."]
    params = saying(llm, *script, **constraint)
    (plain,) = llm.chat(USER, params, **opening)
    assert (plain.reasoning, plain.finish_reason) == ("Why", "stop")
    assert plain.text in ("[1]", "[2]")
    tree = {"max_total_draft_tokens": 24} if drafter_class is TreeOracle else {}
    oracle = drafter_class([plain.prompt_token_ids], [plain])
    (drafted,) = start(oracle, **tree).chat(USER, params, **opening)
    assert (drafted.token_ids, drafted.stats.steps) == (plain.token_ids, 2)
    unconstrained = llm.get_tokenizer().convert_tokens_to_ids([*script[1:], "<eos>"])
    (rejected,) = start(Scripted(lambda tokens, k: unconstrained)).chat(USER, params, **opening)
    assert rejected.token_ids == plain.token_ids
    assert rejected.stats.accepted >= len(script) - 2


def test_a_model_that_does_not_reason_cannot_think_its_way_out_of_a_call(tiny):
    assert not grammar_accepts(plain_llm(tiny), "<think>", tools=[CLOCK], tool_choice="required")
    params = SamplingParams(max_tokens=80, logit_bias={EOS: 50})
    (output,) = plain_llm(tiny).chat(USER, params, tools=[CLOCK], tool_choice="required")
    assert [call["function"] for call in output.tool_calls] == [
        {"name": "clock", "arguments": "{}"}
    ]


def test_calls_results_and_reasoning_reach_the_template(llm):
    history = copy.deepcopy(HISTORY)
    (output,) = llm.chat(history, ONE_TOKEN, tools=[CLOCK])
    assert output.prompt == (
        "tool clock|user: Hi|assistant: <think>Why</think>"
        '<tool_call>{"name": "clock", "arguments": {"a": 1}}</tool_call>|tool1: noon|assistant:'
    )
    assert history == HISTORY
    history[1]["tool_calls"][0]["function"]["arguments"] = "{"
    assert "not a JSON object" in llm.chat(history, ONE_TOKEN)[0].error


def test_a_template_without_tools_gets_them_as_text(llm):
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}|{% endfor %}"
    (output,) = llm.chat([*HISTORY, HISTORY[-1]], ONE_TOKEN, tools=[CLOCK], chat_template=plain)
    system, _, assistant, results, _ = output.prompt.split("|")
    assert system.startswith('system: You can call these tools:\n{"name": "clock"}\n')
    assert (
        assistant
        == 'assistant: <tool_call>\n{"name": "clock", "arguments": {"a": 1}}\n</tool_call>'
    )
    assert results == "user: " + "\n".join(["<tool_response>\nnoon\n</tool_response>"] * 2)


def test_the_other_chat_arguments_shape_the_prompt(llm):
    def prompt(messages=USER, **arguments):
        (output,) = llm.chat(messages, ONE_TOKEN, **arguments)
        assert llm.get_tokenizer().encode(output.prompt) == output.prompt_token_ids
        return output.prompt

    assert prompt(**THINKING) == "user: Hi|assistant:<think>\n"
    assert prompt(add_generation_prompt=False) == "user: Hi|"
    begun = [*USER, {"role": "assistant", "content": "Well"}]
    assert prompt(begun, continue_final_message=True) == "user: Hi|assistant: Well"
    assert prompt(chat_template="{{ messages[0].content }}!") == "Hi!"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tools": CLOCK}, "tools must be a list"),
        ({"tools": [{"type": "web_search"}]}, "only tools of the type 'function'"),
        ({"tools": [tool("a b")]}, "the name must be"),
        ({"tools": [CLOCK, CLOCK]}, "two tools are named 'clock'"),
        ({"tools": [tool("f", x={1, 2})]}, "not JSON serializable"),
        ({"tools": [tool("f", x={"type": "nope"})], "tool_choice": "required"}, "invalid tools"),
        ({"tools": [CLOCK], "tool_choice": NAMED}, "unknown tool 'weather'"),
        ({"tools": [CLOCK], "tool_choice": "always"}, "tool_choice must be"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": [CLOCK], "chat_template": "[TOOLS]{{ tools }}"}, "--tool-call-parser"),
        ({"chat_template": "chatml.jinja"}, "the text of a Jinja template"),
        ({"chat_template_kwargs": {"tokenize": True}}, "cannot set tokenize"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "cannot both"),
    ],
)
def test_bad_chat_arguments_raise_before_any_work(llm, arguments, message):
    with pytest.raises(SpecframeError, match=message):
        llm.stream(USER, **arguments)


def test_a_plain_prompt_takes_no_chat_arguments(llm):
    with pytest.raises(SpecframeError, match="need a conversation"):
        llm.stream("Hi", tools=TOOLS)
