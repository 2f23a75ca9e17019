"""The model features that no backend supports."""

from collections.abc import Set
from typing import Any, NoReturn

from specframe.errors import SpecframeError
from specframe.model_loader.model_config import kv_shape_of, layer_configs
from specframe_kernels.decoder.attention import MAX_QUERY_HEADS_PER_KV_HEAD

# The others change with a sequence's length, so a draft would alter the positions before it.
_FIXED_ROPE_TYPES = {"default", "linear", "llama3", "yarn", "proportional"}
_ATTENTION_LAYER_TYPES = frozenset({"full_attention", "sliding_attention"})


def check_features(
    name: str, config: Any, *, layer_types: Set[str] = _ATTENTION_LAYER_TYPES
) -> None:
    """Raise if the config calls for a feature that no backend supports, or other `layer_types`."""
    rope = getattr(config, "rope_parameters", None) or {}
    # Some families have RoPE settings for each type of layer.
    ropes = [rope, *(each for each in rope.values() if isinstance(each, dict))]
    if rope_types := {each.get("rope_type", "default") for each in ropes} - _FIXED_ROPE_TYPES:
        refuse(name, f"the RoPE type {min(rope_types)!r}")
    if other_types := set(getattr(config, "layer_types", None) or ()) - layer_types:
        refuse(name, f"layers of type {min(other_types)!r}")
    group_size = max(
        layer.num_attention_heads // kv_shape_of(layer).num_heads for layer in layer_configs(config)
    )
    if group_size > MAX_QUERY_HEADS_PER_KV_HEAD:
        refuse(name, f"{group_size} query heads for each KV head")


def refuse(name: str, feature: str) -> NoReturn:
    raise SpecframeError(f"{name} uses {feature}, which is not supported")
