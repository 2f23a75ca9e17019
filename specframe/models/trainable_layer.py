"""A Llama layer for training draft heads, which can be unrolled over several draft steps."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from specframe.layers.rotary_embedding import build_cos_sin_cache
from specframe.model_loader.model_config import dense_mlp_size_of, kv_shape_of

Past = list[tuple[torch.Tensor, torch.Tensor]]  # each step's keys and values

_FAMILIES_WITH_LLAMA_ROPE = {"llama", "mistral", "qwen2", "qwen3"}
# Not cuDNN, which plans anew for every sequence length.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class UnrolledLayer(nn.Module):
    """A decoder layer without its input norm, under the tensor names that `LayerLoader` reads."""

    def __init__(self, config: Any, inputs: int) -> None:
        super().__init__()
        width = config.hidden_size
        inner = config.intermediate_size
        q_size = config.num_attention_heads * config.head_dim
        kv_size = config.num_key_value_heads * config.head_dim
        self._config = config
        self.self_attn = _projections(
            q=(inputs, q_size), k=(inputs, kv_size), v=(inputs, kv_size), o=(q_size, width)
        )
        self.mlp = _projections(gate=(width, inner), up=(width, inner), down=(inner, width))
        self.post_attention_layernorm = nn.RMSNorm(width, config.rms_norm_eps)

    @staticmethod
    def config_like(target: Any) -> Any:
        """A one-layer Llama config with the sizes of a target of any family."""
        from transformers import LlamaConfig

        width = target.hidden_size
        num_heads = target.num_attention_heads
        num_kv_heads, head_dim = kv_shape_of(target)
        if width % num_heads:  # which Llama's config does not allow
            num_heads = next(n for n in range(num_heads, 0, -1) if width % n == 0)
            num_kv_heads = num_heads
        has_llama_rope = target.model_type in _FAMILIES_WITH_LLAMA_ROPE
        return LlamaConfig(
            vocab_size=target.vocab_size,
            hidden_size=width,
            intermediate_size=dense_mlp_size_of(target) or 3 * width,
            num_hidden_layers=1,
            num_attention_heads=num_heads,
            num_key_value_heads=num_kv_heads,
            head_dim=head_dim,
            rms_norm_eps=getattr(target, "rms_norm_eps", 1e-6),
            max_position_embeddings=target.max_position_embeddings,
            rope_parameters=dict(target.rope_parameters) if has_llama_rope else None,
        )

    def forward(self, normed: torch.Tensor, residual: torch.Tensor, past: Past) -> torch.Tensor:
        """One step over [B, T, inputs]. `past` starts empty, and gains this step's keys and values.

        Row t of step s sits at position t + s. It sees step 0 up to row t, and its own row of the
        later steps, which is what the drafter's KV cache holds at that draft.
        """
        config = self._config
        length = normed.shape[1]
        step = len(past)
        cos_sin = build_cos_sin_cache(config, config.head_dim, length + step, normed.device)[step:]
        group_size = config.num_attention_heads // config.num_key_value_heads
        query = _apply_rope(self._heads("q_proj", normed), cos_sin)
        key = _apply_rope(self._heads("k_proj", normed), cos_sin)
        value = self._heads("v_proj", normed)
        past.append((key.repeat_interleave(group_size, 1), value.repeat_interleave(group_size, 1)))
        keys = torch.cat([key for key, _ in past], dim=2)
        values = torch.cat([value for _, value in past], dim=2)
        rows = torch.arange(length, device=normed.device)
        mask = torch.cat([rows <= rows[:, None]] + [rows == rows[:, None]] * step, dim=1)
        with sdpa_kernel(_SDPA_BACKENDS):
            attended = F.scaled_dot_product_attention(query, keys, values, mask)
        residual = residual + self.self_attn["o_proj"](attended.transpose(1, 2).flatten(2))
        normed = self.post_attention_layernorm(residual)
        gated = F.silu(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed)
        return residual + self.mlp["down_proj"](gated)

    def _heads(self, projection: str, normed: torch.Tensor) -> torch.Tensor:
        """[B, T, inputs] to [B, heads, T, head_dim]."""
        projected = self.self_attn[projection](normed)
        return projected.unflatten(-1, (-1, self._config.head_dim)).transpose(1, 2)


def _projections(**sizes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict(
        {f"{name}_proj": nn.Linear(*size, bias=False) for name, size in sizes.items()}
    )


def _apply_rope(heads: torch.Tensor, cos_sin: torch.Tensor) -> torch.Tensor:
    cos, sin = cos_sin.unbind(1)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)
