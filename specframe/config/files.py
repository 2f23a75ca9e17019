"""Reading a config file."""

import json
import os
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from specframe.config.keys import Key, place_of, with_places
from specframe.config.parsing import (
    MAX_CONFIG_VALUES,
    MAX_DEPTH,
    count_values,
    json_cause,
    nesting_exceeds,
    parse_json,
    parse_yaml,
)
from specframe.config.text_files import read_text
from specframe.errors import SpecframeError, first_line

CONFIG_VERSION = 1
MAX_CONFIG_BYTES = 2**16


def read_config_file(path: Path) -> dict[str, Any]:
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise SpecframeError(f"{path}: a config file must end in one of {', '.join(_PARSERS)}")
    text = read_text(path, MAX_CONFIG_BYTES)
    try:
        values = parse(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SpecframeError(f"{path}{line}: {error.problem}") from None
    except json.JSONDecodeError as error:
        raise SpecframeError(f"{path}, line {error.lineno}: {json_cause(error)}") from None
    except RecursionError:
        raise SpecframeError(f"{path} is nested more than {MAX_DEPTH} deep") from None
    except (ValueError, yaml.YAMLError) as error:
        raise SpecframeError(f"{path}: {first_line(error)}") from None
    if nesting_exceeds(values, MAX_DEPTH):
        raise SpecframeError(f"{path} is nested more than {MAX_DEPTH} deep")
    if count_values(values) > MAX_CONFIG_VALUES:
        raise SpecframeError(f"{path} holds more than {MAX_CONFIG_VALUES} values")
    values = with_places(values, text, path)
    if not isinstance(values, dict):
        raise SpecframeError(f"{path} must hold a mapping of settings, such as `model: NAME`")
    version = values.pop("version", CONFIG_VERSION)
    if str(version) != str(CONFIG_VERSION):
        raise SpecframeError(f"{path} has version {version}; this release reads {CONFIG_VERSION}")
    speculative = parse_embedded_json(values).get("speculative_config")
    for block in (values, *(speculative if isinstance(speculative, list) else [speculative])):
        if isinstance(block, dict):
            _anchor_paths(block, path.expanduser().parent)
    return values


def parse_embedded_json(values: dict[str, Any]) -> dict[str, Any]:
    """Parse `speculative_config` in place if it is a JSON string, as vLLM takes it."""
    text, place = values.get("speculative_config"), place_of("speculative_config", values)
    if isinstance(text, str) and text.lstrip().startswith("{"):
        try:
            values["speculative_config"] = {Key(x, place): y for x, y in parse_json(text).items()}
        except (ValueError, RecursionError) as error:
            raise SpecframeError(f"{place}speculative_config is not valid JSON: {error}") from None
    return values


def _anchor_paths(block: dict[str, Any], folder: Path) -> None:
    """A model folder that lies beside the config file wins over one in the working directory."""
    for key in ("model", "speculative_model", "speculative_model_dir"):
        value = block.get(key)
        if value and isinstance(value, str) and os.path.isdir(folder / value):
            block[key] = str((folder / value).resolve())


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".yaml": parse_yaml,
    ".yml": parse_yaml,
    ".toml": tomllib.loads,
    ".json": parse_json,
}
