"""The bodies of requests to generate: OpenAI's fields, and our own sampling options."""

import typing
from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StrictInt, create_model, field_validator

from specframe.core.chat_options import ChatOptions
from specframe.core.sampling_params import SamplingParams
from specframe.errors import SpecframeError
from specframe.serve import options as limits
from specframe.serve.chat_fields import ChatFields
from specframe.serve.errors import ApiError, api_error_for
from specframe.serve.messages import AddRequest
from specframe.serve.strict_body import (
    Body,
    StrictModel,
    check_count,
    check_json_size,
    check_prompt_length,
    is_token_ids,
)
from specframe.serve.structured_outputs import Pattern, ResponseFormat, StructuredOutputs

_Word = Annotated[str, Field(max_length=limits.MAX_STOP_CHARACTERS)]
_TopCount = Annotated[StrictInt, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
_SAMPLING_OPTIONS = typing.get_type_hints(SamplingParams)
_CONSTRAINTS = ("json_schema", "regex", "grammar")


class StreamOptions(StrictModel):
    unsupported: ClassVar = {"include_obfuscation": (False,)}
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _TextPart(StrictModel):
    type: Literal["text"]
    text: str


class _Prediction(StrictModel):
    type: Literal["content"]
    content: list[_TextPart]

    @field_validator("content", mode="before")
    @classmethod
    def _accept_a_string(cls, content: object) -> object:
        """As a union, a fault in one of the parts would be reported as "not a string"."""
        if not isinstance(content, str | list):
            raise ValueError("it must be a string or a list of text parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content)


# Every option of `SamplingParams`, unset by default. The engine process checks their values.
_FIELDS: dict[str, Any] = {name: (kind | None, None) for name, kind in _SAMPLING_OPTIONS.items()}
_SamplingFields: Any = create_model("_SamplingFields", __base__=Body, **_FIELDS)


class RequestBody(_SamplingFields):  # type: ignore[misc]
    stream: bool = False
    stream_options: StreamOptions | None = None
    # Labels for the client's own use.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] | None = None
    store: bool = False  # for OpenAI's dashboard; the answer is the same, and is never kept

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # The sampling options that the server limits.
    n: int = Field(default=1, ge=1, le=limits.MAX_N)
    stop: list[_Word] | None = Field(default=None, max_length=limits.MAX_STOP_STRINGS)
    bad_words: list[_Word] | None = None
    json_schema: dict[str, Any] | None = None
    regex: Pattern | None = None
    grammar: Pattern | None = None
    prompt_logprobs: _TopCount | None = None
    prediction: _Prediction | None = None

    @classmethod
    def _prepare(cls, values: dict[str, Any]) -> None:
        super()._prepare(values)
        if isinstance(values.get("stop"), str):
            values["stop"] = [values["stop"]]
        if isinstance(prediction := values.get("prediction"), str):  # as in `SamplingParams`
            values["prediction"] = {"type": "content", "content": prediction}
        elif isinstance(prediction, dict):
            check_count("content", prediction.get("content"), limits.MAX_PARTS, "prediction")
        for name in _SAMPLING_OPTIONS:
            if name != "json_schema":
                check_count(name, values.get(name), limits.MAX_LIST_ITEMS)
        if isinstance(structured := values.get("structured_outputs"), dict):
            choices = structured.get("choice")
            check_count("choice", choices, limits.MAX_LIST_ITEMS, "structured_outputs")
        if values.get("top_p") == 0:  # OpenAI's way to ask for the likeliest token only
            values["top_p"] = 1e-30

    def to_engine_request(self, max_model_len: int) -> AddRequest:
        if self.stream_options is not None and not self.stream:
            raise ApiError(400, "stream_options needs `stream: true`", "stream_options")
        if self.prompt_logprobs is not None and self.stream:
            raise ApiError(400, "prompt_logprobs needs `stream: false`", "prompt_logprobs")
        try:
            prompts = self._prompts(max_model_len)
            chat = self._chat()
        except SpecframeError as error:
            raise api_error_for(error, self._field_names()) from None
        if len(prompts) * self.n > limits.MAX_CHOICES:
            raise ApiError(400, f"prompts times n must be at most {limits.MAX_CHOICES}", "n")
        return AddRequest(
            prompts=prompts,
            chat=chat,
            sampling_options=self._sampling_options(),
            field_names=self._field_names(),
            n=self.n,
            stream=self.stream,
            num_prompt_logprobs=self.prompt_logprobs,
        )

    @abstractmethod
    def _prompts(self, max_model_len: int) -> list[Any]: ...

    def _chat(self) -> ChatOptions | None:
        return None

    def _field_names(self) -> dict[str, str]:
        return {option: field for field, options in self._formats().items() for option in options}

    def _formats(self) -> dict[str, dict[str, Any]]:
        """The sampling options that other APIs' fields stand for, by field."""
        given = {
            "response_format": self.response_format,
            "structured_outputs": self.structured_outputs,
        }
        return {name: each.sampling_options() for name, each in given.items() if each is not None}

    def _sampling_options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in _SAMPLING_OPTIONS}
        options = {name: value for name, value in options.items() if value is not None}
        if self.prediction is not None:
            options["prediction"] = self.prediction.text
        taken_by = next((name for name in _CONSTRAINTS if name in options), None)
        for field, constraint in self._formats().items():
            if constraint and taken_by:
                raise ApiError(400, f"give either {field} or {taken_by}", taken_by)
            if constraint:
                options |= constraint
                taken_by = field
        schema_field = self._field_names().get("json_schema", "json_schema")
        check_json_size(options.get("json_schema"), name="the schema", param=schema_field)
        return options


class ChatBody(RequestBody, ChatFields):
    unsupported: ClassVar = {
        "functions": ([],),
        "function_call": ("none", "auto"),
        "service_tier": ("auto", "default"),
        "modalities": (["text"],),
    }
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: _TopCount = 0

    def _prompts(self, max_model_len: int) -> list[Any]:
        return [self.conversation(max_model_len)]

    def _chat(self) -> ChatOptions:
        return self.chat_options()

    def _field_names(self) -> dict[str, str]:
        return super()._field_names() | {"prompt": "messages", "logprobs": "top_logprobs"}

    def _sampling_options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs `logprobs: true`", "top_logprobs")
        given = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(given) > 1:
            raise ApiError(400, "max_tokens and max_completion_tokens disagree", "max_tokens")
        logprobs = self.top_logprobs if self.logprobs else None
        return super()._sampling_options() | {
            "max_tokens": next(iter(given), None),
            "logprobs": logprobs,
        }


class CompletionBody(RequestBody):
    unsupported: ClassVar = {"suffix": ("",), "best_of": (1,)}
    prompt: Any
    max_tokens: int | None = 16  # OpenAI's default
    logprobs: _TopCount | None = None
    echo: bool = False

    def to_engine_request(self, max_model_len: int) -> AddRequest:
        request = super().to_engine_request(max_model_len)
        return replace(request, echo=self.echo, is_echo_only=self._is_echo_only)

    @property
    def _is_echo_only(self) -> bool:
        return self.echo and self.max_tokens == 0

    def _field_names(self) -> dict[str, str]:
        from_echo = {"prompt_logprobs": "echo"} if self.prompt_logprobs is None else {}
        return super()._field_names() | from_echo

    def _sampling_options(self) -> dict[str, Any]:
        options = super()._sampling_options()
        if self.echo and self.logprobs is not None:
            options["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        if self._is_echo_only:
            options["max_tokens"] = 1
        return options

    def _prompts(self, max_model_len: int) -> list[Any]:
        is_several = isinstance(self.prompt, list) and self.prompt and not is_token_ids(self.prompt)
        prompts = self.prompt if is_several else [self.prompt]
        for prompt in prompts:
            if not (isinstance(prompt, str) or is_token_ids(prompt)):
                raise ApiError(400, "a prompt must be a string or a list of token ids", "prompt")
            check_prompt_length(len(prompt), max_model_len)
        return prompts
