"""The engine's settings: a file, then `SPECFRAME_*` variables, then arguments or flags."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from specframe.bundled import NO_MODE, canonical_mode
from specframe.config.files import parse_embedded_json, read_config_file
from specframe.config.keys import overlay, place_of
from specframe.config.speculative import SpeculativeConfig
from specframe.config.validation import resolve_aliases, validate
from specframe.errors import SpecframeError, nearest
from specframe.logs import log

_ENV_PREFIX = "SPECFRAME_"
_SPECULATIVE = "speculative_config"


class Settings(BaseSettings):
    """None stands for a default that depends on the model or the device."""

    model_config = SettingsConfigDict(
        env_prefix=_ENV_PREFIX, env_nested_delimiter="__", extra="forbid", frozen=True
    )

    model: str = Field(min_length=1)
    speculative_config: dict[str, Any] | list[Any] | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16", "float64"] = "auto"
    device: str = "auto"
    load_format: Literal["auto", "dummy"] = "auto"
    max_model_len: int | None = Field(default=None, ge=2)
    max_num_seqs: int = Field(default=256, ge=1)
    max_num_batched_tokens: int | None = Field(default=None, ge=1)
    page_size: int = Field(default=16, ge=1, le=2**16)
    num_pages: int | None = Field(default=None, ge=1)
    enforce_eager: bool = False
    reproducible: bool = False
    enable_prefix_caching: bool = True
    trust_remote_code: bool = False

    @field_validator("model", "dtype", "device", mode="before")
    @classmethod
    def _accept_paths_and_torch_objects(cls, value: object) -> object:
        if isinstance(value, os.PathLike) or type(value).__module__ == "torch":
            return str(value).removeprefix("torch.")
        return value

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # `load_settings` stacks the sources itself, since aliases must be resolved in each.
        return (init_settings,)


@dataclass(frozen=True)
class SpeculativeEntry:
    """One drafter's block from each source, weakest first. The mode decides its keys."""

    layers: list[Mapping[str, Any]]
    prefix: str  # of its keys, in messages

    def values(self, config_class: type[SpeculativeConfig]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for layer in self.layers:
            merged = overlay(merged, resolve_aliases(config_class, layer, self.prefix))
        return merged


@dataclass(frozen=True)
class LoadedSettings:
    engine: Settings
    speculative: list[SpeculativeEntry]


def load_settings(path: Path | None, arguments: Mapping[str, Any]) -> LoadedSettings:
    """An argument that is None counts as not given."""
    given = {key: value for key, value in arguments.items() if value is not None}
    unknown = {key: value for key, value in arguments.items() if key not in Settings.model_fields}
    layers = [
        read_config_file(path) if path else {},
        _environment(),
        parse_embedded_json(given | unknown),
    ]
    if layers[0].get("trust_remote_code"):  # a file can come from anyone
        raise SpecframeError(f"{path} cannot set trust_remote_code; pass --trust-remote-code")
    merged = functools.reduce(overlay, layers)
    blocks = [
        (layer[_SPECULATIVE], place_of(_SPECULATIVE, layer))
        for layer in layers
        if layer.get(_SPECULATIVE) is not None
    ]
    merged.pop(_SPECULATIVE, None)
    return LoadedSettings(validate(Settings, merged), _stack_entries(blocks))


def _stack_entries(blocks: list[tuple[object, str]]) -> list[SpeculativeEntry]:
    """A list replaces all before it. A mapping amends the first entry, unless it has a method."""
    entries: list[SpeculativeEntry] = []
    for block, place in blocks:
        if isinstance(block, list | tuple):
            if not block:
                raise SpecframeError(
                    f"{place}{_SPECULATIVE} is an empty list; omit it for plain decoding"
                )
            names = [f"{_SPECULATIVE}[{index}]" for index in range(len(block))]
            entries = [_entry(*each, place) for each in zip(block, names, strict=True)]
            continue
        new = _entry(block, _SPECULATIVE, place)
        keys = new.values(SpeculativeConfig)
        if _mode_of(keys) == NO_MODE:
            if other := next((key for key in keys if key != "method"), None):
                cause = f"{_SPECULATIVE}.{other} has no use with the method {NO_MODE!r}"
                raise SpecframeError(place_of(other, keys) + cause)
            entries = []
        elif entries and "method" not in keys:
            entries[0].layers.extend(new.layers)
        elif len(entries) == 1:
            entries = [_with_method(entries[0], new)]
        elif keys:
            entries = [new]
    return entries


def _with_method(old: SpeculativeEntry, new: SpeculativeEntry) -> SpeculativeEntry:
    """Another mode takes over the host's keys, but not the earlier mode's own."""
    earlier = old.values(SpeculativeConfig)
    if _mode_of(earlier) in (None, _mode_of(new.values(SpeculativeConfig))):
        return SpeculativeEntry(old.layers + new.layers, old.prefix)
    kept = {key: value for key, value in earlier.items() if key in SpeculativeConfig.model_fields}
    return SpeculativeEntry([kept, *new.layers], new.prefix)


def _mode_of(keys: Mapping[str, Any]) -> str | None:
    return None if keys.get("method") is None else canonical_mode(str(keys["method"]))


def _entry(block: object, name: str, place: str) -> SpeculativeEntry:
    if not isinstance(block, Mapping):
        raise SpecframeError(f"{place}{name} must be a mapping of keys, got {block!r}")
    return SpeculativeEntry([block], f"{name}.")


def _environment() -> dict[str, Any]:
    for variable in os.environ:
        key = variable.upper().removeprefix(_ENV_PREFIX).split("__")[0].lower()
        if not variable.upper().startswith(_ENV_PREFIX) or key in (
            *Settings.model_fields,
            "api_key",
        ):
            continue
        # Other programs may share the prefix, so only a near miss is an error.
        if meant := nearest(key, Settings.model_fields, similarity=0.8):
            raise SpecframeError(
                f"unknown variable {variable}; did you mean {_ENV_PREFIX}{meant.upper()}?"
            )
        log.warning("this variable is not a setting and has no effect", variable=variable)
    try:
        return EnvSettingsSource(Settings)()
    except SettingsError as error:
        raise SpecframeError(
            f"{_ENV_PREFIX}{_SPECULATIVE.upper()} must hold JSON: {error.__cause__}"
        ) from None
