"""What a plugin is handed at start-up."""

from dataclasses import dataclass
from typing import Any

import torch

from specframe.contract.metadata import SpecMetadata
from specframe.contract.resources import ResourceManager
from specframe.core.cache_spec import CacheSpec
from specframe.core.mapping import ONE_RANK, Mapping
from specframe.model_loader.checkpoint import Checkpoint
from specframe.model_loader.quantization import check_head
from specframe.models.base import CausalModel
from specframe.models.layer_loader import LayerLoader
from specframe.models.registry import cache_specs_of, check_supported, load_model


@dataclass(frozen=True, kw_only=True)
class Target:
    """The model to speed up, as it is known before its weights load."""

    checkpoint: Checkpoint
    device: torch.device
    dtype: torch.dtype
    max_model_len: int
    num_slots: int  # the length of a tensor indexed by slot; the last slot pads batches
    reproducible: bool = False  # a row's result must not depend on the other rows
    mapping: Mapping = ONE_RANK  # the target is split among ranks; each has its own drafters

    def open_head(self, name: str) -> Checkpoint:
        """A draft head's files. Its weights are random if the target's are."""
        checkpoint = self._open(name)
        check_head(checkpoint)
        return checkpoint

    def open_model(self, name: str) -> Checkpoint:
        """Another causal model's files, for `DraftContext.load_model`. Raises if it cannot run."""
        checkpoint = self._open(name)
        check_supported(checkpoint)
        return checkpoint

    @staticmethod
    def cache_specs_of(checkpoint: Checkpoint) -> tuple[CacheSpec, ...]:
        """The `SpecMetadata.kv_shapes` of such a model, with any recurrent layers among them."""
        return cache_specs_of(checkpoint.config)

    def _open(self, name: str) -> Checkpoint:
        own = self.checkpoint
        return Checkpoint(
            name, random_weights=own.random_weights, trust_remote_code=own.trust_remote_code
        )


@dataclass(frozen=True, kw_only=True)
class DraftContext:
    target: Target
    model: CausalModel  # the target, for its `embed` and `logits`
    metadata: SpecMetadata
    resource_manager: ResourceManager
    tokens: torch.Tensor  # [num_slots, positions] int32, read-only: each prompt and output
    lengths: torch.Tensor  # [num_slots] int32, read-only: how many of `tokens` are real
    # The drafter's paged KV, a tensor for each of its layers. The engine fills this list once the
    # drafter is built, when it knows how much memory is left.
    kv_layers: list[torch.Tensor]

    def load_model(self, checkpoint: Checkpoint) -> CausalModel:
        """Another causal model, in the target's dtype and on its device."""
        return load_model(checkpoint, self.target.dtype, self.target.device, self.tokens.shape[1])

    def layer_loader(self, checkpoint: Checkpoint, config: Any = None) -> LayerLoader:
        """Builds a head's layers, sized by a transformers `config`: by default the target's."""
        target = self.target
        config = config or target.checkpoint.config
        return LayerLoader(checkpoint, config, target.dtype, target.device, self.tokens.shape[1])
