"""A model's files, on disk or on the hub: only the weights wait until they are needed."""

import copy
import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from specframe.core.cache_spec import KVShape
from specframe.core.garbage import paused_gc
from specframe.errors import SpecframeError, first_line
from specframe.logs import log
from specframe.model_loader.hub import find_folder
from specframe.model_loader.model_config import NUM_EXPERTS_KEYS, kv_shape_of
from specframe.model_loader.overrides import unknown_keys, with_overrides
from specframe.model_loader.weights import RandomWeights, Weights

# Some block heads keep the last one beside their weights, and their mode must know of it.
_SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "mask_embedding.pt")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# Families that ship as remote code, and differ from another family only by extra tensors.
_SAME_ARCHITECTURE = {"mimo": "qwen2"}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Checkpoint:
    """A model's files, from a hub name or a folder. `random_weights` needs only the config.

    `revision`, `tokenizer`, `hf_overrides` and `quantization` are as in the engine's settings.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        random_weights: bool = False,
        trust_remote_code: bool = False,
        revision: str | None = None,
        tokenizer: str | None = None,
        hf_overrides: Mapping[str, Any] | None = None,
        quantization: str | None = None,
    ) -> None:
        self.name = os.fspath(name)
        if not self.name:
            raise SpecframeError("the model's name is empty")
        if self.name.lower().endswith(".gguf"):
            _refuse_gguf(self.name)
        self.random_weights = random_weights
        self.trust_remote_code = trust_remote_code
        self.quantization = quantization
        patterns = (*_SMALL_FILES, "*.py") if trust_remote_code else _SMALL_FILES
        self._revision = revision
        self._overrides = hf_overrides or {}
        self._tokenizer_name = tokenizer or self.name
        self.folder = find_folder(self.name, patterns, revision)
        self._tokenizer_folder = self.folder
        if self._tokenizer_name != self.name:
            self._tokenizer_folder = find_folder(self._tokenizer_name, patterns, kind="tokenizer")
            if not _has_tokenizer(self._tokenizer_folder):
                raise SpecframeError(f"the tokenizer {tokenizer} lacks {_TOKENIZER_FILES[0]}")
        if revision is not None and Path(self.name).expanduser().is_dir():
            log.warning("revision has no effect on a model in a folder", revision=revision)
        if not (self.folder / "config.json").is_file():
            self._refuse_if_gguf()
            raise SpecframeError(f"{self.name} has no config.json")
        self.raw_config: dict[str, Any] = read_json(self.folder / "config.json")
        if self._overrides:
            self.raw_config = with_overrides(self.raw_config, self._overrides)

    @functools.cached_property
    @paused_gc()  # its imports make a million objects, and next to no garbage
    def config(self) -> Any:
        """The text model's transformers config, with the family's defaults filled in."""
        from transformers import AutoConfig

        try:
            if same := _SAME_ARCHITECTURE.get(self.raw_config.get("model_type", "")):
                return AutoConfig.for_model(**self.raw_config | {"model_type": same})
            if uneven := _uneven_llama_config(self.raw_config):
                return uneven
            whole = AutoConfig.from_pretrained(
                self.folder, trust_remote_code=self.trust_remote_code
            )
            if self._overrides:
                if unknown := unknown_keys(whole, self._overrides):
                    log.warning("hf_overrides has keys that the config lacks", keys=unknown)
                whole = type(whole).from_dict(copy.deepcopy(self.raw_config))
            text = whole.get_text_config()
        except Exception as error:
            raise SpecframeError(
                f"cannot read the config of {self.name}: {_cause(error)}"
            ) from None
        # A multimodal config sets these for its text model too.
        for key in ("quantization_config", "tie_word_embeddings", "eos_token_id"):
            if value := getattr(whole, key, None):
                setattr(text, key, value)
        return text

    @functools.cached_property
    def tokenizer(self) -> Any:
        """transformers' tokenizer, or None if the checkpoint has none."""
        from transformers import AutoTokenizer

        folder = self._tokenizer_folder
        if not _has_tokenizer(folder):
            return None
        # The config chooses the tokenizer's class, so another model's files need their own.
        has_own_config = folder != self.folder and (folder / "config.json").exists()
        try:
            return AutoTokenizer.from_pretrained(
                folder,
                config=None if has_own_config else self.config,
                trust_remote_code=self.trust_remote_code,
            )
        except Exception as error:
            raise SpecframeError(
                f"cannot load the tokenizer of {self._tokenizer_name}: {_cause(error)}"
            ) from None

    def require_tokenizer(self, purpose: str) -> Any:
        if self.tokenizer is None:
            raise SpecframeError(f"{purpose} needs a tokenizer, and {self.name} has none")
        return self.tokenizer

    @property
    def vocab_size(self) -> int:
        """The width of the LM head, which may be padded beyond the tokenizer's ids."""
        return self.config.vocab_size

    @property
    def num_layers(self) -> int:
        return self.config.num_hidden_layers

    @property
    def max_positions(self) -> int:
        config = self.config
        if not getattr(config, "max_position_embeddings", None):
            raise SpecframeError(f"the config of {self.name} has no max_position_embeddings")
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "yarn":  # often added to a config that keeps its old limit
            stretched = rope.get("original_max_position_embeddings", 0) * (rope.get("factor") or 1)
            return max(config.max_position_embeddings, int(stretched))
        return config.max_position_embeddings

    @property
    def kv_shape(self) -> KVShape:
        return kv_shape_of(self.config)

    @functools.cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """Those of the generation config, and the tokenizer's: a fine-tune may change only one."""
        generation = self.folder / "generation_config.json"
        ids = read_json(generation).get("eos_token_id") if generation.exists() else None
        if ids is None or "eos_token_id" in self._overrides:
            ids = getattr(self.config, "eos_token_id", None)
        ids = [ids] if isinstance(ids, int) else ids or []
        if not isinstance(ids, list) or not all(isinstance(token, int) for token in ids):
            raise SpecframeError(f"eos_token_id of {self.name} must be an id or ids, got {ids!r}")
        if self.tokenizer is not None and self.tokenizer.eos_token_id is not None:
            ids = [*ids, self.tokenizer.eos_token_id]
        return frozenset(token for token in ids if 0 <= token < self.vocab_size)

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        """The special tokens that the model can emit, by id. Decoding leaves them out."""
        added = {} if self.tokenizer is None else self.tokenizer.added_tokens_decoder
        return {
            token_id: token.content
            for token_id, token in added.items()
            if token.special and token_id < self.vocab_size
        }

    @functools.cached_property
    def tensor_shapes(self) -> Mapping[str, tuple[int, ...]]:
        """Each tensor's shape, by name. It is empty for random weights."""
        return self.open_weights().shapes

    def open_weights(self) -> Weights:
        if self.random_weights:
            return RandomWeights(has_experts=any(map(self._declares, NUM_EXPERTS_KEYS)))
        for single in _WEIGHT_FILES:
            index = self.folder / f"{single}.index.json"
            files = [single]
            if index.exists():
                files = sorted(set(read_json(index).get("weight_map", {}).values()))
            folder = find_folder(self.name, tuple(files), self._revision)
            if index.exists() or (folder / single).exists():
                return Weights(self.name, [folder / file for file in files])
        self._refuse_if_gguf()
        raise SpecframeError(f"{self.name} lacks {' or '.join(_WEIGHT_FILES)}")

    def _refuse_if_gguf(self) -> None:
        """A hub repository's GGUF files are not downloaded, so its name has to tell."""
        if "gguf" in Path(self.name).name.lower() or any(self.folder.glob("*.gguf")):
            _refuse_gguf(self.name)

    def _declares(self, key: str) -> bool:
        """From the raw config, since transformers cannot read every draft head's."""
        return bool((self.raw_config.get("text_config") or self.raw_config).get(key))


def _uneven_llama_config(keys: dict[str, Any]) -> Any:
    """A Llama config whose heads do not divide its width, which transformers refuses to make."""
    from transformers import AutoConfig

    if keys.get("model_type") != "llama" or not keys.get("head_dim"):
        return None
    num_heads = keys.get("num_attention_heads") or 1
    if keys.get("hidden_size", 0) % num_heads == 0:
        return None
    config = AutoConfig.for_model(**keys | {"num_attention_heads": 1})
    config.num_attention_heads = num_heads
    config.num_key_value_heads = keys.get("num_key_value_heads") or num_heads
    return config


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SpecframeError(f"cannot read {path}: {error}") from None
    if not isinstance(values, dict):
        raise SpecframeError(f"{path} must hold a JSON object")
    return values


def _cause(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "it needs its own code to be run; if you trust it, pass --trust-remote-code"
    return first_line(error.__cause__ or error).split(". ")[0]


def _refuse_gguf(name: str) -> NoReturn:
    raise SpecframeError(f"{name} is in the GGUF format, which is not supported; use safetensors")


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _TOKENIZER_FILES)
