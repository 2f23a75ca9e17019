"""What programs may rely on. public_surface.txt lists it, and must cover every release's list."""

import ast
import dataclasses
import importlib
import inspect
import itertools
import re
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pydantic
import pytest
import typer

from specframe import SpeculativeConfig, hookspecs
from specframe.bundled import BUNDLED_MODES
from specframe.cli import app
from specframe.config.settings import Settings
from specframe.registry.discovery import find_plugin
from specframe.serve.app import create_app
from specframe.serve.options import ServeOptions

ROOT = Path(__file__).parents[2]
RELEASED = sorted(ROOT.glob("tests/released/*/public_surface.txt"))
PUBLIC = {
    x: importlib.import_module(x) for x in ("specframe", "specframe.testing", "specframe_kernels")
}

# Members of public classes that the host alone may use.
HOST_ONLY = "|".join(
    [
        r"PagedRows\.(?!slots|positions|shifted)",
        r"(LayerLoader|Step|Norm|ModelOutput|DraftBatch|DraftContext|StepOutcome)\.__init__",
        r"(Target|Teacher|TrainingBatch|RequestInfo)\.__init__",
        r"Checkpoint\.(open_weights|require_tokenizer|special_tokens)",
        r"Norm\.(weight|eps)",
        r"SamplingParams\.stop_strings",
        r"SamplingBatchInfo\.(real|integer|positions|check_logits)",
        r"SamplingPools\.(reals|integers|bias|output_counts|token_flags|adjusted_lanes)",
        r"UnrolledLayer\.(self_attn|mlp|post_attention_layernorm)",
    ]
)
# A released default that has changed on purpose. Explicit values keep their meaning.
NEW_DEFAULTS = {"setting reproducible=False": "setting reproducible=None"}
OPERATORS = ("__init__", "__call__", "__getitem__", "__len__")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name[0] != "_"]
    return str(inspect.Signature(bare))


def keys(model):
    for name, field in model.model_fields.items():
        aliases = getattr(field.validation_alias, "choices", [name])
        yield from (x if field.is_required() else f"{x}={field.default!r}" for x in aliases)


def attributes(cls):
    """Those that are annotated on the class, or assigned to `self`."""
    yield from inspect.get_annotations(cls)
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
        is_stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_stored and ast.unparse(node.value) == "self":
            yield node.attr


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if inspect.isfunction(value) else "")
        return
    yield name
    if issubclass(value, pydantic.BaseModel):
        yield from (f"{name}.{key}" for key in keys(value))
        yield from (f"{name}.{x}" for x, y in vars(value).items() if isinstance(y, property))
        return
    is_record = dataclasses.is_dataclass(value) or issubclass(value, tuple)
    if is_record:
        yield f"{name}.__init__{signature(value)}"
    for member in dict.fromkeys([*attributes(value), *vars(value)]):
        if member[0] != "_" or member in OPERATORS[is_record:]:
            found = getattr(value, member, None)
            is_code = inspect.isfunction(found) or inspect.ismethod(found)
            yield f"{name}.{member}" + (signature(found) if is_code else "")


def surface():
    for package, module in PUBLIC.items():
        for name in module.__all__:
            yield from describe(f"{package}.{name}", getattr(module, name))
    for name in (name for name in vars(hookspecs) if name.startswith("get_")):
        yield from describe(f"hook {name}", getattr(hookspecs, name))
    yield from (f"setting {key}" for key in keys(Settings))
    host_keys = set(keys(SpeculativeConfig))
    for mode, bundled in BUNDLED_MODES.items():
        yield from (f"mode {mode} alias {alias}" for alias in bundled.aliases)
        own_keys = set(keys(find_plugin(mode).mode.config_class)) - host_keys
        yield from (f"mode {mode} key {key}" for key in own_keys)
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"command {name} {parameter.opts[0]}" for parameter in command.params)
    yield from (f"route {x.path}" for x in create_app(mock.Mock(), ServeOptions()).routes)
    yield from describe("specframe.serve.ray_app:build", ray_build())


def ray_build():
    """Without Ray, which takes seconds to import."""
    with mock.patch.dict(sys.modules, {"ray": mock.Mock()}):
        return importlib.import_module("specframe.serve.ray_app").build


def test_the_public_names_and_signatures_are_pinned():
    pinned = Path(__file__).with_name("public_surface.txt").read_text().splitlines()
    assert sorted(line for line in surface() if not re.search(HOST_ONLY, line)) == pinned


def keeps_signature(released, current):
    """Whether `current` adds optional arguments only, and moves no positional one."""
    old, new = (
        line.partition("(")[2].removesuffix(")").split(", ") for line in (released, current)
    )
    old_positional, new_positional = (
        list(itertools.takewhile(lambda parameter: "*" not in parameter, filter(None, parameters)))
        for parameters in (old, new)
    )
    added = set(new) - set(old) - {"*", ""}
    return (
        set(old) - {""} <= set(new)
        and new_positional[: len(old_positional)] == old_positional
        and all("=" in parameter for parameter in added)
    )


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.parent.name)
def test_all_that_was_released_is_kept(path):
    current = {line.partition("(")[0]: line for line in surface()}
    for released in path.read_text().splitlines():
        line = NEW_DEFAULTS.get(released, released)
        name = line.partition("(")[0]
        assert name in current
        assert keeps_signature(line, current[name])


@pytest.mark.parametrize(
    ("current", "is_kept"),
    [
        ("f(a, b=1, c=2, *, d, e=3)", True),
        ("f(a, c=2, b=1, *, d)", False),
        ("f(a, b=2, *, d)", False),
        ("f(a, b=1, *, d, e)", False),
        ("f(a, b=1)", False),
    ],
)
def test_only_optional_arguments_may_be_added(current, is_kept):
    assert keeps_signature("f(a, b=1, *, d)", current) == is_kept


def test_no_plugin_uses_a_private_name():
    patterns = ("plugins/*/specframe_*/*.py", "examples/plugins/*/*.py", "specframe/templates/*.py")
    paths = [path for pattern in patterns for path in ROOT.glob(pattern)]
    assert len(paths) > 20
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                assert ast.unparse(node.value) == "self", f"{path}: {ast.unparse(node)}"
            elif isinstance(node, ast.Import):
                assert not any(each.name.startswith("specframe") for each in node.names), path
            elif isinstance(node, ast.ImportFrom) and re.match(
                r"specframe(_kernels)?\b", node.module
            ):
                assert {each.name for each in node.names} <= set(PUBLIC[node.module].__all__), path
