"""The engine's settings: a file, then `SPECFRAME_*` variables, then arguments or flags."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from specframe.bundled import NO_MODE, canonical_mode
from specframe.config.files import Source, parse_embedded_json, read_config_file
from specframe.config.other_engines import is_redundant
from specframe.config.speculative import SpeculativeConfig
from specframe.config.text_files import read_text
from specframe.config.validation import Model, field_name, resolve_aliases, validate
from specframe.errors import SpecframeError, nearest
from specframe.logs import log

_ENV_PREFIX = "SPECFRAME_"
_SPECULATIVE = "speculative_config"
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}  # vLLM's
_MAX_TEMPLATE_BYTES = 2**20


class Settings(BaseModel):
    """The engine's settings. None stands for a default that depends on the model or the device."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str = Field(min_length=1)
    speculative_config: dict[str, Any] | list[Any] | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16", "float64"] = "auto"
    device: str = "auto"
    load_format: Literal["auto", "dummy"] = "auto"
    quantization: Literal["fp8", "compressed-tensors", "gptq", "awq"] | None = None
    max_model_len: int | None = Field(default=None, ge=2)
    max_num_seqs: int = Field(default=256, ge=1)
    max_num_batched_tokens: int | None = Field(default=None, ge=1)
    page_size: int = Field(
        default=16, ge=1, le=2**16, validation_alias=AliasChoices("page_size", "block_size")
    )
    num_pages: int | None = Field(default=None, ge=1)
    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1)
    tensor_parallel_size: int = Field(default=1, ge=1)
    enforce_eager: bool = False
    reproducible: bool | None = None
    enable_prefix_caching: bool = True
    trust_remote_code: bool = False
    revision: str | None = Field(default=None, min_length=1)
    tokenizer: str | None = Field(default=None, min_length=1)
    hf_overrides: dict[str, Any] | None = None
    seed: int | None = None
    chat_template: str | None = None  # its text, once validated
    tool_call_parser: Literal["hermes", "qwen3_coder", "llama3_json"] | None = None
    reasoning_parser: Literal["qwen3", "deepseek_r1"] | None = None

    def __hash__(self) -> int:
        """`bench` groups configs by their settings, and pydantic's hash fails on a dict."""
        return hash(self.model)

    @field_validator("model", "tokenizer", "chat_template", "dtype", "device", mode="before")
    @classmethod
    def _accept_paths_and_torch_objects(cls, value: object) -> object:
        if isinstance(value, os.PathLike) or type(value).__module__ == "torch":
            return str(value).removeprefix("torch.")
        return value

    @field_validator("dtype", mode="before")
    @classmethod
    def _accept_dtype_aliases(cls, value: object) -> object:
        return _DTYPE_ALIASES.get(value, value) if isinstance(value, str) else value

    @field_validator("hf_overrides", mode="before")
    @classmethod
    def _accept_json(cls, value: object) -> object:
        return json.loads(value) if isinstance(value, str) else value

    @field_validator("chat_template")
    @classmethod
    def _read_template(cls, value: str | None) -> str | None:
        """As in vLLM, it is a file or the template itself."""
        if value is None or "{{" in value or "{%" in value:
            return value
        text = read_text(Path(value), _MAX_TEMPLATE_BYTES)
        if "{{" not in text and "{%" not in text:
            raise ValueError("the file holds no Jinja template")
        return text


class _Variables(Settings, BaseSettings):
    model_config = SettingsConfigDict(env_prefix=_ENV_PREFIX, env_nested_delimiter="__")

    # As fields of their own, since an alias would be read without the prefix.
    page_size: int = 0
    block_size: int = 0


@dataclass(frozen=True)
class LayeredBlock:
    """One block of settings as each source gives it, lowest priority first.

    The layers are merged late, since a mode's config class decides which keys are aliases.
    """

    layers: list[Source]
    prefix: str = ""  # of its keys, in messages

    def values(self, model: type[BaseModel]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for layer in self.layers:
            merged |= resolve_aliases(model, layer.values, self.prefix, layer.locate)
        return {
            key: value
            for key, value in merged.items()
            if key in model.model_fields or not (self.prefix and is_redundant(key, value))
        }

    def locate(self, name: str, model: type[BaseModel] = SpeculativeConfig) -> str:
        """The file and line of the layer that decides the field `name`, if it is a file."""
        for layer in reversed(self.layers):
            for key in layer.values:
                if field_name(model, key) == name:
                    return layer.locate(key)
        return ""

    def validate(self, model: type[Model], values: Mapping[str, Any]) -> Model:
        return validate(model, values, self.prefix, lambda name: self.locate(name, model))


@dataclass(frozen=True)
class LoadedSettings:
    engine: Settings
    speculative: list[LayeredBlock]  # one for each entry of the cascade


def load_settings(
    path: Path | None, arguments: Mapping[str, Any], *, defaults: Mapping[str, Any] | None = None
) -> LoadedSettings:
    """Merges `defaults`, the file, the variables and `arguments`, each over those before it.

    An argument that is None is not given.
    """
    given = {
        key: value
        for key, value in arguments.items()
        if value is not None or field_name(Settings, key) not in Settings.model_fields
    }
    file = read_config_file(path) if path else Source({})
    if file.values.get("trust_remote_code"):  # a file can come from anyone
        raise SpecframeError(f"{path} cannot set trust_remote_code; pass --trust-remote-code")
    sources = [Source(defaults or {}), file, Source(_read_variables()), Source(given)]
    parse_embedded_json(sources[-1])
    block = LayeredBlock(sources)
    values = block.values(Settings)
    values.pop(_SPECULATIVE, None)
    return LoadedSettings(engine=block.validate(Settings, values), speculative=_cascade(sources))


def _cascade(sources: list[Source]) -> list[LayeredBlock]:
    """A list replaces all before it. A mapping amends the first entry, unless it has a method."""
    entries: list[LayeredBlock] = []
    for source in sources:
        if source.values.get(_SPECULATIVE) is None:
            continue
        block = source.child(_SPECULATIVE)
        if isinstance(block.values, list | tuple):
            if not block.values:
                cause = f"{_SPECULATIVE} is an empty list; omit it for plain decoding"
                raise SpecframeError(block.locate() + cause)
            indices = range(len(block.values))
            entries = [_entry(block.child(index), f"{_SPECULATIVE}[{index}]") for index in indices]
        else:
            entries = _amend(entries, _entry(block, _SPECULATIVE))
    return entries


def _entry(block: Source, name: str) -> LayeredBlock:
    if not isinstance(block.values, Mapping):
        cause = f"{name} must be a mapping of keys, got {block.values!r}"
        raise SpecframeError(block.locate() + cause)
    return LayeredBlock([block], prefix=f"{name}.")


def _amend(entries: list[LayeredBlock], new: LayeredBlock) -> list[LayeredBlock]:
    keys = new.values(SpeculativeConfig)
    if _mode_of(new) == NO_MODE:
        if other := next((key for key in keys if key != "method"), None):
            cause = f"{_SPECULATIVE}.{other} has no use with the method {NO_MODE!r}"
            raise SpecframeError(new.locate(other) + cause)
        return []
    if not entries or ("method" in keys and len(entries) > 1):
        return [new] if keys else []
    first = entries[0]
    if "method" not in keys or _mode_of(first) in (None, _mode_of(new)):
        return [replace(first, layers=first.layers + new.layers), *entries[1:]]
    return [replace(new, layers=[*map(_without_mode_keys, first.layers), *new.layers])]


def _without_mode_keys(layer: Source) -> Source:
    """The keys that every mode has, which outlive a change of method."""
    common = {
        key: value
        for key, value in layer.values.items()
        if field_name(SpeculativeConfig, key) in SpeculativeConfig.model_fields
    }
    return replace(layer, values=common)


def _mode_of(entry: LayeredBlock) -> str | None:
    method = entry.values(SpeculativeConfig).get("method")
    return None if method is None else canonical_mode(str(method))


def _read_variables() -> dict[str, Any]:
    known = {*_Variables.model_fields, "api_key"}
    for variable in os.environ:
        key = variable.upper().removeprefix(_ENV_PREFIX).split("__")[0].lower()
        if not variable.upper().startswith(_ENV_PREFIX) or key in known:
            continue
        # Other programs may share the prefix, so only a near miss is an error.
        if meant := nearest(key, Settings.model_fields, similarity=0.8):
            raise SpecframeError(
                f"unknown variable {variable}; did you mean {_ENV_PREFIX}{meant.upper()}?"
            )
        log.warning("this variable is not a setting and has no effect", variable=variable)
    try:
        return EnvSettingsSource(_Variables)()
    except SettingsError as error:
        key = "hf_overrides" if "hf_overrides" in str(error) else _SPECULATIVE
        cause = f"{_ENV_PREFIX}{key.upper()} must hold JSON: {error.__cause__}"
        raise SpecframeError(cause) from None
