"""Reading JSON that a model wrote. Whatever is not strictly JSON gives None."""

import json
import re
from typing import Any, NamedTuple, NoReturn

_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*+")\s*:\s*')


class JsonValue(NamedTuple):
    value: Any
    end: int  # the index after its last character


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


def read_value(text: str, start: int = 0) -> JsonValue | None:
    """The value that begins at `start`. More text may follow it."""
    try:
        return JsonValue(*_DECODER.raw_decode(text, start))
    except (ValueError, RecursionError):
        return None


def member_texts(text: str) -> dict[str, str] | None:
    """The source text of each member, if `text` is exactly one JSON object."""
    whole = read_value(text)
    if whole is None or whole.end < len(text) or not isinstance(whole.value, dict):
        return None
    members = {}
    index = 0
    while (key := _KEY.match(text, index)) and (member := read_value(text, key.end())):
        members[json.loads(key[1])] = text[key.end() : member.end]
        index = member.end
    return members
