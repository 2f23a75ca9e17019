"""Gated DeltaNet: a token mixer with a state of fixed size in place of a KV cache."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from specframe.core.cache_spec import RecurrentShape
from specframe.layers.linear import Linear
from specframe.layers.recurrent_cache import split_entries
from specframe_kernels.decoder.paged_rows import PagedRows
from specframe_kernels.delta_net.gated_norm import gated_rms_norm
from specframe_kernels.delta_net.operands import DeltaNetWeights
from specframe_kernels.delta_net.recurrence import delta_net


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet:
    in_proj: Callable[[torch.Tensor], torch.Tensor]  # to [T, z | q | k | v | b | a]
    weights: DeltaNetWeights
    norm_weight: torch.Tensor  # [value dim]
    norm_eps: float
    out_proj: Linear
    shape: RecurrentShape

    def __call__(self, normed: torch.Tensor, rows: PagedRows, cache: torch.Tensor) -> torch.Tensor:
        gates, inputs = self.in_proj(normed).tensor_split([-self.shape.input_size], dim=1)
        entries = split_entries(cache, self.shape, normed.dtype)
        mixed = delta_net(inputs, rows, entries, self.weights)
        return self.out_proj(gated_rms_norm(mixed, gates, self.norm_weight, self.norm_eps))
