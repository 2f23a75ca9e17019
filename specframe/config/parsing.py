"""Strict JSON and YAML parsing, and finding the line of a key for error messages."""

import bisect
import contextlib
import itertools
import json
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from specframe.errors import SpecframeError, first_line

MAX_DEPTH = 32
MAX_CONFIG_VALUES = 2000  # with every YAML alias written out

KeyPath = tuple[str | int, ...]  # mapping keys and list indices, from the document's root


@contextlib.contextmanager
def syntax_errors(path: Path, line: int | None = None) -> Iterator[None]:
    """Turns a parser's error into a `SpecframeError`. Give `line` if only that line is parsed."""
    try:
        yield
        return
    except yaml.MarkedYAMLError as error:
        cause = ", ".join(filter(None, [error.context, error.problem]))
        if mark := error.problem_mark:
            line = line or mark.line + 1
            cause += _excerpt(mark.buffer or "", mark.pointer or 0)
    except json.JSONDecodeError as error:
        line = line or error.lineno
        is_comment = error.doc.startswith(("#", "//", "/*"), error.pos)
        cause = "JSON has no comments" if is_comment else f"not valid JSON: {error.msg}"
        cause += _excerpt(error.doc, error.pos)
    except RecursionError:
        cause = f"nested more than {MAX_DEPTH} deep"
    except (ValueError, yaml.YAMLError) as error:
        cause = first_line(error)
    raise SpecframeError(f"{path}, line {line}: {cause}" if line else f"{path}: {cause}")


def _excerpt(text: str, position: int) -> str:
    """The text around an error, escaped so that a tab or a no-break space shows."""
    excerpt = text[max(position - 30, 0) : position + 10].rstrip("\0")  # PyYAML's end mark
    return f", near {excerpt!r}"


def parse_json(text: str) -> Any:
    """`json.loads`, refusing duplicate keys."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            compose_json(text)  # raises with the key and its line, which `json` cannot give
            raise ValueError("a key is given twice")
        return mapping

    return json.loads(text, object_pairs_hook=unique)


def compose_json(text: str) -> yaml.Node | None:
    """JSON is YAML but for its tabs, so the YAML library can mark its lines."""
    return compose_yaml(text.replace("\t", " "))


def compose_yaml(text: str) -> yaml.Node | None:
    return yaml.compose(text, _StrictLoader)


def parse_yaml_config(text: str) -> Any:
    root = compose_yaml(text)
    check_limits(root)  # on the nodes, since building values would expand merge keys
    return root and _StrictLoader("").construct_document(root)


def parse_yaml_as_text(text: str) -> Any:
    """YAML whose scalars stay as they were typed, so that the prompt `12:30` is not 750."""
    root = compose_yaml(text)
    check_limits(root, max_values=MAX_CONFIG_VALUES + 10 * len(text))  # only aliases reach it
    return root and _TextLoader("").construct_document(root)


def check_limits(document: object, max_values: int = MAX_CONFIG_VALUES) -> None:
    level = [document]
    num_values = 1
    depth = 0
    while level := list(itertools.islice(_children(level), max_values)):
        depth += 1
        num_values += len(level)
        if num_values > max_values:
            raise ValueError(f"it has over {max_values} values, with aliases written out")
    if depth > MAX_DEPTH:
        raise RecursionError


def nesting_exceeds(value: object, depth: int) -> bool:
    if depth == 0:
        return isinstance(value, dict | list)
    return any(nesting_exceeds(child, depth - 1) for child in _children([value]))


def _children(parents: Iterable[object]) -> Iterator[object]:
    for parent in parents:
        match parent:
            case dict():
                yield from parent.values()
            case list(items) | yaml.SequenceNode(value=items):
                yield from items
            case yaml.MappingNode(value=pairs):
                yield from itertools.chain.from_iterable(pairs)


def node_line(node: yaml.Node | None, key_path: KeyPath) -> int | None:
    """The line of a key in a YAML or JSON document, or else that of its nearest ancestor."""
    line = None
    for key in key_path:
        if isinstance(node, yaml.SequenceNode):
            node = node.value[key]
            line = node.start_mark.line + 1
        elif isinstance(node, yaml.MappingNode):
            _StrictLoader("").flatten_mapping(node)
            for name, value in node.value:
                if name.value == str(key):
                    node = value
                    line = name.start_mark.line + 1
    return line


def toml_line(text: str, key_path: KeyPath) -> int:
    """The line of a key in TOML. `tomllib` has no marks, so this bisects the file's prefixes."""
    lines = text.split("\n")

    def has_key(num_lines: int) -> bool:
        while True:
            try:
                value = tomllib.loads("\n".join(lines[:num_lines]))
                for key in key_path:
                    value = value if isinstance(value, str) else value[key]  # type: ignore[index]
                return True
            except tomllib.TOMLDecodeError:  # the prefix ends inside a value
                num_lines += 1
            except LookupError:
                return False

    return bisect.bisect_left(range(len(lines)), True, key=has_key)


class _StrictLoader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            if node.tag.endswith(":int") and node.value.isdecimal():
                return int(node.value)  # YAML 1.1 reads 010 as 8
            return super().construct_object(node, deep)
        except (KeyError, AttributeError, IndexError):  # a value that does not fit its `!!` tag
            problem = f"this is no valid {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


class _TextLoader(_StrictLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null"):
            return node.value
        return super().construct_object(node, deep)
