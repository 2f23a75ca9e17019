"""`specframe train`, on a tiny model and a clock that counts its own readings."""

import hashlib
import itertools
import json
import random
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from specframe import SamplingParams, SpecframeError
from specframe.config.settings import load_settings
from specframe.engine.target import resolve_target
from specframe.registry.discovery import find_plugin
from specframe.train import corpus, loop, run
from specframe.train.batches import Batcher
from specframe.train.corpus import Text
from specframe.train.evaluation import Evaluation, evaluate
from specframe.train.folder import RunFolder
from specframe.train.options import TrainingOptions
from support.heads import PROMPTS, oracle, record_rounds
from support.models import OTHER_FAMILIES, ids, save_tiny_model, tiny_llm, tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=16)


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setenv("SPECFRAME_MAX_NUM_SEQS", "32")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Its small weights leave the next token mostly to the last one, which a head can learn."""
    folder = tmp_path_factory.mktemp("target")
    return save_tiny_model(folder, num_hidden_layers=4, initializer_range=0.03)


def train(method, model, out, **options):
    budget = {} if "steps" in options else {"minutes": 0.2}
    settings = budget | {"max_length": 64, "learning_rate": 0.02} | options
    one_second_a_reading = itertools.count(1.0).__next__
    options = TrainingOptions(method=method, model=str(model), out=out, **settings)
    return run.train_head(options, clock=one_second_a_reading)


def steps_done(out):
    return torch.load(out / "training" / "state.pt")["steps"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("method", ["eagle3", "mtp", "dspark"])
def test_a_trained_head_speeds_its_target_up(target, tmp_path, monkeypatch, method, device):
    monkeypatch.setenv("SPECFRAME_DEVICE", device)
    for sizes in (corpus._FIRST_ROUND, corpus._PROMPTS_PER_ROUND):
        monkeypatch.setitem(sizes, "cuda", 32)
    untrained = train(method, target, tmp_path / "short", minutes=0.01)
    assert train(method, target, tmp_path / "long", minutes=4) > untrained + 0.5
    chats = [[{"role": "user", "content": text}] for text in ("Hello", "A new question?", "1 + 1")]
    llm = tiny_llm(target, speculative={"method": method, "model": tmp_path / "long"})
    outputs = llm.chat(chats, GREEDY)
    assert ids(outputs) == ids(tiny_llm(target).chat(chats, GREEDY))
    assert sum(output.stats.accepted for output in outputs) > 12


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "deepseek_v3"])
@pytest.mark.parametrize(
    ("method", "draft_vocab"), [("eagle3", 200), ("mtp", None), ("dflash", 200), ("dspark", None)]
)
@torch.no_grad()
def test_training_and_the_engine_compute_the_same_head(tmp_path, family, method, draft_vocab):
    model = save_tiny_model(tmp_path / "target", family, **OTHER_FAMILIES.get(family, {}))
    target = resolve_target(load_settings(None, {"model": model, "device": "cpu"}).engine)
    arguments = {"target": target, "draft_vocab_size": draft_vocab}
    head = find_plugin(method).call_hook("get_spec_trainable_head", torch.nn.Module, **arguments)
    batcher = Batcher(target, head.tapped_layers)
    head.prepare(batcher.teacher([Text(prompt, 0, True) for prompt in PROMPTS]))
    for name, parameter in head.named_parameters():
        parameter.copy_(parameter.normal_(float("norm" in name), 0.2).bfloat16())
    RunFolder(tmp_path / "head", {}).save_head(*head.export())

    llm = tiny_llm(
        model, speculative={"method": method, "model": tmp_path / "head"}, dtype="float32"
    )
    for history, drafting in record_rounds(llm, PROMPTS, SamplingParams(max_tokens=3, seed=0))[
        1
    ].items():
        batch = batcher.batch(
            [Text([*history, *drafting.drafts], 1, True), Text([1] * 40, 1, True)]
        )
        expected = [head.logits(states[0, len(history) - 2]) for states in head.unroll(batch, 4)]
        torch.testing.assert_close(drafting.logits, expected, atol=2e-4, rtol=0)


def test_the_teacher_keeps_the_lm_heads_bias_apart(tmp_path):
    model = tiny_model("phi")
    torch.nn.init.normal_(model.lm_head.bias)
    model.save_pretrained(tmp_path)
    settings = load_settings(None, {"model": tmp_path, "device": "cpu"}).engine
    teacher = Batcher(resolve_target(settings), ()).teacher([Text([1, 2, 3], 1, is_greedy=True)])
    torch.testing.assert_close(teacher.head_weight, model.lm_head.weight.data)
    torch.testing.assert_close(teacher.head_bias, model.lm_head.bias.data)


def test_the_held_out_score_is_what_the_engine_gets(target, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECFRAME_DEVICE", "cpu")
    scored = []
    monkeypatch.setattr(loop, "evaluate", lambda *both: scored.append(both) or Evaluation(0, []))
    train("mtp", target, tmp_path, minutes=1)
    head, batches = scored[-1]
    for parameter in head.parameters():
        parameter.data.copy_(parameter.bfloat16())
    _, held_out = loop.hold_out(RunFolder(tmp_path, {}).load_texts()[0])
    prompts = [text.tokens[: text.prompt_length] for text in held_out]
    llm = tiny_llm(target, speculative={"method": "mtp", "model": tmp_path}, max_model_len=64)
    outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=8))
    tokens, steps = (
        sum(n - 1 for n in counts)
        for counts in zip(*[(len(o.token_ids), o.stats.steps) for o in outputs], strict=True)
    )
    assert evaluate(head, batches).acceptance_length == tokens / steps > 1


def test_speculators_loads_the_eagle3_head(target, tmp_path):
    oracle("speculators")
    from speculators import SpeculatorModel

    train("eagle3", target, tmp_path, minutes=0.01, draft_vocab_size=100)
    loaded = SpeculatorModel.from_pretrained(tmp_path).state_dict()
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        assert torch.equal(loaded[name].to(tensor.dtype), tensor), name


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_a_run_of_steps_is_repeatable_whatever_the_clock(target, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECFRAME_DEVICE", "cpu")
    train("dspark", target, tmp_path / "a", steps=6)
    settings = {"max_length": 64, "learning_rate": 0.02, "steps": 6}
    run.train_head(TrainingOptions(method="dspark", model=target, out=tmp_path / "b", **settings))
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), atol=0, rtol=0)
    assert steps_done(tmp_path / "a") == 6
    train("dspark", target, tmp_path / "a", steps=8)
    assert steps_done(tmp_path / "a") == 8
    with pytest.raises(ValueError, match="either --minutes or --steps"):
        train("dspark", target, tmp_path / "c", steps=8, minutes=1)


def test_checkpoints_log_the_loss_and_the_acceptance_by_position(target, tmp_path, caplog):
    caplog.set_level("INFO", "specframe")
    train("dflash", target, tmp_path, steps=40)
    logged = re.findall(r"loss=([\d.]+) .* accepted_by_position='(.*)'", caplog.text)
    assert len(logged) == 4
    assert float(logged[-1][0]) < float(logged[0][0])
    assert len(logged[-1][1].split()) == 5


@pytest.mark.parametrize("method", ["eagle3", "mtp", "dflash", "dspark"])
def test_a_run_starts_from_the_weights_of_init(target, tmp_path, method):
    train(method, target, tmp_path / "first", steps=2)
    unchanged = {"steps": 1, "learning_rate": 1e-12, "seed": 1}
    train(method, target, tmp_path / "second", init=str(tmp_path / "first"), **unchanged)
    torch.testing.assert_close(weights(tmp_path / "second"), weights(tmp_path / "first"))
    with pytest.raises(SpecframeError, match="holds a run with init"):
        train(method, target, tmp_path / "second", **unchanged)


@pytest.mark.parametrize("method", ["eagle3", "dspark"])
def test_init_carries_each_ids_row_into_another_vocabulary(target, tmp_path, method):
    train(method, target, tmp_path / "first", steps=2, draft_vocab_size=40)
    unchanged = {"steps": 1, "learning_rate": 1e-12, "draft_vocab_size": 90}
    train(method, target, tmp_path / "second", init=str(tmp_path / "first"), **unchanged)
    first = weights(tmp_path / "first")
    second = weights(tmp_path / "second")
    shared = first["t2d"] & second["t2d"]
    assert shared.sum() > 20
    rows = [each["lm_head.weight"][shared[each["t2d"]]] for each in (first, second)]
    assert torch.equal(*rows)


def test_init_gives_new_ids_the_drift_of_the_trained_ones(target, tmp_path):
    train("eagle3", target, tmp_path / "first", steps=1, learning_rate=1e-12, draft_vocab_size=200)
    doubled = weights(tmp_path / "first")
    doubled["lm_head.weight"] = 2 * doubled["lm_head.weight"]
    save_file(doubled, tmp_path / "doubled")
    (tmp_path / "doubled").replace(tmp_path / "first/model.safetensors")
    unchanged = {"steps": 1, "learning_rate": 1e-12}
    train("eagle3", target, tmp_path / "cold", **unchanged)
    train("eagle3", target, tmp_path / "warm", init=str(tmp_path / "first"), **unchanged)
    warm, cold = (weights(tmp_path / name)["lm_head.weight"].float() for name in ("warm", "cold"))
    assert (warm - 2 * cold).norm() < 0.02 * cold.norm()


def test_a_run_resumes_once_its_init_is_deleted(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("mtp", target, tmp_path / "first", steps=1)
    train("mtp", target, tmp_path / "second", init="first", steps=1)
    before = weights(tmp_path / "second")
    shutil.rmtree("first")
    train("mtp", target, tmp_path / "second", init="first", steps=3)
    assert any(not torch.equal(x, before[name]) for name, x in weights(tmp_path / "second").items())


def test_init_keeps_a_reduced_lm_head_and_names_other_settings(target, tmp_path, caplog):
    first = tmp_path / "first"
    train("dflash", target, first, steps=1, draft_vocab_size=40)
    with pytest.raises(SpecframeError, match="its LM head for 40 ids would be lost"):
        train("dflash", target, tmp_path / "second", init=str(first))
    config = json.loads((first / "config.json").read_text())
    config["transformer_layer_config"]["rms_norm_eps"] = 0.5
    (first / "config.json").write_text(json.dumps(config))
    train("dflash", target, tmp_path / "second", init=str(first), steps=1, draft_vocab_size=40)
    assert "keys=['rms_norm_eps']" in caplog.text


def test_an_init_of_another_kind_is_refused_before_anything_is_written(target, tmp_path):
    train("mtp", target, tmp_path / "first", steps=1)
    with pytest.raises(SpecframeError, match=r"cannot start from .* that head lacks it"):
        train("eagle3", target, tmp_path / "second", init=str(tmp_path / "first"))
    assert not (tmp_path / "second").exists()


def test_an_interrupted_run_resumes_from_its_last_whole_checkpoint(target, tmp_path, monkeypatch):
    saves = itertools.count()
    save = torch.save

    def die_in_the_second(state, path):
        save(state, path)
        if next(saves) == 1:
            path.write_bytes(b"half")
            raise KeyboardInterrupt

    monkeypatch.setattr(torch, "save", die_in_the_second)
    with pytest.raises(KeyboardInterrupt):
        train("eagle3", target, tmp_path, minutes=0.5)
    first = steps_done(tmp_path)
    texts = RunFolder(tmp_path, {}).load_texts()
    tiny_llm(target, speculative={"method": "eagle3", "model": tmp_path})
    train("eagle3", target, tmp_path, minutes=0.5)
    finished = steps_done(tmp_path)
    assert 0 < first < finished <= 30
    assert RunFolder(tmp_path, {}).load_texts() == texts
    train("eagle3", target, tmp_path, minutes=0.5)
    assert steps_done(tmp_path) == finished
    with pytest.raises(SpecframeError, match="holds a run with method 'eagle3', not 'mtp'"):
        train("mtp", target, tmp_path)


def test_a_users_prompts_are_each_answered_once(target, tmp_path, caplog):
    generator = random.Random(0)
    prompts = [f"question {generator.random():.5}" for _ in range(40)]
    (tmp_path / "prompts.json").write_text(json.dumps([*prompts, "too long " * 20]))
    train("mtp", target, tmp_path / "out", prompts=tmp_path / "prompts.json", minutes=0.5)
    texts, _ = RunFolder(tmp_path / "out", {}).load_texts()
    assert len({tuple(text.tokens[: text.prompt_length]) for text in texts}) == len(texts) == 40
    assert "prompts were left out" in caplog.text
    training, held_out = loop.hold_out(texts * 2)
    assert not any(text in training for text in held_out)


def test_prompts_are_read_as_the_engine_reads_them(target, tmp_path):
    def train_on(name, contents):
        records = [{"messages": [{"role": "user", "content": each}]} for each in contents]
        (tmp_path / "prompts.json").write_text(json.dumps(records))
        train("mtp", target, tmp_path / name, prompts=tmp_path / "prompts.json", minutes=0.01)
        return RunFolder(tmp_path / name, {}).load_texts()[0]

    parts = [[{"type": "text", "text": letter}] for letter in "abcdef"]
    assert train_on("parts", parts) == train_on("strings", "abcdef")
    with pytest.raises(SpecframeError, match=r"cannot train on a prompt: .*list of text parts"):
        train_on("image", [[{"type": "image"}]])


def test_mistakes_are_refused_before_anything_is_written(target, tmp_path):
    for method, options, message in [
        ("ngram", {}, "has no head to train"),
        ("mtp", {"draft_vocab_size": 9}, "drop --draft-vocab-size"),
        ("eagle3", {"draft_vocab_size": 999}, "the model has 300 ids"),
    ]:
        with pytest.raises(SpecframeError, match=message):
            train(method, target, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
    with pytest.raises(SpecframeError, match="not empty and holds no run"):
        train("mtp", target, target)


def write_prompts(path, records):
    path.write_text(json.dumps(records))
    return path


def test_a_stored_answer_is_replaced_by_the_targets_own(target, tmp_path, caplog):
    answer = {"from": "gpt", "value": "stored"}
    records = [{"conversations": [{"from": "human", "value": x}, answer]} for x in "abcdef"]
    chats = write_prompts(tmp_path / "chats.json", [*records, {"conversations": [answer]}])
    train("mtp", target, tmp_path / "chats", prompts=chats, minutes=0.01)
    assert "prompts were left out" in caplog.text
    plain = write_prompts(tmp_path / "plain.json", list("abcdef"))
    train("mtp", target, tmp_path / "plain", prompts=plain, minutes=0.01)
    texts = [RunFolder(tmp_path / name, {}).load_texts()[0] for name in ("chats", "plain")]
    assert texts[0] == texts[1]


def test_a_run_killed_in_its_first_write_starts_again(target, tmp_path):
    (tmp_path / "training").mkdir()
    (tmp_path / "training" / "run.json.partial").write_text('{"vers')
    train("mtp", target, tmp_path, minutes=0.01)
    assert steps_done(tmp_path) > 0


def test_a_run_resumes_under_any_name_of_its_model(target, tmp_path, monkeypatch):
    project = tmp_path / "project"
    shutil.copytree(target, project / "m")
    (project / "link").symlink_to("m")
    monkeypatch.chdir(project)
    train("mtp", "m", "out", minutes=0.01)
    for name in ("./m", "m/", "link"):
        train("mtp", name, "out", minutes=0.01)
    monkeypatch.chdir(tmp_path)
    train("mtp", "project/m", "project/out", minutes=0.01)
    monkeypatch.chdir(project.rename(tmp_path / "moved"))
    train("mtp", "m", "out", minutes=0.01)
    with pytest.raises(SpecframeError, match="holds a run with model 'm', not"):
        train("mtp", target, "out", minutes=0.01)


ANSWERED = [{"role": "User", "content": "a"}, {"role": "assistant", "content": "b"}]


@pytest.mark.parametrize(
    ("name", "text", "as_first_read"),
    [
        ("a.jsonl", f'{json.dumps({"messages": ANSWERED})}\n{{"turns": ["é"]}}', [ANSWERED, "é"]),
        ("a.csv", "id,body\r\n\r\n1,a\r\n", ["id,body", "1,a"]),
        ("a.yaml", "- a\n- b\n", ["- a", "- b"]),
    ],
)
def test_a_released_run_on_a_prompt_file_resumes(tmp_path, monkeypatch, name, text, as_first_read):
    released = Path(__file__).parent / "released" / "074aaf7"
    monkeypatch.chdir(shutil.copytree(released, tmp_path / "release"))
    Path(name).write_text(text)
    manifest = Path("mtp/training/run.json")
    digest = hashlib.sha256(json.dumps(as_first_read).encode()).hexdigest()
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"prompts_sha256": digest}))
    before = steps_done(Path("mtp"))
    train("mtp", "./target", "mtp", prompts=name)
    assert steps_done(Path("mtp")) > before
    Path(name).write_text(text.replace("a", "c", 1) if name != "a.jsonl" else '"other"')
    with pytest.raises(SpecframeError, match="holds a run with prompts_sha256"):
        train("mtp", "target", "mtp", prompts=name)


@pytest.mark.parametrize("out", ["file/out", "dangling/out", "x" * 300], ids=lambda out: out[:12])
def test_an_unwritable_folder_is_refused_before_the_model_is_opened(tmp_path, out):
    (tmp_path / "file").touch()
    (tmp_path / "dangling").symlink_to("nowhere")
    with pytest.raises(SpecframeError, match="cannot write"):
        train("mtp", "./no-such-model", tmp_path / out)


@pytest.mark.parametrize("has_prompts", [False, True])
def test_too_low_a_max_length_is_named_and_can_be_raised(target, tmp_path, has_prompts):
    model = shutil.copytree(target, tmp_path / "model")
    template = model / "chat_template.jinja"
    template.write_text("a system prompt " + template.read_text())
    prompts = write_prompts(tmp_path / "a.json", list("abcdef")) if has_prompts else None
    options = {"prompts": prompts, "minutes": 0.01}
    with pytest.raises(SpecframeError, match=r"no room for an answer within 16, .*--max-length"):
        train("mtp", model, tmp_path / "out", max_length=16, **options)
    train("mtp", model, tmp_path / "out", **options)
    assert steps_done(tmp_path / "out") > 0


def test_texts_that_are_all_sampled_can_still_be_split():
    texts = [Text([token, 0], prompt_length=1, is_greedy=False) for token in (1, 2)]
    assert loop.hold_out(texts) == (texts[1:], texts[:1])
