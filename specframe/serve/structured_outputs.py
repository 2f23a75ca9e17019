"""OpenAI's `response_format` and vLLM's `structured_outputs`, as our own sampling options."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from specframe.core.lark import lark_literal
from specframe.errors import first_line
from specframe.serve import options as limits
from specframe.serve.strict_body import StrictModel

Pattern = Annotated[str, Field(max_length=limits.MAX_SCHEMA_CHARACTERS)]

_ANY_OBJECT = {"type": "object"}


class _Schema(StrictModel):
    name: str = ""
    description: str = ""
    strict: bool = True  # it always is
    content: dict[str, Any] = Field(alias="schema")


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.json_schema is None) == (self.type == "json_schema"):
            raise ValueError("give json_schema if, and only if, the type is json_schema")
        return self

    def sampling_options(self) -> dict[str, Any]:
        if self.type == "text":
            return {}
        return {"json_schema": self.json_schema.content if self.json_schema else _ANY_OBJECT}


class StructuredOutputs(StrictModel):
    unsupported: ClassVar = {
        "disable_fallback": (True, False),  # there is one backend
        "disable_any_whitespace": (True, False),  # JSON without free whitespace satisfies both
        "disable_additional_properties": (False,),
    }
    json_schema: dict[str, Any] | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Pattern | None = None
    grammar: Pattern | None = None
    choice: list[str] | None = Field(default=None, min_length=1, max_length=limits.MAX_LIST_ITEMS)

    @field_validator("json_schema", mode="before")
    @classmethod
    def _accept_json_text(cls, schema: object) -> object:
        try:
            return json.loads(schema) if isinstance(schema, str) else schema
        except RecursionError:
            raise ValueError(f"it is nested more than {limits.MAX_SCHEMA_DEPTH} deep") from None

    @field_validator("grammar")
    @classmethod
    def _as_lark(cls, grammar: str) -> str:
        """vLLM's grammars are mostly in GBNF."""
        from llguidance.gbnf_to_lark import any_to_lark

        try:
            return any_to_lark(grammar)
        except Exception as error:  # the converter raises bare `Exception`s
            raise ValueError(f"it is neither Lark nor GBNF: {first_line(error)[:200]}") from None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        given = [self.json_schema, self.json_object or None, self.regex, self.grammar, self.choice]
        if sum(each is not None for each in given) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        if sum(map(len, self.choice or ())) > limits.MAX_SCHEMA_CHARACTERS:
            raise ValueError(f"choice has over {limits.MAX_SCHEMA_CHARACTERS} characters")
        return self

    def sampling_options(self) -> dict[str, Any]:
        if self.choice is not None:
            literals = map(lark_literal, self.choice)
            return {"grammar": f"start: CHOICE\nCHOICE: {' | '.join(literals)}"}
        schema = _ANY_OBJECT if self.json_object else self.json_schema
        options = {"json_schema": schema, "regex": self.regex, "grammar": self.grammar}
        return {name: value for name, value in options.items() if value is not None}
