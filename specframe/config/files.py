"""Reading a config file."""

import contextlib
import os
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from specframe.config import parsing
from specframe.config.text_files import read_text
from specframe.errors import SpecframeError

CONFIG_VERSION = 1
MAX_CONFIG_BYTES = 2**16

_PARSERS: dict[str, Callable[[str], Any]] = {
    ".yaml": parsing.parse_yaml_config,
    ".yml": parsing.parse_yaml_config,
    ".toml": tomllib.loads,
    ".json": parsing.parse_json,
}


@dataclass(frozen=True)
class Source:
    """Settings from one place: a config file or a part of one, the variables, or arguments."""

    values: Any
    path: Path | None = None
    text: str = ""  # of the whole file
    key_path: parsing.KeyPath = ()  # of `values` in the file

    def child(self, key: str | int) -> "Source":
        return replace(self, values=self.values[key], key_path=(*self.key_path, key))

    def locate(self, *keys: str) -> str:
        """The start of a message about a key, such as "a.yaml, line 3: ". Empty without a file."""
        if self.path is None:
            return ""
        key_path = self.key_path + keys
        line = None
        if self.path.suffix.lower() == ".toml":
            line = parsing.toml_line(self.text, key_path)
        elif self.path.suffix.lower() == ".json":
            with contextlib.suppress(yaml.YAMLError):  # rare JSON, such as a key of 1,024 letters
                line = parsing.node_line(parsing.compose_json(self.text), key_path)
        else:
            line = parsing.node_line(parsing.compose_yaml(self.text), key_path)
        return f"{self.path}, line {line}: " if line else f"{self.path}: "


def read_config_file(path: Path) -> Source:
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise SpecframeError(f"{path}: a config file must end in one of {', '.join(_PARSERS)}")
    text = read_text(path, MAX_CONFIG_BYTES)
    with parsing.syntax_errors(path):
        values = parse(text)
        parsing.check_limits(values)
    if not isinstance(values, dict):
        raise SpecframeError(f"{path} must hold a mapping of settings, such as `model: NAME`")
    version = values.pop("version", CONFIG_VERSION)
    if str(version) != str(CONFIG_VERSION):
        raise SpecframeError(f"{path} has version {version}; this release reads {CONFIG_VERSION}")
    source = Source(values=values, path=path, text=text)
    parse_embedded_json(source)
    speculative = values.get("speculative_config")
    entries = speculative if isinstance(speculative, list) else [speculative]
    for block in [values, *entries]:
        if isinstance(block, dict):
            _anchor_paths(block, path.expanduser().parent)
    return source


def parse_embedded_json(source: Source) -> None:
    """Parses `speculative_config` in place if it is a JSON string, as vLLM takes it."""
    text = source.values.get("speculative_config")
    if isinstance(text, str) and text.lstrip().startswith("{"):
        try:
            source.values["speculative_config"] = parsing.parse_json(text)
        except (ValueError, RecursionError, yaml.YAMLError) as error:
            cause = f"speculative_config is not valid JSON: {getattr(error, 'problem', error)}"
            raise SpecframeError(source.locate("speculative_config") + cause) from None


def _anchor_paths(block: dict[str, Any], folder: Path) -> None:
    """A folder or a template beside the config file wins over one in the working directory."""
    for key in ("model", "tokenizer", "speculative_model", "speculative_model_dir"):
        value = block.get(key)
        if value and isinstance(value, str) and os.path.isdir(folder / value):
            block[key] = str((folder / value).resolve())
    template = block.get("chat_template")
    if isinstance(template, str) and os.path.isfile(folder / template):
        block["chat_template"] = str((folder / template).resolve())
