"""Qwen3.5: Gated DeltaNet layers, with gated attention in every fourth."""

from collections.abc import Callable
from typing import Any

import torch

from specframe.core.cache_spec import CacheSpec, RecurrentShape
from specframe.layers.decoder_layer import TokenMixer
from specframe.layers.delta_net import GatedDeltaNet
from specframe.layers.mlp import MLP
from specframe.layers.norm import Norm
from specframe.layers.parameters import Outputs
from specframe.layers.recurrent_cache import state_dtype
from specframe.model_loader.shards import Axis, Shard, concat_shards
from specframe.models.experts import qwen_experts
from specframe.models.features import refuse
from specframe.models.llama import LlamaLayers
from specframe_kernels.delta_net.operands import DeltaNetWeights

_RECURRENT = "linear_attention"


class Qwen35Layers(LlamaLayers):
    has_partial_rope = True
    has_qk_norm = True
    has_output_gates = True
    layer_types = frozenset({"full_attention", _RECURRENT})

    @classmethod
    def check_config(cls, name: str, config: Any) -> None:
        super().check_config(name, config)
        gate_type = getattr(config, "output_gate_type", None)
        if gate_type not in (None, "silu", "swish"):
            refuse(name, f"output_gate_type {gate_type!r}")
        if config.linear_num_value_heads % config.linear_num_key_heads:
            refuse(name, "linear_num_value_heads that linear_num_key_heads does not divide")

    @classmethod
    def split_sizes(cls, config: Any) -> dict[str, int]:
        return super().split_sizes(config) | {"linear_num_key_heads": config.linear_num_key_heads}

    @classmethod
    def cache_specs(cls, config: Any, num_ranks: int = 1) -> list[CacheSpec]:
        layers = zip(config.layer_types, super().cache_specs(config, num_ranks), strict=True)
        recurrent = _recurrent_shape(config, num_ranks)
        return [recurrent if kind == _RECURRENT else kv_shape for kind, kv_shape in layers]

    def norm(self, prefix: str, width: int | None = None) -> Norm:
        """The stored weight is the gain less 1. Their sum would lose most of it in 16 bits."""
        stored = self._wide_tensor(f"{prefix}.weight", width or self.hidden_size)
        return Norm(1 + stored, self.config.rms_norm_eps)

    def mixer(self, layer_prefix: str, index: int) -> TokenMixer:
        if self.config.layer_types[index] != _RECURRENT:
            return super().mixer(layer_prefix, index)
        prefix = f"{layer_prefix}.linear_attn"
        config = self.config
        shape = _recurrent_shape(config, self.load.mapping.size)
        heads = self.load.split(config.linear_num_value_heads)
        conv = self.load.tensor(f"{prefix}.conv1d.weight", self._channels, 1, shape.history + 1)
        return GatedDeltaNet(
            in_proj=self.delta_net_in_proj(prefix),
            weights=DeltaNetWeights(
                conv=conv.squeeze(1).T.contiguous(),
                decay_rate=self._wide_tensor(f"{prefix}.A_log", heads).exp(),
                decay_bias=self._wide_tensor(f"{prefix}.dt_bias", heads),
            ),
            norm_weight=self.load.tensor(f"{prefix}.norm.weight", config.linear_value_head_dim),
            norm_eps=config.rms_norm_eps,
            out_proj=self.load.linear({f"{prefix}.out_proj": self.hidden_size}, self._values),
            shape=shape,
        )

    def delta_net_in_proj(self, prefix: str) -> Callable[[torch.Tensor], torch.Tensor]:
        heads = self.load.split(self.config.linear_num_value_heads)
        outputs: Outputs = {
            f"{prefix}.in_proj_z": self._values,
            f"{prefix}.in_proj_qkv": self._channels,
            f"{prefix}.in_proj_b": heads,
            f"{prefix}.in_proj_a": heads,
        }
        return self.load.linear(outputs, self.hidden_size)

    @property
    def _values(self) -> Shard:
        config = self.config
        return self.load.split(config.linear_num_value_heads, config.linear_value_head_dim)

    @property
    def _channels(self) -> Shard:
        """[q | k | v], on which the convolution runs."""
        keys = self.load.split(self.config.linear_num_key_heads, self.config.linear_key_head_dim)
        return concat_shards(keys, keys, self._values)

    def _wide_tensor(self, name: str, size: Axis) -> torch.Tensor:
        return self.load.tensor(name, size, dtype=state_dtype(self.load.dtype))


class Qwen35MoeLayers(Qwen35Layers):
    def mlp(self, prefix: str, index: int) -> MLP:
        shared_size = self.config.shared_expert_intermediate_size
        return qwen_experts(self, prefix, renormalize=True, shared_expert_size=shared_size)


def _recurrent_shape(config: Any, num_ranks: int) -> RecurrentShape:
    heads = config.linear_num_value_heads // num_ranks
    key_size = config.linear_num_key_heads // num_ranks * config.linear_key_head_dim
    return RecurrentShape(
        state=(heads, config.linear_key_head_dim, config.linear_value_head_dim),
        input_size=2 * key_size + heads * (config.linear_value_head_dim + 2),
        history=config.linear_conv_kernel_dim - 1,
    )
