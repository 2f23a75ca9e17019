"""A request's sampling options."""

import dataclasses
import hashlib
from typing import Any, Self

from pydantic import ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic.dataclasses import dataclass

from specframe.errors import SpecframeError, unknown_name
from specframe_kernels import SamplingRequest

MAX_PROMPT_LOGPROBS = 20  # vLLM's default limit; the results grow with the prompt's length
MAX_PREDICTION_CHARACTERS = 2**20


@dataclass(frozen=True, kw_only=True, config=ConfigDict(extra="forbid"))
class SamplingParams:
    """Defaults are neutral. Order: bias, penalties, masks, temperature, top-k, top-p, min-p."""

    max_tokens: int | None = Field(default=256, ge=1)  # None: to the end of the context
    min_tokens: int = 0
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] | None = None
    logprobs: int | None = Field(default=None, ge=0)
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    json_schema: dict[str, Any] | str | None = None
    regex: str | None = None
    grammar: str | None = None
    n: int = Field(default=1, ge=1)
    allowed_token_ids: list[int] | None = Field(default=None, min_length=1)
    bad_words: list[str] | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_PROMPT_LOGPROBS)
    # Text that the answer is expected to resemble. It changes the speed and never the answer.
    prediction: str | None = Field(default=None, max_length=MAX_PREDICTION_CHARACTERS)

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @model_validator(mode="before")
    @classmethod
    def _name_the_nearest_option(cls, arguments: Any) -> Any:
        valid = [field.name for field in dataclasses.fields(cls)]
        for name in getattr(arguments, "kwargs", None) or ():
            if name not in valid:
                raise ValueError(unknown_name("sampling option", name, valid))
        return arguments

    @field_validator("stop")
    @classmethod
    def _refuse_empty_stop(cls, stop: str | list[str] | None) -> str | list[str] | None:
        if stop == "" or (isinstance(stop, list) and "" in stop):
            raise ValueError("a stop string must not be empty")
        return stop

    @field_validator("bad_words")
    @classmethod
    def _refuse_blank_words(cls, words: list[str] | None) -> list[str] | None:
        if not all(word.strip() for word in words or ()):
            raise ValueError("a bad word must not be blank")
        return words

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        kernel_request(self)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise SpecframeError(
                f"min_tokens {self.min_tokens} exceeds max_tokens {self.max_tokens}",
                param="min_tokens",
            )
        if len(given := list(constraints(self))) > 1:
            raise SpecframeError("give only one of json_schema, regex and grammar", param=given[-1])
        return self


def invalid_param(error: ValidationError) -> str | None:
    """The option that `SamplingParams` refused first."""
    problem = error.errors()[0]
    if problem["loc"]:
        return str(problem["loc"][0])
    return getattr(problem.get("ctx", {}).get("error"), "param", None)


def constraints(params: SamplingParams) -> dict[str, object]:
    """The options of structured output that are set."""
    options = {name: getattr(params, name) for name in ("json_schema", "regex", "grammar")}
    return {name: value for name, value in options.items() if value is not None}


def kernel_request(params: SamplingParams) -> SamplingRequest:
    """The options that the kernels apply, checked by their rules."""
    names = (field.name for field in dataclasses.fields(SamplingRequest))
    options = {name: getattr(params, name, None) for name in names}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    return SamplingRequest(**given)


def choice_seed(seed: int, index: int) -> int:
    """The seed of one of a request's `n` choices. The first is the same for every `n`."""
    if index == 0:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed} {index}".encode()).digest()[:8])
