"""The dense gated MLP."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from specframe.layers.linear import Linear

# Dense or a mixture of experts: [T, H] to [T, H].
MLP = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class GatedMLP:
    """SwiGLU."""

    gate_up_proj: Linear
    down_proj: Linear

    def __call__(self, normed: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self.gate_up_proj.gated(normed))
