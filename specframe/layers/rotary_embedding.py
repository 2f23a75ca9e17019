"""The cos/sin cache of rotary position embeddings (RoPE)."""

from typing import Any

import torch

from specframe.model_loader.model_config import kv_shape_of


def rotary_dim_of(config: Any) -> int:
    """How many of a head's leading dimensions rotate."""
    factor = config.rope_parameters.get("partial_rotary_factor") or 1
    return int(kv_shape_of(config).head_dim * factor)


def build_cos_sin_cache(
    config: Any, rotary_dim: int, num_positions: int, device: torch.device
) -> torch.Tensor:
    """[num_positions, 2, rotary_dim / 2] float32: cosines, then sines."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
        inv_freq = 1.0 / rope["rope_theta"] ** exponents
        attention_factor = 1.0
    else:
        inv_freq, attention_factor = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    angles = torch.arange(num_positions, device=device)[:, None] * inv_freq.to(device)
    return torch.stack([angles.cos(), angles.sin()], dim=1) * attention_factor
