"""Reading the JSON schema of a tool's parameters, and placing it in a grammar."""

import json
from typing import Any

from specframe.errors import SpecframeError
from specframe.sampling.grammar_source import JSON_STYLE

Schema = dict[str, Any]

_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# With any of these, `properties` need not list all that an object may hold.
_OPENING_KEYWORDS = {
    "additionalProperties",
    "patternProperties",
    "minProperties",
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
}
_SCHEMAS_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_LITERAL_KEYWORDS = {"const", "enum"}  # their values are data, even with a `$ref` in them
_MAX_ALTERNATIVES = 1024  # nested unions multiply


def json_type(value: object) -> str:
    return _JSON_TYPES[type(value)]


def with_options(schema: Schema, *, is_strict: bool) -> Schema:
    """Unless it is strict, llguidance passes over what it cannot enforce, such as `uniqueItems`.

    Agent frameworks derive such keywords from ordinary types, and OpenAI's API takes them.
    """
    return {**schema, "x-guidance": JSON_STYLE | {"lenient": not is_strict}}


def json_rule(schema: Schema, *, is_strict: bool) -> str:
    """The body of a Lark rule that matches the schema."""
    return f"%json {json.dumps(with_options(schema, is_strict=is_strict))}"


def without_extra_properties(schema: Schema) -> Schema:
    """Tools seldom forbid other arguments than their own, but they cannot take them."""
    properties = schema.get("properties")
    if not isinstance(properties, dict) or _OPENING_KEYWORDS & schema.keys():
        return schema
    if any(name not in properties for name in required_names(schema)):
        return schema
    return {**schema, "additionalProperties": False}


def required_names(schema: Schema) -> list[str]:
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def properties_of(schema: Schema) -> dict[str, object]:
    """Each property's schema. One that is required and not described may be anything."""
    properties = schema.get("properties")
    described = properties if isinstance(properties, dict) else {}
    return described | {name: {} for name in required_names(schema) if name not in described}


def relocated(schema: Any, pointer: str) -> Any:
    """A copy whose references hold once the schema stands at `pointer` in a larger one."""
    if isinstance(schema, list):
        return [relocated(each, pointer) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            copy[key] = {name: relocated(each, pointer) for name, each in value.items()}
        elif key not in _LITERAL_KEYWORDS:
            copy[key] = relocated(value, pointer)
    reference = schema.get("$ref")
    if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
        copy["$ref"] = pointer + reference[1:]
    if isinstance(schema.get("$id"), str):  # which would make it the root of its references again
        del copy["$id"]
    return copy


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """The schema as a union of simple ones, each with one `type` or none.

    Invalid keywords are passed over, since a schema is checked only if a grammar needs it.
    """
    simple: list[dict[Any, Any]] = []
    followed = set()  # references can form a cycle
    pending = [schema]
    for _ in range(_MAX_ALTERNATIVES):
        match pending.pop():
            case {"$ref": str(reference), **rest}:
                if reference not in followed:
                    followed.add(reference)
                    pending.append(_both(rest, _resolve(reference, root)))
            case {"anyOf": [*members], **rest} | {"oneOf": [*members], **rest}:
                pending += [_both(rest, member) for member in reversed(members)]
            case {"allOf": [first, *others], **rest}:
                pending.append(_both({**rest, "allOf": others} if others else rest, first))
            case {"const": value, **rest}:
                pending.append({**rest, "enum": [value]})
            case {"enum": [*values], **rest}:
                for kind in dict.fromkeys(map(json_type, values)):
                    of_kind = [value for value in values if json_type(value) == kind]
                    simple.append({**rest, "type": kind, "enum": of_kind})
            case {"type": [*kinds], **rest}:
                simple += [{**rest, "type": kind} for kind in kinds]
            case dict(other):
                simple.append(other)
            case _:
                simple.append({})
        if not pending:
            return simple
    raise SpecframeError(
        f"a parameter's schema has more than {_MAX_ALTERNATIVES:,} alternatives", param="tools"
    )


def _both(first: dict[Any, Any], second: object) -> Schema:
    """The keywords of two schemas that apply to one value."""
    if not isinstance(second, dict):
        return first
    merged = first | second
    if isinstance(first.get("properties"), dict) and isinstance(second.get("properties"), dict):
        merged["properties"] = first["properties"] | second["properties"]
    if "required" in merged:
        merged["required"] = required_names(first) + required_names(second)
    return merged


def _resolve(reference: str, root: Schema) -> object:
    target: object = root
    for key in reference.split("/")[1:]:
        key = key.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key) if isinstance(target, dict) else None
    return target
