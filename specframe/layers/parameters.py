"""Reading a checkpoint's tensors as the parameters of layers."""

from collections.abc import Mapping

import torch

from specframe.errors import SpecframeError
from specframe.layers.linear import Linear
from specframe.model_loader.checkpoint import Checkpoint


class ParameterLoader:
    """A missing or misshapen tensor raises, by name."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        dtype: torch.dtype,
        device: torch.device,
        reproducible: bool,
        is_draft_head: bool = False,
    ) -> None:
        self.name = checkpoint.name
        self.weights = checkpoint.open_weights()
        self.dtype = dtype
        self.device = device
        # Trainers give heads biases that a Llama config cannot describe, so their tensors decide.
        self.infers_biases = is_draft_head and not checkpoint.random_weights
        self._reproducible = reproducible

    def has(self, full_name: str) -> bool:
        return full_name in self.weights.shapes

    def tensor(self, full_name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.weights.read(full_name, shape, dtype or self.dtype, self.device)

    def linear(self, outputs: Mapping[str, int], inputs: int, *, has_bias: bool = False) -> Linear:
        """Projections of one input, given by module name and output size, as one GEMM."""
        if self.infers_biases and any(self.has(f"{name}.bias") for name in outputs):
            has_bias = True
        weights = [self.tensor(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [self.tensor(f"{name}.bias", size) for name, size in outputs.items() if has_bias]
        weight = weights[0] if len(weights) == 1 else torch.cat(weights)
        bias = torch.cat(biases) if has_bias else None
        return Linear(weight, bias, reproducible=self._reproducible)

    def experts(
        self,
        *,
        prefix: str,
        num_experts: int,
        stacked_name: str,
        outputs: Mapping[str, int],
        inputs: int,
    ) -> torch.Tensor:
        """[E, sum of `outputs`, inputs], from the tensor `stacked_name` or from each expert."""
        if self.has(f"{prefix}.{stacked_name}"):
            shape = (num_experts, sum(outputs.values()), inputs)
            return self.tensor(f"{prefix}.{stacked_name}", *shape)
        weights = [
            self.tensor(f"{prefix}.{expert}.{name}.weight", size, inputs)
            for expert in range(num_experts)
            for name, size in outputs.items()
        ]
        return torch.cat(weights).unflatten(0, (num_experts, -1))

    def lm_head(self, embedding: torch.Tensor, *, may_be_tied: bool) -> Linear:
        if may_be_tied and not self.has("lm_head.weight"):
            return Linear(embedding, reproducible=self._reproducible)
        vocab_size, hidden_size = embedding.shape
        return self.linear({"lm_head": vocab_size}, hidden_size)

    def refuse_unread(self, *prefixes: str, unused: tuple[str, ...] = ()) -> None:
        """Raise if a tensor under one of `prefixes` was never read, unless it ends as `unused`."""
        for name in sorted(self.weights.unread):
            if name.startswith(prefixes) and not name.endswith((*unused, "rotary_emb.inv_freq")):
                raise SpecframeError(
                    f"{self.name} has the tensor {name}, which its config does not call for"
                )
