"""JSON and YAML, without duplicate keys and within bounds."""

import json
import re
from collections.abc import Iterable
from typing import Any

import yaml

MAX_DEPTH = 32
MAX_CONFIG_VALUES = 2000  # with every YAML alias written out


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates)
    except _DuplicateKey as error:
        raise json.JSONDecodeError(str(error), text, _second_mention(text)) from None


def json_cause(error: json.JSONDecodeError) -> str:
    is_comment = error.doc.startswith(("#", "//", "/*"), error.pos)
    return "JSON has no comments" if is_comment else error.msg


def nesting_exceeds(value: object, depth: int) -> bool:
    if depth == 0:
        return isinstance(value, dict | list)
    return any(nesting_exceeds(child, depth - 1) for child in _children(value))


def count_values(value: object) -> int:
    return 1 + sum(map(count_values, _children(value)))


def _children(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


class _DuplicateKey(ValueError):
    pass


def _second_mention(text: str) -> int:
    """Where in JSON an object first repeats a key. The parser itself cannot say."""
    scopes: list[set[str]] = [set()]
    for found in re.finditer(r"""("(?:[^"\\]|\\.)*")(\s*:)?|[{}]""", text):
        if found[0] == "{":
            scopes.append(set())
        elif found[0] == "}":
            scopes.pop()
        elif found[2]:
            if (key := json.loads(found[1])) in scopes[-1]:
                return found.start()
            scopes[-1].add(key)
    return 0


def _without_duplicates(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise _DuplicateKey(f"the key {key!r} is given twice")
        mapping[key] = value
    return mapping


class _StrictLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            if node.tag.endswith(":int") and node.value.isdecimal():
                return int(node.value)  # YAML 1.1 reads 010 as 8
            return super().construct_object(node, deep)
        except (KeyError, AttributeError, IndexError):  # a value that does not fit its `!!` tag
            problem = f"this is no valid {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


def parse_yaml(text: str) -> Any:
    _check_yaml_size(text)
    return yaml.load(text, _StrictLoader)


def _check_yaml_size(text: str) -> None:
    """From the parser's events, so that a bomb of aliases or merges is never built."""
    total, sizes, unclosed = 0, dict[str | None, int](), list[tuple[str | None, int]]()
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, total))
            sizes[event.anchor] = MAX_CONFIG_VALUES + 1  # for an alias within itself
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = total - before
        elif isinstance(event, yaml.ScalarEvent):
            total, sizes[event.anchor] = total + 1, 1
        if len(unclosed) > MAX_DEPTH:
            raise RecursionError
        if total > MAX_CONFIG_VALUES:
            raise ValueError(f"with its aliases written out it has over {MAX_CONFIG_VALUES} values")
