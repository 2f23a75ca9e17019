"""What all request bodies share: no unknown field is let through, and sizes have limits."""

import json
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from specframe.config.parsing import nesting_exceeds
from specframe.errors import ContextLengthError, nearest
from specframe.serve import options as limits
from specframe.serve.errors import ApiError


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid")
    # Fields of features that we lack, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = {key: value for key, value in values.items() if value is not None}
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for key in values.keys() - known:
            if key not in cls.unsupported:
                meant = nearest(key[:64], known, 0.8)
                hint = f"; did you mean {meant!r}?" if meant else ""
                raise ApiError(400, f"the field {key[:64]!r} is not supported{hint}", key[:64])
            if values.pop(key) not in cls.unsupported[key]:
                raise ApiError(400, f"{key} is not supported", key)
        return values


class Body(StrictModel):
    model: str | None = None

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        cls._prepare(values)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"]))[:128]
            cause = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "model_type":  # pydantic would name a class of ours
                cause = "Input should be an object"
            raise ApiError(400, f"{place}: {cause}", place.partition(".")[0]) from None

    @classmethod
    def _prepare(cls, values: dict[str, Any]) -> None:
        """Runs ahead of pydantic, which would find the faults in every one of a million items."""


def parse_json_object(raw: bytes) -> dict[str, Any]:
    try:
        values = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ApiError(400, "the body must be a JSON object")
    return values


def check_count(name: str, items: object, limit: int, param: str | None = None) -> None:
    if isinstance(items, list | dict) and len(items) > limit:
        raise ApiError(400, f"{name} has more than {limit} items", param or name)


def check_json_size(
    value: object, *, name: str, param: str, max_characters: int = limits.MAX_SCHEMA_CHARACTERS
) -> int:
    """Returns its length as JSON."""
    if nesting_exceeds(value, limits.MAX_SCHEMA_DEPTH):
        raise ApiError(400, f"{name} is nested more than {limits.MAX_SCHEMA_DEPTH} deep", param)
    length = len(json.dumps(value))
    if length > max_characters:
        raise ApiError(400, f"{name} has over {max_characters} characters", param)
    return length


def check_prompt_length(characters: int, max_model_len: int) -> None:
    if characters > limits.MAX_CHARACTERS_PER_TOKEN * max_model_len:
        raise ContextLengthError.of(max_model_len, "is far too long")


def is_token_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)
