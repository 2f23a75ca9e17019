"""Content, reasoning and tool calls, wherever the reply is cut into steps."""

import functools
import json
import random

import pytest

from specframe.core.tools import read_tools
from specframe.engine.detokenizer import Detokenizer
from specframe.engine.output_processor import OutputProcessor
from specframe.engine.parsers.reasoning import find_reasoning_start
from specframe.engine.parsers.registry import TOOL_FORMATS, parser_for_template
from specframe.engine.parsers.reply import Reply, ReplyFormat, ReplyParser
from specframe.engine.stop_rules import StopRules
from support.replies import CLOCK, MARKER_KINDS, MARKERS, PARSERS, marker_tokenizer, template, tool

EDIT = tool(
    "edit",
    code={"type": "string"},
    line={"type": "integer"},
    ratio={"type": "number"},
    dry={"type": "boolean"},
    note={"anyOf": [{"type": "string"}, {"type": "null"}]},
    tags={"type": "array"},
    mode={"$ref": "#/$defs/Mode"},
)
EDIT["function"]["parameters"]["$defs"] = {"Mode": {"enum": ["1", "true"]}}
TOOLS = read_tools([EDIT, CLOCK])
CODE = '\n    if a < b:\n\t\tprint("</tool_call> é€ \\n }")  \n'
CLOCK_CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


def reply_format(parser, reasoning="optional", **options):
    return ReplyFormat(reasoning=reasoning, tool_format=TOOL_FORMATS[parser](TOOLS), **options)


def parse(text, parser="hermes", **options):
    """The content, the reasoning and the calls. One character at a time must give the same."""
    whole = ReplyParser(reply_format(parser, **options)).feed(text, is_last=True)
    piecewise = ReplyParser(reply_format(parser, **options))
    assert Reply.join([*map(piecewise.feed, text), piecewise.feed("", is_last=True)]) == whole
    functions = [call["function"] for call in whole.tool_calls]
    calls = [(each["name"], json.loads(each["arguments"])) for each in functions]
    return whole.content, whole.reasoning, calls


def xml_call(name="edit", **values):
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def call(parser, name, **arguments):
    if parser == "qwen3_coder":
        return xml_call(name, **arguments)
    if parser == "llama3_json":
        return json.dumps({"name": name, "parameters": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize("parser", PARSERS)
def test_parallel_calls_keep_the_whitespace_of_their_arguments(parser):
    text = f"{call(parser, 'edit', code=CODE, line=3)}\n{call(parser, 'clock')}\n"
    calls = [("edit", {"code": CODE, "line": 3}), ("clock", {})]
    assert parse(text, parser) == ("", "", calls)
    assert parse(text, parser, parallel_calls=False) == ("", "", calls[:1])


@pytest.mark.parametrize("parser", PARSERS)
def test_a_call_that_is_cut_off_anywhere_is_text(parser):
    text = call(parser, "edit", code=CODE)
    for length in range(len(text)):
        assert parse(text[:length], parser) == (text[:length], "", [])


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", '<tool_call>\n{"name": "clock", "arguments": {,}}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "clock, "arguments": {}}\n</tool_call>'),
        ("hermes", '<tool_call>{"name": "clock", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "edit", "arguments": {"ratio": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": ["clock"], "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "edit", "line": 3}</tool_call>'),
        ("hermes", '<tool_call>{"name": "other", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"a": ' + "[" * 2000 + "</tool_call>"),
        ("hermes", "Write <tool_call> first."),
        ("qwen3_coder", xml_call("other")),
        ("qwen3_coder", xml_call(line=1).replace("</function>", "")),
        ("qwen3_coder", xml_call(line=1).replace("</parameter>", "")),
        ("qwen3_coder", xml_call(code="a", line=1).replace("</parameter>", "", 1)),
    ],
    ids=lambda value: value[:60],
)
def test_a_malformed_call_is_text_and_spares_the_next(parser, text):
    assert parse(f" {text}\n", parser) == (f" {text}\n", "", [])
    assert parse(f"{text}\n{call(parser, 'clock')}", parser) == (text, "", [("clock", {})])


def test_text_on_both_sides_of_a_call_is_kept():
    assert parse(f"One.\n\n{CLOCK_CALL}\nTwo.\n")[0] == "One.\nTwo.\n"
    assert parse(f"One. {CLOCK_CALL}{CLOCK_CALL}Two.")[0] == "One. Two."
    assert parse(f"\n{CLOCK_CALL}\nTwo.")[0] == "Two."


def test_json_arguments_come_back_as_they_were_written():
    arguments = '{"ratio":  0.10000000000000000001, "line": 1e999}'
    for written in (arguments, json.dumps(arguments)):
        text = f'<tool_call>{{"arguments": {written}, "name": "edit"}}</tool_call>'
        (found,) = ReplyParser(reply_format("hermes")).feed(text, is_last=True).tool_calls
        assert found["function"] == {"name": "edit", "arguments": arguments}


def test_xml_values_take_their_types_from_the_schema():
    written = {"code": "12", "line": "12", "ratio": "2", "dry": "True", "note": "None"}
    written |= {"tags": '["a", 1]', "mode": "true", "extra": "[1]"}
    expected = {"code": "12", "line": 12, "ratio": 2, "dry": True, "note": None}
    expected |= {"tags": ["a", 1], "mode": "true", "extra": [1]}
    assert parse(xml_call(**written), "qwen3_coder")[2] == [("edit", expected)]
    strings = {"code": "a </parameter> b", "line": "many", "note": "7", "extra": ""}
    assert parse(xml_call(**strings), "qwen3_coder")[2] == [("edit", strings)]


def test_llama_calls_stand_at_the_start_of_the_answer():
    clock = call("llama3_json", "clock")
    assert parse(f"<|python_tag|>{clock}; {clock}", "llama3_json") == ("", "", [("clock", {})] * 2)
    for text in (
        f"Like this: {clock}",
        '{"name": "Ada", "age": 36}',
        "{x} ; y",
        "<|python_tag|>f()",
    ):
        assert parse(text, "llama3_json") == (text, "", [])


@pytest.mark.parametrize(
    ("start", "text", "content", "reasoning"),
    [
        ("optional", "\n<think>\na\n\n b\n</think>\n\n  c", "  c", "a\n\n b"),
        ("optional", "<think>\n\n</think>\n\nc", "c", ""),
        ("optional", " <thin", " <thin", ""),
        ("optional", "Write <think>a</think>.", "Write <think>a</think>.", ""),
        ("optional", "<think>a</think>b<think>c</think>", "b<think>c</think>", "a"),
        ("optional", f"<think>{CLOCK_CALL}</think>", "", CLOCK_CALL),
        ("open", "a\n</think>\n\nb", "b", "a"),
        ("open", "<think>\na</think>b", "b", "a"),
        ("open", "cut off\n</thi", "", "cut off\n</thi"),
        (None, "<think>a</think>b", "<think>a</think>b", ""),
    ],
)
def test_reasoning_is_split_off_at_the_start_only(start, text, content, reasoning):
    assert parse(text, reasoning=start) == (content, reasoning, [])


@pytest.mark.parametrize(
    ("prompt", "continued", "start"),
    [
        ("user: <think>|assistant:", "", "optional"),
        ("assistant:<think>\n", "", "open"),
        ("assistant:<think>\n\n</think>\n\n", "", None),
        ("assistant:<think>So", "<think>So", "open"),
        ("assistant:<think>a</think>So", "<think>a</think>So", None),
        ("assistant:So", "So", None),
    ],
)
def test_the_prompt_says_where_the_reasoning_stands(prompt, continued, start):
    assert find_reasoning_start(prompt, continued) == start


def test_the_parser_is_chosen_from_the_template():
    assert [parser_for_template(template(parser)) for parser in PARSERS] == PARSERS
    assert parser_for_template("<tool_call>{{ name }}<arg_key>") is None
    assert parser_for_template("[TOOL_CALLS]") is None


def random_reply(generator, parser):
    """Valid parts and fragments in any order, with a few characters lost at times."""
    calls = [call(parser, "clock"), call(parser, "edit", code=CODE, line=generator.randrange(99))]
    fragments = [*MARKERS, "\n", "\n\n", " ", ";", "é€😀", "<", "{", '"', "}", "text", "STOP"]
    parts = generator.choices([*fragments, *calls * 6], k=generator.randrange(6))
    text = generator.choice(["", "<think>\nwhy €\n</think>\n\n", "so</think>"]) + "".join(parts)
    if text and generator.random() < 0.3:
        start = generator.randrange(len(text))
        text = text[:start] + text[start + generator.choice([1, 3, 999]) :]
    return text


@pytest.mark.parametrize("kind", MARKER_KINDS)
@pytest.mark.parametrize("parser", PARSERS)
def test_a_reply_is_the_same_however_its_tokens_are_grouped(parser, kind):
    tokenizer = marker_tokenizer(kind).backend_tokenizer
    decode = functools.partial(tokenizer.decode, skip_special_tokens=False)
    generator = random.Random(f"{parser} {kind}")

    def run(tokens, start, stops, chance_of_cut):
        rules = StopRules(
            max_tokens=len(tokens), min_tokens=0, token_ids=frozenset(), strings=stops
        )
        parser_of_reply = ReplyParser(reply_format(parser, start))
        output = OutputProcessor(
            rules, Detokenizer(decode, []), with_logprobs=False, parser=parser_of_reply
        )
        pieces = []
        for token in tokens:
            output.add(token, None, was_drafted=False)
            if output.result or generator.random() < chance_of_cut:
                pieces.append(output.take_piece())
            if output.result:
                return output.result, pieces

    outputs = []
    for _ in range(40):
        tokens = tokenizer.encode(random_reply(generator, parser) or "a").ids
        start = generator.choice(["optional", "optional", "open"])
        stops = generator.choice([[], ["STOP"]])
        whole, _ = run(tokens, start, stops, 0)
        outputs.append(whole)
        for chance_of_cut in (1, 0.3, 0.05):
            output, pieces = run(tokens, start, stops, chance_of_cut)
            assert output == whole
            assert "".join(piece.text for piece in pieces) == whole.text
            assert "".join(piece.reasoning for piece in pieces) == (whole.reasoning or "")
            assert [each for piece in pieces for each in piece.tool_calls] == whole.tool_calls
    assert any(output.reasoning and output.tool_calls for output in outputs)
    assert any(output.text and output.tool_calls for output in outputs)
