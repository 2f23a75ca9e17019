"""Sizes that follow from a transformers config, under whichever keys its family uses."""

from collections.abc import Sequence
from typing import Any

from specframe.core.cache_spec import KVShape

NUM_EXPERTS_KEYS = ("num_experts", "n_routed_experts", "num_local_experts")


def layer_configs(config: Any) -> Sequence[Any]:
    """A config for each layer if their sizes differ, as in Gemma 4. Otherwise just `config`."""
    return config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]


def kv_shape_of(config: Any) -> KVShape:
    """The last layer's, if layers differ."""
    config = layer_configs(config)[-1]
    # Latent attention is cached expanded, at the width of its keys.
    head_dim = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
    return KVShape(
        num_heads=getattr(config, "num_key_value_heads", None) or config.num_attention_heads,
        head_dim=head_dim or config.hidden_size // config.num_attention_heads,
    )


def num_experts_of(config: Any) -> int:
    """The routed experts of a layer that has any, or 0 for a dense model."""
    layer = layer_configs(config)[-1]
    counts = (getattr(layer, key, None) for key in NUM_EXPERTS_KEYS)
    return next((count for count in counts if isinstance(count, int)), 0)


def is_expert_layer(config: Any, index: int) -> bool:
    """Of a native family."""
    return (
        num_experts_of(config) > 0
        and index >= getattr(config, "first_k_dense_replace", 0)
        and (index + 1) % getattr(config, "decoder_sparse_step", 1) == 0
        and index not in (getattr(config, "mlp_only_layers", None) or ())
    )


def num_expert_layers(config: Any) -> int:
    return sum(is_expert_layer(config, index) for index in range(config.num_hidden_layers))


def mlp_size_of(config: Any) -> int | None:
    """The most intermediate values that a row has in one MLP, over the experts that it visits."""
    layer = layer_configs(config)[-1]
    dense_size = dense_mlp_size_of(config) or 0
    expert_size = getattr(layer, "moe_intermediate_size", None)
    num_visited = getattr(layer, "num_experts_per_tok", None)
    if not (num_experts_of(config) and isinstance(num_visited, int)):
        return dense_size or None
    num_visited += getattr(layer, "n_shared_experts", None) or 0
    routed_size = num_visited * (expert_size if isinstance(expert_size, int) else dense_size)
    shared_size = getattr(layer, "shared_expert_intermediate_size", None) or 0
    return max(dense_size, routed_size + shared_size)


def dense_mlp_size_of(config: Any) -> int | None:
    """The largest `intermediate_size`, if the config has one."""
    sizes: list[int] = []
    for layer in layer_configs(config):
        size = getattr(layer, "intermediate_size", None) or []
        sizes += size if isinstance(size, list) else [size]
    return max(sizes, default=None)
