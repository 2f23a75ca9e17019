"""GLM-4.5: partial RoPE, a few dense layers, and then DeepSeek-V3's experts."""

from specframe.layers.mlp import MLP
from specframe.model_loader.model_config import is_expert_layer
from specframe.models.experts import deepseek_experts
from specframe.models.llama import LlamaLayers


class Glm4MoeLayers(LlamaLayers):
    has_partial_rope = True
    has_output_bias = False

    @property
    def has_qk_norm(self) -> bool:  # type: ignore[override]
        return self.config.use_qk_norm

    def mlp(self, prefix: str, index: int) -> MLP:
        # An MTP module has experts, even if it is built like a last layer that is dense.
        if not (is_expert_layer(self.config, index) or self.load.has(f"{prefix}.gate.weight")):
            return super().mlp(prefix, index)
        return deepseek_experts(self, prefix)
