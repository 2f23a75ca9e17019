"""Qwen3-Next: Qwen3.5-MoE's layers, with a recurrent layer's projections stored by key head."""

from collections.abc import Callable

import torch

from specframe.layers.mlp import MLP
from specframe.model_loader.model_config import is_expert_layer
from specframe.models.experts import qwen_experts
from specframe.models.qwen3_5 import Qwen35Layers


class Qwen3NextLayers(Qwen35Layers):
    def delta_net_in_proj(self, prefix: str) -> Callable[[torch.Tensor], torch.Tensor]:
        """The outputs are reordered and not the weights, whose rows may share quantised blocks."""
        config = self.config
        key_heads = config.linear_num_key_heads
        group = config.linear_num_value_heads // key_heads
        qkvz_sizes = 2 * [config.linear_key_head_dim] + 2 * [group * config.linear_value_head_dim]
        qkvz_rows = self.load.split(key_heads, sum(qkvz_sizes))
        ba_rows = self.load.split(key_heads, 2 * group)
        in_proj = self.load.linear(
            {f"{prefix}.in_proj_qkvz": qkvz_rows, f"{prefix}.in_proj_ba": ba_rows}, self.hidden_size
        )
        columns = torch.arange(len(qkvz_rows) + len(ba_rows), device=self.load.device)
        qkvz, ba = columns.split([len(qkvz_rows), len(ba_rows)])
        q, k, v, z = qkvz.view(-1, sum(qkvz_sizes)).split(qkvz_sizes, dim=1)
        b, a = ba.view(-1, 2 * group).chunk(2, dim=1)
        order = torch.cat([part.flatten() for part in (z, q, k, v, b, a)])
        return lambda normed: in_proj(normed).index_select(1, order)

    def mlp(self, prefix: str, index: int) -> MLP:
        config = self.config
        if not is_expert_layer(config, index):
            return super().mlp(prefix, index)
        return qwen_experts(
            self,
            prefix,
            renormalize=config.norm_topk_prob,
            shared_expert_size=config.shared_expert_intermediate_size,
        )
