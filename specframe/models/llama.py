"""The layers of Llama, from which other native families derive, and its close variants."""

import functools
from typing import Any

import torch

from specframe.core.cache_spec import CacheSpec, KVShape
from specframe.core.math_utils import cdiv
from specframe.layers.attention import Attention, KVWriter
from specframe.layers.decoder_layer import DecoderLayer, FeedForward, TokenMixer
from specframe.layers.linear import Linear
from specframe.layers.mlp import MLP, GatedMLP
from specframe.layers.norm import Norm
from specframe.layers.parameters import Outputs, ParameterLoader
from specframe.layers.rotary_embedding import build_cos_sin_cache, rotary_dim_of
from specframe.model_loader.model_config import kv_shape_of, num_expert_layers
from specframe.models.features import check_features, refuse
from specframe_kernels.decoder.rotary import QKNorm


class LlamaLayers:
    """Builds a family's layers from a transformers config and a checkpoint's tensors.

    A `prefix` is the full name of the module that is built, such as `model.layers.0.mlp`. A mixer
    and an MLP each hold one rank's share of their heads or width, and give a partial sum.
    """

    has_partial_rope = False
    has_qk_norm = False
    has_output_gates = False
    layer_types = frozenset({"full_attention", "sliding_attention"})
    default_layer_type = "full_attention"

    def __init__(self, config: Any, load: ParameterLoader, num_positions: int) -> None:
        self.config = config
        self.load = load
        self.hidden_size: int = config.hidden_size
        self.kv_shape = kv_shape_of(config)
        self._num_positions = num_positions

    @classmethod
    def check_config(cls, name: str, config: Any) -> None:
        """Raise for a feature that these layers lack. `name` is the model's."""
        if getattr(config, "is_heterogeneous", False):
            refuse(name, "per_layer_config")
        if not getattr(config, "is_causal", True):
            refuse(name, "bidirectional attention (is_causal: false)")
        check_features(name, config, layer_types=cls.layer_types)
        if config.hidden_act not in ("silu", "swish"):
            refuse(name, f"the activation {config.hidden_act!r}")
        if rotary_dim_of(config) != kv_shape_of(config).head_dim and not cls.has_partial_rope:
            refuse(name, "partial_rotary_factor")
        if getattr(config, "rope_interleaved", False):
            refuse(name, "rope_interleaved")

    @classmethod
    def split_sizes(cls, config: Any) -> dict[str, int]:
        """The sizes that the number of ranks must divide, by their keys in the config."""
        keys = ["num_attention_heads"]
        if num_expert_layers(config) < config.num_hidden_layers:
            keys.append("intermediate_size")
        if num_expert_layers(config):
            keys += ["moe_intermediate_size", "shared_expert_intermediate_size"]
        return {key: getattr(config, key) for key in keys if hasattr(config, key)}

    @classmethod
    def cache_specs(cls, config: Any, num_ranks: int = 1) -> list[CacheSpec]:
        """What each layer keeps between steps, on each rank."""
        num_heads, head_dim = kv_shape_of(config)
        return [KVShape(cdiv(num_heads, num_ranks), head_dim)] * config.num_hidden_layers

    @property
    def has_qkv_bias(self) -> bool:
        return getattr(self.config, "attention_bias", False)

    @property
    def has_output_bias(self) -> bool:
        # In a head for Qwen2 or GLM, `attention_bias` stands for the biases of q, k and v alone.
        return self.has_qkv_bias and not self.load.infers_biases

    @property
    def has_mlp_bias(self) -> bool:
        return getattr(self.config, "mlp_bias", False)

    def layer(self, prefix: str, index: int, mixer: TokenMixer) -> DecoderLayer:
        return DecoderLayer(
            input_norm=self.norm(f"{prefix}.input_layernorm"),
            mixer=self.load.summed(mixer),
            feed_forward=self.feed_forward(prefix, index),
        )

    def mixer(self, layer_prefix: str, index: int) -> TokenMixer:
        return self.attention(f"{layer_prefix}.self_attn", index, self.hidden_size)

    def feed_forward(self, layer_prefix: str, index: int) -> FeedForward:
        return FeedForward(
            norm=self.norm(f"{layer_prefix}.post_attention_layernorm"),
            mlp=self.load.summed(self.mlp(f"{layer_prefix}.mlp", index)),
        )

    def norm(self, prefix: str, width: int | None = None) -> Norm:
        weight = self.load.tensor(f"{prefix}.weight", width or self.hidden_size)
        return Norm(weight, self.config.rms_norm_eps)

    def mlp(self, prefix: str, index: int) -> MLP:
        return self.gated_mlp(prefix, self.config.intermediate_size)

    def gated_mlp(self, prefix: str, intermediate_size: int) -> GatedMLP:
        width = self.load.split(intermediate_size)
        gate_up: Outputs = {f"{prefix}.{part}_proj": width for part in ("gate", "up")}
        down: Outputs = {f"{prefix}.down_proj": self.hidden_size}
        return GatedMLP(
            gate_up_proj=self.load.linear(gate_up, self.hidden_size, has_bias=self.has_mlp_bias),
            down_proj=self.load.linear(down, width, has_bias=self.has_mlp_bias),
        )

    def attention(self, prefix: str, index: int, inputs: int) -> Attention:
        head_width = self.kv_shape.head_dim * (2 if self.has_output_gates else 1)
        queries = self.load.split(self.config.num_attention_heads, head_width)
        qkv = {f"{prefix}.q_proj": queries, **self.kv_outputs(prefix)}
        return Attention(
            qkv_proj=self.load.linear(qkv, inputs, has_bias=self.has_qkv_bias),
            o_proj=self.o_proj(prefix),
            qk_norm=self.qk_norm(prefix),
            cos_sin_cache=self.cos_sin_cache,
            sliding_window=self.sliding_window(index),
            has_gates=self.has_output_gates,
        )

    def kv_writer(self, prefix: str, inputs: int) -> KVWriter:
        return KVWriter(
            kv_proj=self.load.linear(self.kv_outputs(prefix), inputs, has_bias=self.has_qkv_bias),
            qk_norm=self.qk_norm(prefix),
            cos_sin_cache=self.cos_sin_cache,
        )

    def kv_outputs(self, prefix: str) -> Outputs:
        heads = self.load.split(*self.kv_shape)
        return {f"{prefix}.k_proj": heads, f"{prefix}.v_proj": heads}

    def o_proj(self, prefix: str) -> Linear:
        heads = self.load.split(self.config.num_attention_heads, self.kv_shape.head_dim)
        outputs: Outputs = {f"{prefix}.o_proj": self.hidden_size}
        return self.load.linear(outputs, heads, has_bias=self.has_output_bias)

    def qk_norm(self, prefix: str) -> QKNorm | None:
        if not self.has_qk_norm:
            return None
        norms = [self.norm(f"{prefix}.{part}_norm", self.kv_shape.head_dim) for part in "qk"]
        return QKNorm(torch.stack([norm.weight for norm in norms]), self.config.rms_norm_eps)

    def sliding_window(self, index: int) -> int | None:
        layer_types = getattr(self.config, "layer_types", None)
        layer_type = layer_types[index] if layer_types else self.default_layer_type
        if layer_type != "sliding_attention":
            return None
        return getattr(self.config, "sliding_window", None)

    @functools.cached_property
    def cos_sin_cache(self) -> torch.Tensor:
        rotary_dim = rotary_dim_of(self.config)
        return build_cos_sin_cache(self.config, rotary_dim, self._num_positions, self.load.device)


class MistralLayers(LlamaLayers):
    default_layer_type = "sliding_attention"
    has_qkv_bias = False
    has_mlp_bias = False


class Qwen2Layers(LlamaLayers):
    has_qkv_bias = True
    has_output_bias = False
    has_mlp_bias = False


class Qwen3Layers(LlamaLayers):
    has_qk_norm = True
