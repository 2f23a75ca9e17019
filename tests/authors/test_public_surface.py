"""What programs may rely on. A line of public_surface.txt may be added, but never changed."""

import ast
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import pydantic
import typer

from specframe import hookspecs
from specframe.cli import app
from specframe.config.settings import Settings

ROOT = Path(__file__).parents[2]
PUBLIC = {
    x: importlib.import_module(x) for x in ("specframe", "specframe.testing", "specframe_kernels")
}

# Members of public classes that the host alone may use.
HOST_ONLY = r"PagedRows\.(?!slots|positions|shifted)|open_weights|(LayerLoader|Step)\.__init__"


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name[0] != "_"]
    return str(inspect.Signature(bare))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if inspect.isfunction(value) else "")
        return
    yield name
    if issubclass(value, pydantic.BaseModel):
        yield from (f"{name}.{field}" for field in value.model_fields)
        return
    fields = [x.name for x in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    for member in dict.fromkeys([*fields, *vars(value)]):
        if member[0] != "_" or (member == "__init__" and not fields):
            found = getattr(value, member, None)
            is_code = inspect.isfunction(found) or inspect.ismethod(found)
            yield f"{name}.{member}" + (signature(found) if is_code else "")


def surface():
    for package, module in PUBLIC.items():
        for name in module.__all__:
            yield from describe(f"{package}.{name}", getattr(module, name))
    for name in (name for name in vars(hookspecs) if name.startswith("get_")):
        yield from describe(f"hook {name}", getattr(hookspecs, name))
    yield from (f"setting {name}" for name in Settings.model_fields)
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"command {name} {parameter.opts[0]}" for parameter in command.params)


def test_the_public_names_and_signatures_are_pinned():
    pinned = Path(__file__).with_name("public_surface.txt").read_text().splitlines()
    assert sorted(line for line in surface() if not re.search(HOST_ONLY, line)) == pinned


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
