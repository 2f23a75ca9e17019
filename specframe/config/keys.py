"""Keys that remember where in a file they stood, so that a message can point there."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self


class Key(str):
    place: str  # such as "a.yaml, line 3: "

    def __new__(cls, name: str, place: str) -> Self:
        key = super().__new__(cls, name)
        key.place = place
        return key


def place_of(name: object, values: Mapping[Any, Any]) -> str:
    """Empty if the value came from a variable or an argument."""
    return next((getattr(key, "place", "") for key in values if key == name), "")


def overlay(weaker: Mapping[Any, Any], stronger: Mapping[Any, Any]) -> dict[Any, Any]:
    """Like `weaker | stronger`, which would keep the weaker key and so its place."""
    return {key: value for key, value in weaker.items() if key not in stronger} | dict(stronger)


def with_places(document: Any, text: str, path: Path) -> Any:
    """All three formats keep keys in the file's order, so each is sought after the one before."""
    text, position = re.sub(r"(?m)^[ \t]*#.*", "", text), 0

    def located(name: object) -> object:
        nonlocal position
        pattern = re.compile(rf"""(?<![\w-]){re.escape(str(name))}["']?\s*[:=\].]""")
        if not (found := pattern.search(text, position)):
            return Key(str(name), f"{path}: ")
        position = found.end()
        line = 1 + text.count("\n", 0, found.start())
        return Key(str(name), f"{path}, line {line}: ")

    def walk(value: Any) -> Any:
        if isinstance(value, dict):
            return {located(x) if isinstance(x, str) else x: walk(y) for x, y in value.items()}
        return [walk(each) for each in value] if isinstance(value, list) else value

    return walk(document)
