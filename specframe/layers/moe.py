"""The mixture-of-experts MLP."""

from dataclasses import dataclass

import torch

from specframe.layers.mlp import GatedMLP
from specframe_kernels.decoder.experts import apply_experts, sum_experts
from specframe_kernels.decoder.gemm import gemm
from specframe_kernels.decoder.quantized_weight import Weight
from specframe_kernels.decoder.routing import RoutingRule, route


@dataclass(frozen=True, kw_only=True)
class MixtureOfExperts:
    """It runs at fixed shapes without reading the routes on the CPU, so graphs can hold it."""

    router: torch.Tensor  # [E, H], and one more row if the shared expert has a sigmoid gate
    rule: RoutingRule
    gate_up_proj: Weight  # [E, 2 * I, H]
    down_proj: Weight  # [E, H, I]
    shared_expert: GatedMLP | None

    def __call__(self, normed: torch.Tensor) -> torch.Tensor:
        num_experts = self.rule.num_experts
        # Never cuBLAS and never 16 bits, since a rounding error here can change an expert.
        logits = gemm(normed, self.router, None, keeps_float32=True)
        routes = route(logits[:, :num_experts], self.rule)
        return sum_experts(
            apply_experts(normed, routes.experts, self.gate_up_proj, self.down_proj),
            routes,
            shared=None if self.shared_expert is None else self.shared_expert(normed),
            shared_logits=logits[:, num_experts] if len(self.router) > num_experts else None,
        )
