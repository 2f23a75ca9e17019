"""`hf_overrides`: changes to a model's config.json."""

import copy
from collections.abc import Mapping
from typing import Any

from specframe.errors import SpecframeError


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A nested mapping, such as `text_config`, is changed key by key."""
    if overrides.get("model_type", config.get("model_type")) != config.get("model_type"):
        raise SpecframeError("hf_overrides cannot change model_type")
    merged = dict(config)
    for key, value in _in_rope_keys_of(config, overrides).items():
        if isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
            merged[key] = with_overrides(merged[key], value)
        else:
            merged[key] = copy.deepcopy(value)
    return merged


def unknown_keys(config: Any, overrides: Mapping[str, Any]) -> list[str]:
    """Those that a transformers config, as it is without the overrides, does not have."""
    optional = ("rope_", "quantization_config")
    return [key for key in overrides if not (hasattr(config, key) or key.startswith(optional))]


def _in_rope_keys_of(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5 joins `rope_theta` and `rope_scaling` as `rope_parameters`.

    Of a config that mixes the two styles, it drops one without a word.
    """
    renamed = dict(overrides)
    if config.get("rope_parameters"):
        rope = dict(renamed.pop("rope_parameters", None) or {})
        if "rope_scaling" in renamed:
            rope |= renamed.pop("rope_scaling") or {"rope_type": "default"}
        if "rope_theta" in renamed:
            rope["rope_theta"] = renamed.pop("rope_theta")
        renamed["rope_parameters"] = rope
    elif config.get("rope_scaling") and "rope_parameters" in renamed:
        renamed["rope_scaling"] = renamed.pop("rope_parameters")
    for key in ("rope_parameters", "rope_scaling"):
        given = renamed.get(key)
        if isinstance(given, Mapping) and "type" in given:  # the older name, which would lose
            renamed[key] = {"rope_type": given["type"], **given}
    return renamed
