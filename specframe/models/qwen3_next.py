"""Qwen3-Next: Qwen3.5-MoE's layers, with a recurrent layer's projections stored by key head."""

from collections.abc import Callable

import torch

from specframe.core.cache_spec import RecurrentShape
from specframe.layers.mlp import MLP
from specframe.models.experts import qwen_experts
from specframe.models.qwen3_5 import Qwen35Layers


class Qwen3NextLayers(Qwen35Layers):
    def delta_net_in_proj(
        self, prefix: str, shape: RecurrentShape
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        """The outputs are reordered and not the weights, whose rows may share quantised blocks."""
        value_heads, key_dim, value_dim = shape.state
        key_heads = self.config.linear_num_key_heads
        group = value_heads // key_heads
        qkvz_sizes = [key_dim, key_dim, group * value_dim, group * value_dim]
        outputs = {
            f"{prefix}.in_proj_qkvz": key_heads * sum(qkvz_sizes),
            f"{prefix}.in_proj_ba": 2 * value_heads,
        }
        in_proj = self.load.linear(outputs, self.hidden_size)
        columns = torch.arange(sum(outputs.values()), device=self.load.device)
        qkvz, ba = columns.split(list(outputs.values()))
        q, k, v, z = qkvz.view(key_heads, -1).split(qkvz_sizes, dim=1)
        b, a = ba.view(key_heads, -1).chunk(2, dim=1)
        order = torch.cat([part.flatten() for part in (z, q, k, v, b, a)])
        return lambda normed: in_proj(normed).index_select(1, order)

    def mlp(self, prefix: str, index: int) -> MLP:
        config = self.config
        is_sparse = config.num_experts and (index + 1) % config.decoder_sparse_step == 0
        if index in config.mlp_only_layers or not is_sparse:
            return super().mlp(prefix, index)
        return qwen_experts(
            self,
            prefix,
            renormalize=config.norm_topk_prob,
            shared_expert_size=config.shared_expert_intermediate_size,
        )
