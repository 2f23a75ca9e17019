"""Discovery through entry points, and each hook's effect."""

import importlib
import re
import sys
import textwrap
from pathlib import Path

import pytest

import specframe
from specframe import (
    Drafter,
    Drafts,
    RecurrentDrafter,
    SamplingParams,
    SpecframeError,
    bundled,
)
from specframe.registry import discovery
from support.graphs import WITH_GRAPHS
from support.models import (
    OTHER_FAMILIES,
    assert_all_pages_free,
    ids,
    random_prompts,
    save_tiny_model,
    tiny_llm,
)

HEADER = """
import torch
from specframe import *
from specframe_kernels import verify_match

events = []

@hookimpl
def get_spec_mode():
    return SpecMode(name="demo")

class Ones(Drafter):
    def draft(self, batch):
        return Drafts(torch.ones(len(batch.slots), batch.k, dtype=torch.int32))

@hookimpl
def get_spec_drafter(context):
    events.append(context)
    return Ones(context)
"""
PARAMS = SamplingParams(max_tokens=12, seed=0, ignore_eos=True)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay a distribution out as pip would, in a folder on the path."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def install(source="", name="demo_plugin"):
        (tmp_path / f"{name}.py").write_text(HEADER + textwrap.dedent(source))
        info = tmp_path / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[specframe]\ndemo = {name}\n")
        importlib.invalidate_caches()
        names.append(name)

    yield install
    for name in names:
        sys.modules.pop(name, None)


def test_every_hook_takes_effect(tiny, install):
    install("""
        class Manager(ResourceManager):
            def on_admit(self, request): events.append("admit")
            def on_preempt(self, request): events.append("preempt")
            def on_finish(self, request): events.append("finish")
            def on_abort(self, request): events.append("abort")

        class Rule(Sampler):
            def verify(self, logits, drafts, info):
                events.append(f"verify {drafts.tokens.shape[1]}")
                return verify_match(logits, drafts.tokens, info, drafts.counts)

        class Loud(FusedWorker):
            def execute(self, step):
                events.append("execute")
                super().execute(step)

        @hookimpl
        def get_spec_metadata():
            return SpecMetadata(num_speculative_tokens=2, kv_shapes=(KVShape(1, 6), KVShape(3, 2)))
        @hookimpl
        def get_spec_resource_manager(): return Manager()
        @hookimpl
        def get_spec_sampler(): return Rule()
        @hookimpl
        def get_spec_worker(): return Loud()
    """)
    llm = tiny_llm(tiny, speculative={"method": "Demo"}, page_size=2, num_pages=10)
    prompts = random_prompts([4, 4])
    assert ids(llm.generate(prompts, PARAMS)) == ids(tiny_llm(tiny).generate(prompts, PARAMS))
    stream = llm.stream(prompts[0], PARAMS)
    next(stream)
    stream.close()
    context, *events = sys.modules["demo_plugin"].events
    assert [layer.shape for layer in context.kv_layers] == [(2, 1, 22, 6), (2, 3, 22, 2)]
    assert set(events) == {"admit", "preempt", "finish", "abort", "execute", "verify 0", "verify 2"}
    assert events.count("admit") == sum(map(events.count, ["preempt", "finish", "abort"]))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import no_such_module", "failed to load: ModuleNotFoundError"),
        ("@hookimpl\ndef get_spec_draftr(): ...", "unknown hook 'get_spec_draftr'"),
        ("@hookimpl\ndef get_spec_worker(nope): ...", "get_spec_worker"),
        ("raise SystemExit(3)", r"failed to load: SystemExit: 3 \(demo_plugin.py:\d+\)"),
        ("import asyncio\nraise asyncio.CancelledError", "failed to load: CancelledError"),
        ("@hookimpl\ndef get_spec_drafter(): raise SystemExit", "failed: SystemExit"),
        ("def get_spec_worker(): ...", "lacks the @hookimpl"),
        ("@hookimpl\ndef get_spec_drafter(): 1 / 0", "failed: ZeroDivisionError"),
        ("@hookimpl\ndef get_spec_worker(config=None): ...", "must not give config a default"),
        ("@hookimpl\ndef get_spec_mode(): return SpecMode(name=('demo',))", "must be strings"),
        ("del get_spec_drafter", "does not implement get_spec_drafter"),
        ("@hookimpl\ndef get_spec_drafter(): return 3", "must return a Drafter or TokenDrafter"),
        (
            "@hookimpl\ndef get_spec_mode(): return SpecMode(name='demo', contract_version=9)",
            "contract version 9",
        ),
        (
            "@hookimpl\ndef get_spec_metadata():\n"
            "    return SpecMetadata(num_speculative_tokens=1, tapped_layers=(7,))",
            "taps",
        ),
    ],
)
def test_a_broken_plugin_is_named_and_spoils_no_other(tiny, install, source, message):
    install(source)
    with pytest.raises(SpecframeError, match=message) as raised:
        tiny_llm(tiny, speculative={"method": "demo"})
    assert "demo_plugin 1.0" in str(raised.value)
    assert discovery.find_plugin("ngram").mode.name == "ngram"


def test_two_plugins_cannot_share_a_mode(install):
    install(name="first")
    install(name="second")
    with pytest.raises(SpecframeError, match=r"declared by first 1\.0 and second 1\.0"):
        discovery.find_plugin("demo")


@pytest.mark.parametrize(
    ("phases", "message"),
    [(["draft"], "did not launch verify"), (["verify", "check"], "launched 'check'")],
)
def test_a_worker_that_skips_or_invents_a_phase_is_refused(tiny, install, phases, message):
    install(f"""
        class Lazy(Worker):
            def execute(self, step): step.launch(*{phases})
        @hookimpl
        def get_spec_worker(): return Lazy()
    """)
    with pytest.raises(SpecframeError, match=message):
        tiny_llm(tiny, speculative={"method": "demo"}).generate("a")


@pytest.mark.parametrize(
    ("part", "body", "message"),
    [
        ("Worker", "def execute(self, step): 1 / 0", "Own.execute of .* ZeroDivisionError"),
        ("Worker", "def execute(self, step): raise SystemExit", "Own.execute of .* SystemExit"),
        ("Sampler", "def verify(self, *_): ...", "Own.verify of .* must return a Verdict"),
        ("Sampler", "def verify(self, *_): 1 / 0", "Own.verify of .* ZeroDivisionError"),
        ("Sampler", "def verify(self, x, *_): return Verdict(x, x, x)", "tokens must have shape"),
    ],
)
def test_a_failing_worker_or_sampler_gets_one_message(tiny, install, part, body, message):
    install(f"""
        from specframe_kernels import Verdict
        class Own({part}):
            {body}
        @hookimpl
        def get_spec_{part.lower()}(): return Own()
    """)
    llm = tiny_llm(tiny, speculative={"method": "demo"})
    with pytest.raises(SpecframeError, match=message) as raised:
        llm.generate("a")
    assert "demo_plugin 1.0" in str(raised.value)
    assert_all_pages_free(llm)


def test_a_plugins_sampler_cannot_hide_the_users_rule(tiny, install):
    install("""
        class Own(Sampler):
            def verify(self, logits, drafts, info): ...
        @hookimpl
        def get_spec_sampler(): return Own()
    """)
    with pytest.raises(SpecframeError, match="`acceptance: rejection` cannot apply"):
        tiny_llm(tiny, speculative={"method": "demo", "acceptance": "rejection"})


@pytest.mark.parametrize("claim", [None, True])
def test_a_users_own_class_is_captured_if_it_says_so(tiny, claim):
    calls = []

    class Own(Drafter):
        capturable = claim

        def draft(self, batch):
            calls.append(batch.k)
            return Drafts(batch.last_tokens[:, None])

    graphs = tiny_llm(tiny, Own, platform=WITH_GRAPHS)._engine.runner.graphs
    assert calls
    assert any("draft" in phases for _, phases, _ in graphs._graphs) == bool(claim)


def test_half_a_layer_of_another_family_is_refused(tmp_path):
    class Halves(RecurrentDrafter):
        advance = logits = None

        def __init__(self, context):
            context.layer_loader(context.target.checkpoint).attention("model.layers.0")

    with pytest.raises(SpecframeError, match="gemma2 layer can be loaded whole only"):
        tiny_llm(save_tiny_model(tmp_path, "gemma2", **OTHER_FAMILIES["gemma2"]), Halves)


def test_a_missing_mode_gives_the_command_that_installs_it(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "discover", lambda: ([], []))
    (tmp_path / "plugins" / "ngram").mkdir(parents=True)
    git = {"url": "https://example.org/s.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    for origin, source in [
        ({"url": tmp_path.as_uri()}, f"{tmp_path}/plugins/ngram"),
        (git, "'git+https://example.org/s.git@abc#subdirectory=plugins/ngram'"),
        ({}, "./plugins/ngram"),
    ]:
        monkeypatch.setattr(bundled, "_host_origin", origin.copy)
        with pytest.raises(SpecframeError, match="not installed") as raised:
            discovery.find_plugin("ngram")
        assert f"pip install {source}" in str(raised.value)


def test_every_public_name_loads():
    lazy = re.findall(r" as (\w+)", Path(specframe.__file__).with_suffix(".pyi").read_text())
    assert sorted(lazy) == sorted(specframe.__all__)
    assert all(getattr(specframe, name) is not None for name in lazy)
