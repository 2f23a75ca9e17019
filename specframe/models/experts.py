"""Builds the mixture-of-experts MLPs that several families share."""

from typing import Any

import torch

from specframe.errors import SpecframeError
from specframe.layers.mlp import MLP, GatedMLP
from specframe.layers.moe import MixtureOfExperts
from specframe.models.llama import LlamaLayers
from specframe_kernels.decoder.routing import RoutingRule


def qwen_experts(
    family: LlamaLayers, prefix: str, *, renormalize: bool, shared_expert_size: int | None = None
) -> MLP:
    """Softmax top-k routing. With a size, a shared expert is added under a sigmoid gate."""
    config = family.config
    rule = RoutingRule(
        num_experts=config.num_experts, top_k=config.num_experts_per_tok, renormalize=renormalize
    )
    router = family.load.tensor(f"{prefix}.gate.weight", rule.num_experts, family.hidden_size)
    shared_expert = None
    if shared_expert_size:
        shared_expert = family.gated_mlp(f"{prefix}.shared_expert", shared_expert_size)
        gate = family.load.tensor(f"{prefix}.shared_expert_gate.weight", 1, family.hidden_size)
        router = torch.cat([router, gate])
    return _mixture(family, prefix, router=router, rule=rule, shared_expert=shared_expert)


def deepseek_experts(family: LlamaLayers, prefix: str) -> MLP:
    """DeepSeek-V3's routing, by sigmoid scores within the best groups, and shared experts."""
    config = family.config
    num_experts = config.n_routed_experts
    rule = RoutingRule(
        num_experts=num_experts,
        top_k=config.num_experts_per_tok,
        renormalize=config.norm_topk_prob,
        correction_bias=family.load.tensor(
            f"{prefix}.gate.e_score_correction_bias", num_experts, dtype=torch.float32
        ),
        num_groups=config.n_group,
        top_groups=config.topk_group,
        scaling_factor=float(config.routed_scaling_factor),
    )
    router = family.load.tensor(f"{prefix}.gate.weight", num_experts, family.hidden_size)
    shared_expert = None
    if shared_size := config.n_shared_experts * config.moe_intermediate_size:
        shared_expert = family.gated_mlp(f"{prefix}.shared_experts", shared_size)
    return _mixture(family, prefix, router=router, rule=rule, shared_expert=shared_expert)


def _mixture(
    family: LlamaLayers,
    prefix: str,
    *,
    router: torch.Tensor,
    rule: RoutingRule,
    shared_expert: GatedMLP | None,
) -> MixtureOfExperts:
    _check_rule(family.load.name, rule)
    size = family.load.split(family.config.moe_intermediate_size)  # each rank has every expert
    stack: dict[str, Any] = {"prefix": f"{prefix}.experts", "num_experts": rule.num_experts}
    return MixtureOfExperts(
        router=router,
        rule=rule,
        gate_up_proj=family.load.experts(
            **stack,
            stacked_name="gate_up_proj",
            outputs={"gate_proj": size, "up_proj": size},
            inputs=family.hidden_size,
        ),
        down_proj=family.load.experts(
            **stack,
            stacked_name="down_proj",
            outputs={"down_proj": family.hidden_size},
            inputs=size,
        ),
        shared_expert=shared_expert,
    )


def _check_rule(name: str, rule: RoutingRule) -> None:
    if not 1 <= rule.top_groups <= rule.num_groups or rule.num_experts % rule.num_groups:
        raise SpecframeError(
            f"{name} cannot choose topk_group {rule.top_groups} of n_group {rule.num_groups} "
            f"equal groups of its {rule.num_experts} experts"
        )
    num_eligible = rule.num_experts // rule.num_groups * rule.top_groups
    if not 1 <= rule.top_k <= num_eligible:
        raise SpecframeError(
            f"num_experts_per_tok of {name} is {rule.top_k}, and must be from 1 to {num_eligible}"
        )
