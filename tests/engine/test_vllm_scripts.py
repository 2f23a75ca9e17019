"""The options, output fields and settings that a vLLM script uses."""

import json
import pickle
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers

from specframe import LLM, Checkpoint, SamplingParams, SpecframeError
from specframe.config.settings import load_settings
from specframe.engine.build import LoadedTarget, build_engine
from specframe.executor.memory_budget import MemoryBudget
from support.drafters import Oracle, TreeOracle
from support.models import EOS, byte_tokenizer, ids, tiny_llm
from support.replies import USER, preferring
from support.solo import assert_same_outputs, plain_llm

GIB = 2**30
TOKENIZER = byte_tokenizer()
X, Y, Z = TOKENIZER.encode("xyz")
SEEDED = SamplingParams(seed=1, max_tokens=8, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny):
    return plain_llm(tiny)


def test_a_batch_script_finds_its_fields(llm, capsys):
    params = replace(SEEDED, n=3, logprobs=0)
    ended = []
    text, tokens, failed = llm.generate(
        ["xy", {"prompt_token_ids": [X, Y]}, ""],
        params,
        use_tqdm=True,
        on_output=lambda index, _: ended.append(index),
    )
    assert ("3/3" in capsys.readouterr().err, sorted(ended)) == (True, [0, 1, 2])
    assert (text.prompt, tokens.prompt) == ("xy", None)
    assert text.prompt_token_ids == tokens.prompt_token_ids == llm.get_tokenizer().encode("xy")
    assert [choice.index for choice in text.outputs] == [0, 1, 2]
    assert len({choice.text for choice in text.outputs}) == 3
    first = text.outputs[0]
    assert text.token_ids == first.token_ids == llm.generate("xy", SEEDED)[0].token_ids
    assert ids(text.outputs) == ids(tokens.outputs)
    chosen = [row[token] for row, token in zip(first.logprobs, first.token_ids, strict=True)]
    assert first.cumulative_logprob == pytest.approx(sum(chosen))
    assert [choice.finish_reason for choice in failed.outputs] == ["error"] * 3
    assert capsys.readouterr() == ("", "")
    with pytest.raises(SpecframeError, match="a stream has one choice"):
        llm.stream("xy", params)


def test_a_logprob_is_a_float_with_vllms_attributes(llm):
    params = SamplingParams(max_tokens=1, temperature=0, n=2, logprobs=2, prompt_logprobs=0)
    (output,) = pickle.loads(pickle.dumps(llm.generate("xy", params)))
    for choice in output.outputs:
        (row,) = choice.logprobs
        assert [entry.rank for entry in sorted(row.values(), reverse=True)] == [1, 2]
        assert row[choice.token_ids[0]].logprob == choice.cumulative_logprob
    scored = output.prompt_logprobs[1][Y]
    assert (scored.decoded_token, scored.rank) == ("y", None)
    assert json.loads(json.dumps(output.prompt_logprobs)) == [None, {str(Y): scored.logprob}]


@pytest.mark.parametrize(
    ("options", "text", "stop_reason"),
    [
        ({}, "xy", None),
        ({"stop": ["q", "y"]}, "x", "y"),
        ({"stop": "y", "include_stop_str_in_output": True}, "xy", "y"),
        ({"stop_token_ids": [Y]}, "x", Y),
        ({"stop_token_ids": [Y], "include_stop_str_in_output": True}, "xy", Y),
        ({"skip_special_tokens": False}, "xy", None),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "xy<eos>", None),
        ({"skip_special_tokens": False, "ignore_eos": True}, "xy<eos>z", None),
        ({"stop": "<eos>", "ignore_eos": True}, "xy", "<eos>"),
        ({"stop": "y<eos>z", "ignore_eos": True}, "x", "y<eos>z"),
        ({"stop": "y<eos>z", "ignore_eos": True, "skip_special_tokens": False}, "x", "y<eos>z"),
    ],
)
def test_the_text_and_the_stop_reason_follow_the_options(llm, options, text, stop_reason):
    pieces = list(
        llm.stream("a", SamplingParams(max_tokens=4, **preferring(X, Y, EOS, Z), **options))
    )
    (choice,) = pieces[-1].output.outputs
    assert "".join(piece.text for piece in pieces) == choice.text == text
    assert (choice.stop_reason, choice.cumulative_logprob) == (stop_reason, None)


@pytest.mark.parametrize("tree", [{}, {"max_total_draft_tokens": 12}])
def test_bad_words_and_allowed_ids_hold_inside_drafts(tiny, llm, tree):
    prompts = [[X], [Y], [Z]]
    free = SamplingParams(allowed_token_ids=[X, Y, Z], temperature=50, seed=0, max_tokens=40)
    options = [
        replace(free, bad_words=["xy", "zzx"]),
        replace(free, bad_words=["x"]),
        replace(free, regex="[w-y]*", bad_words=["yy"]),
    ]
    unfiltered = llm.generate(prompts, free)
    assert all(word in unfiltered[0].text for word in ("xy", "zzx"))
    plain = llm.generate(prompts, options)
    assert [set(output.text) for output in plain] == [set("xyz"), set("yz"), set("xy")]
    assert not any(word in plain[0].text for word in ("xy", "zzx"))
    assert ("zx" in plain[0].text, "yy" in plain[2].text) == (True, False)
    drafter = (TreeOracle if tree else Oracle)(prompts, plain, accuracy=0.8)
    drafted = tiny_llm(tiny, drafter, speculative=tree).generate(prompts, options)
    assert_same_outputs(drafted, plain)
    assert all(output.stats.accepted for output in drafted)


def test_a_bad_word_that_starts_in_the_prompt_does_not_count(llm):
    params = SamplingParams(bad_words=["xy"], max_tokens=1, **preferring(Y))
    assert llm.generate("x", params)[0].text == "y"


@pytest.mark.parametrize(
    "options", [{"n": 0}, {"allowed_token_ids": []}, {"bad_words": [" "]}, {"prompt_logprobs": 21}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SamplingParams(**options)


def test_the_engines_seed_makes_unseeded_requests_repeatable(tiny):
    def texts(seed):
        return ids(tiny_llm(tiny, seed=seed).generate(["a", "a"], replace(SEEDED, seed=None)))

    first, second = texts(0)
    assert first != second
    assert texts(0) == [first, second] != texts(1)


def test_settings_take_vllms_spellings(monkeypatch):
    given = {"model": "m", "block_size": 8, "dtype": "half", "hf_overrides": '{"a": 1}'}
    settings = load_settings(None, given).engine
    assert (settings.page_size, settings.dtype, settings.hf_overrides) == (8, "float16", {"a": 1})
    assert settings in {load_settings(None, given).engine}
    monkeypatch.setenv("SPECFRAME_BLOCK_SIZE", "4")
    monkeypatch.setenv("BLOCK_SIZE", "2")
    assert load_settings(None, {"model": "m", "block_size": None}).engine.page_size == 4


def test_a_tokenizer_and_a_template_may_lie_beside_the_config(tiny, tmp_path):
    byte_tokenizer([("H", "i")]).save_pretrained(tmp_path / "words")
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    config = {"model": tiny, "device": "cpu", "tokenizer": "words", "chat_template": "chat.jinja"}
    (tmp_path / "a.json").write_text(json.dumps(config))
    (output,) = LLM.from_config(tmp_path / "a.json", num_pages=4).chat(USER, SEEDED)
    assert (output.prompt, output.prompt_token_ids) == ("Hi", [257])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer": "./nowhere"}, "the tokenizer ./nowhere is not a folder"),
        ({"chat_template": "nowhere.jinja"}, "cannot read nowhere.jinja"),
        ({"chat_template": "a\n{% if %}"}, "chat_template, line 2"),
        ({"tool_call_parser": "mistral"}, "tool_call_parser: Input should be 'hermes'"),
        ({"hf_overrides": {"model_type": "gpt2"}}, "cannot change model_type"),
        ({"block_size": 4, "page_size": 4}, "are one setting"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization: .* less than or equal to 1"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size"),
    ],
)
def test_bad_settings_are_named(tiny, settings, message):
    with pytest.raises(SpecframeError, match=message):
        tiny_llm(tiny, **settings)


@pytest.mark.parametrize("has_old_keys", [False, True])
def test_hf_overrides_change_the_model_as_an_edited_config_does(tiny, tmp_path, has_old_keys):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 50.0
    if has_old_keys:
        config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    overrides = {"rope_scaling": {"type": "linear", "factor": 4.0}, "rms_norm_eps": 0.5}
    llm = tiny_llm(str(tmp_path), hf_overrides=overrides)
    (output,) = llm.generate([X, Y, Z, X], SamplingParams(max_tokens=1, logprobs=0))

    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0}
    edited = type(model).from_pretrained(tiny, rope_parameters=rope, rms_norm_eps=0.5)
    with torch.no_grad():
        expected = edited(torch.tensor([[X, Y, Z, X]])).logits[0, -1].log_softmax(-1)
    assert output.outputs[0].cumulative_logprob == pytest.approx(
        expected[output.token_ids[0]].item(), abs=1e-4
    )


def test_settings_without_effect_get_a_warning(tiny, caplog):
    checkpoint = Checkpoint(tiny, revision="v2", hf_overrides={"eos_token_id": 5, "rms_eps": 1})
    assert checkpoint.eos_token_ids == {5, EOS}
    assert ("rms_eps" in caplog.text, "revision has no effect" in caplog.text) == (True, True)


def test_a_scripts_gpu_settings_also_run_on_the_cpu(tiny, caplog):
    tiny_llm(tiny, gpu_memory_utilization=0.5, tensor_parallel_size=1)
    assert "gpu_memory_utilization has no effect on the CPU" in caplog.text


def test_gpu_memory_utilization_bounds_all_that_the_engine_takes(tiny, monkeypatch):
    """On a card of 80 GiB, where this process already holds 20 and another one 10."""
    reserved = [20 * GIB]
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: sum(reserved))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (70 * GIB - sum(reserved), 80 * GIB))
    target = mock.Mock(checkpoint=Checkpoint(tiny), device=torch.device("cuda"), dtype=torch.half)
    target.mapping.group = None
    with pytest.raises(SpecframeError, match=r"asks for 72.0 GiB, and cuda has 50.0 GiB free"):
        MemoryBudget(target, 0.9)
    default, half, tenth = (MemoryBudget(target, share) for share in (None, 0.5, 0.1))
    reserved.append(16 * GIB)  # the weights
    step = {"token_budget": 8, "max_decode_rows": 8}
    assert 23.99 < half.cache_bytes(**step) / GIB < 24
    assert default.cache_bytes(**step) / GIB == pytest.approx(0.85 * 34, abs=0.01)
    with pytest.raises(SpecframeError, match=r"allows 8.0 GiB, .* beside 16.0 GiB of weights"):
        tenth.cache_bytes(**step)


def test_engines_that_share_weights_share_the_budget_from_before_them(tiny):
    settings = load_settings(None, {"model": tiny, "device": "cpu", "num_pages": 4}).engine
    loaded = LoadedTarget()
    with mock.patch("specframe.engine.build.MemoryBudget") as budget:
        build_engine(settings, [], loaded=loaded)
        build_engine(settings, [], loaded=loaded)
    assert budget.call_count == 1


def test_a_revision_holds_for_the_config_and_the_weights(tiny, monkeypatch):
    download = mock.Mock(return_value=tiny)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    tiny_llm("example/revised", revision="v2")
    assert [call.kwargs["revision"] for call in download.call_args_list] == ["v2", "v2"]
