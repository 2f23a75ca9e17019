import json
import re
import subprocess
import sys

import pytest

from specframe import DraftTree, SamplingParams
from specframe.cli import draft_colours
from specframe.config.prompt_files import read_prompts
from support.drafters import Scripted
from support.models import tiny_llm

SEEDED = ("--seed", "4", "--max-tokens", "16")
PARAMS = SamplingParams(seed=4, max_tokens=16)


def test_show_drafts_colours_each_token_by_its_origin(run, tiny, monkeypatch):
    (plain,) = tiny_llm(tiny).generate("hi", PARAMS)
    monkeypatch.setattr(draft_colours.Style, "render", lambda style, _: f"<{style}>")
    prompt = tiny_llm(tiny)._make_request("hi", PARAMS, is_chat=False).token_ids
    first, second, _, fourth, *_ = plain.token_ids[1:]
    proposals = {1: [first, second], 4: [fourth, 299]}
    drafter = Scripted(lambda tokens, k: proposals.get(len(tokens) - len(prompt), []))
    monkeypatch.setattr("specframe.llm.start_llm", lambda settings: tiny_llm(tiny, drafter))
    status, out, _ = run(
        "generate", "--model", tiny, "--prompt", "hi", "--raw", "--show-drafts", *SEEDED
    )
    colours = ["none", "green", "green", "bold cyan", "green", "underline red", *["none"] * 10]
    assert (status, re.findall("<(.*?)>", out)) == (0, colours)


def test_show_drafts_marks_a_branch_that_a_chain_would_have_missed(run, tiny, monkeypatch):
    (plain,) = tiny_llm(tiny).generate("hi", PARAMS)
    monkeypatch.setattr(draft_colours.Style, "render", lambda style, _: f"<{style}>")
    prompt = tiny_llm(tiny)._make_request("hi", PARAMS, is_chat=False).token_ids
    first, second, _, fourth, *_ = plain.token_ids[1:]
    proposals = {
        1: DraftTree([first, 299, second], [-1, 0, 0]),
        4: DraftTree([299, fourth, 299], [-1, -1, 1]),
    }
    drafter = Scripted(lambda tokens, k: proposals.get(len(tokens) - len(prompt), []))
    llm = tiny_llm(tiny, drafter, speculative={"max_total_draft_tokens": 4})
    monkeypatch.setattr("specframe.llm.start_llm", lambda settings: llm)
    status, out, _ = run(
        "generate", "--model", tiny, "--prompt", "hi", "--raw", "--show-drafts", *SEEDED
    )
    colours = ["none", "green", "yellow", "bold cyan", "yellow", "underline red", *["none"] * 10]
    assert (status, re.findall("<(.*?)>", out)) == (0, colours)


def test_generate_streams_the_text_and_ends_with_the_speed(run, tiny):
    status, out, err = run(
        "generate", "--model", tiny, "--method", "ngram", "--prompt", "hi", *SEEDED
    )
    (expected,) = tiny_llm(tiny).chat([{"role": "user", "content": "hi"}], PARAMS)
    assert (status, out) == (0, expected.text + "\n")
    assert re.search(r"16 tokens, \d\.\d\d tokens per step, [\d.]+ tok/s\n$", err)


@pytest.mark.parametrize(
    ("in_file", "variable", "expected"), [("", None, 1), ("max_num_seqs: 3", None, 3), ("", "5", 5)]
)
def test_one_prompt_gets_one_slot_unless_more_are_configured(
    run, tiny, tmp_path, monkeypatch, in_file, variable, expected
):
    (tmp_path / "a.yaml").write_text(f"model: {tiny}\n{in_file}")
    if variable:
        monkeypatch.setenv("SPECFRAME_MAX_NUM_SEQS", variable)
    started = []
    monkeypatch.setattr("specframe.cli.printing.print_stream", lambda llm, *_: started.append(llm))
    status, _, _ = run("generate", "--config", tmp_path / "a.yaml", "--prompt", "hi")
    assert (status, started[0]._engine.max_num_seqs) == (0, expected)


def test_a_prompt_file_keeps_its_order_and_survives_a_bad_prompt(run, tiny, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "one"}\n\n{"prompt": ""}\n{"turns": ["three", "unused"]}\n')
    (tmp_path / "a.toml").write_text(f'model = "{tiny}"')
    arguments = ("--config", tmp_path / "a.toml", "--prompts", prompts, "--raw", "--json")
    status, out, err = run("generate", *arguments, *SEEDED)
    first, bad, third = map(json.loads, out.splitlines())
    expected = tiny_llm(tiny).generate(["one", "three"], PARAMS)
    assert [first["token_ids"], third["text"]] == [expected[0].token_ids, expected[1].text]
    assert first["stats"] == {"steps": 16, "drafted": 0, "accepted": 0}
    assert (status, bad["finish_reason"]) == (2, "error")
    assert "prompt 2: the prompt is empty" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give either --prompt"),
        (["--prompt", "a"], "model is required"),
        (["--prompt", "a", "--model", "./nowhere"], "is not a folder"),
        (["--prompt", "a", "--model", "m", "--method", "ngran"], "did you mean 'ngram'"),
        (["--prompt", "a", "--temperature", "-1"], "temperature must be"),
        (["--prompt", "a", "--config", "nowhere.yaml"], "cannot read nowhere.yaml"),
        (["--prompts", "nowhere.txt"], "cannot read nowhere.txt"),
    ],
)
def test_a_mistake_exits_with_status_2_and_one_line(run, arguments, message):
    status, out, err = run("generate", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_prompt_files(tmp_path):
    chat = [{"role": "user", "content": "b"}]
    (tmp_path / "a.txt").write_text("a\r\n\r\nb\u2028c\r\n", encoding="utf-16")
    (tmp_path / "a.json").write_text(json.dumps(["a", {"messages": chat}]))
    (tmp_path / "a.jsonl").write_text('"a"\n{"text": "b"}\n')
    assert read_prompts(tmp_path / "a.txt") == ["a", "b\u2028c"]
    assert read_prompts(tmp_path / "a.json") == ["a", chat]
    with pytest.raises(ValueError, match=r"a\.jsonl, line 2: expected a string"):
        read_prompts(tmp_path / "a.jsonl")


def test_modes_lists_what_is_installed(run):
    status, out, _ = run("modes")
    assert status == 0
    assert {"draft_target", "ngram", "user_provided"} <= {x.split()[0] for x in out.splitlines()}
    assert re.search(r"(?m)^ngram +specframe-ngram \d\S* +Proposes what followed .* weights$", out)


def test_modes_gives_the_command_that_installs_a_missing_mode(run, monkeypatch):
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: [])
    status, out, _ = run("modes")
    assert status == 0
    assert re.search(r"(?m)^ngram +not installed +pip install \S*ngram", out)


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "specframe", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "generate" in done.stdout
    assert "typer" in done.stderr
    assert "torch" not in done.stderr
