"""Which implementation runs a checkpoint: the native decoder, or transformers' own model."""

import torch

from specframe.models.architecture import Architecture, is_native
from specframe.models.checkpoint import Checkpoint
from specframe.models.decoder import Decoder
from specframe.models.model import CausalModel


def check_supported(checkpoint: Checkpoint) -> None:
    """Raise for whatever the config alone shows that we cannot run."""
    if is_native(checkpoint.config):
        Architecture.of(checkpoint.name, checkpoint.config)
    else:
        from specframe.models.transformers_model import check_config

        check_config(checkpoint)


def load_model(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    device: torch.device,
    positions: int,
    *,
    reproducible: bool = False,
) -> CausalModel:
    if is_native(checkpoint.config):
        return Decoder(checkpoint, dtype, device, positions, reproducible)
    from specframe.models.transformers_model import TransformersModel

    return TransformersModel(checkpoint, dtype, device)
