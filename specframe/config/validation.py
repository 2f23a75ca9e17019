"""Checking settings against a pydantic model, with messages that name the key."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import AliasChoices, BaseModel, ValidationError

from specframe.config.keys import Key, place_of
from specframe.errors import SpecframeError, unknown_name

Model = TypeVar("Model", bound=BaseModel)


def validate(model: type[Model], values: Mapping[str, Any], prefix: str = "") -> Model:
    values = resolve_aliases(model, values, prefix)
    for key, value in values.items():
        place = place_of(key, values)
        if key not in model.model_fields:
            raise SpecframeError(place + unknown_name("key", str(key), model.model_fields, prefix))
        is_number = model.model_fields[key].annotation in (int, float, int | None, float | None)
        if is_number and isinstance(value, bool):  # which pydantic would take for 0 or 1
            raise SpecframeError(f"{place}{prefix}{key} must be a number, got {value}")
    try:
        return model.model_validate({str(key): value for key, value in values.items()})
    except ValidationError as error:
        first = error.errors()[0]
        # A conflict between keys has no key of its own, but names them.
        named = first["loc"] or [key for key in values if key in first["msg"]]
        raise SpecframeError(
            place_of(named and named[0], values) + describe(error, prefix)
        ) from None


def resolve_aliases(
    model: type[BaseModel], values: Mapping[str, Any], prefix: str = ""
) -> dict[str, Any]:
    """`values` under the model's own field names."""
    field_of: dict[object, str] = {}
    for name, field in model.model_fields.items():
        alias = field.validation_alias
        if isinstance(alias, AliasChoices):
            field_of |= {choice: name for choice in alias.choices if isinstance(choice, str)}
        elif isinstance(alias, str):
            field_of[alias] = name
    given_as: dict[str, str] = {}
    for key in values:
        name = field_of.get(key, key)
        if name in given_as:
            both = f"{prefix}{given_as[name]} and {key}"
            raise SpecframeError(f"{place_of(key, values)}{both} are one setting; give one")
        given_as[name] = key
    return {Key(name, place_of(key, values)): values[key] for name, key in given_as.items()}


def describe(error: ValidationError, prefix: str = "") -> str:
    problems = []
    for problem in error.errors():
        key = (prefix + ".".join(map(str, problem["loc"]))).rstrip(".")
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":
            problems.append(f"{key} is required")
        elif problem["loc"]:
            problems.append(f"{key}: {message}, got {problem['input']!r}")
        else:
            problems.append(f"{key}: {message}" if key else message)
    return "; ".join(problems)
