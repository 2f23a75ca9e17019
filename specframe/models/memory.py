"""How much memory a model's weights need at least, from its config alone."""

import torch

from specframe.model_loader.checkpoint import Checkpoint
from specframe.model_loader.model_config import dense_mlp_size_of, num_expert_layers, num_experts_of
from specframe.model_loader.quantization import schemes_of
from specframe.models.registry import is_native


def min_weight_bytes(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> int:
    """A lower bound, so that a model that fits is never refused."""
    config = checkpoint.config
    width = config.hidden_size
    # Every token mixer has at least two matrices of about this size.
    num_linear_weights = checkpoint.num_layers * 2 * width * width
    num_expert_weights = 0
    if is_native(config):
        num_mixtures = num_expert_layers(config)
        num_dense_layers = checkpoint.num_layers - num_mixtures
        num_linear_weights += num_dense_layers * 3 * width * (dense_mlp_size_of(config) or 0)
        expert_size = getattr(config, "moe_intermediate_size", 0)
        num_expert_weights = num_mixtures * num_experts_of(config) * 3 * width * expert_size

    # The CPU's packed layout keeps a 16-bit checkpoint's width. Experts are not packed.
    is_packed = device.type == "cpu" and not checkpoint.random_weights
    linear_bits = 16 if is_packed else 8 * dtype.itemsize
    expert_bits = 8 * dtype.itemsize
    embedding_bytes = checkpoint.vocab_size * width * linear_bits // 8
    if schemes := schemes_of(checkpoint):
        linear_bits = expert_bits = min(scheme.bits for scheme in schemes)
    layer_bits = num_linear_weights * linear_bits + num_expert_weights * expert_bits
    return embedding_bytes + layer_bits // 8
