"""Qwen3-MoE: Qwen3's attention, with experts in place of most MLPs."""

from specframe.layers.mlp import MLP
from specframe.model_loader.model_config import is_expert_layer
from specframe.models.experts import qwen_experts
from specframe.models.llama import Qwen3Layers


class Qwen3MoeLayers(Qwen3Layers):
    default_layer_type = "sliding_attention"  # if the config has a window at all

    def mlp(self, prefix: str, index: int) -> MLP:
        config = self.config
        if not is_expert_layer(config, index):
            return super().mlp(prefix, index)
        return qwen_experts(self, prefix, renormalize=config.norm_topk_prob)
