"""The model registry: which layers run a checkpoint.

To add a native family, subclass `LlamaLayers` in a file of this package and list it below.
Any other `model_type` runs on the transformers backend.
"""

from typing import Any

import torch

from specframe.core.cache_spec import CacheSpec
from specframe.core.mapping import ONE_RANK, Mapping
from specframe.errors import SpecframeError
from specframe.layers.parameters import ParameterLoader
from specframe.logs import log
from specframe.model_loader.checkpoint import Checkpoint
from specframe.model_loader.model_config import kv_shape_of
from specframe.model_loader.quantization import schemes_of
from specframe.models.base import CausalModel
from specframe.models.glm4_moe import Glm4MoeLayers
from specframe.models.llama import LlamaLayers, MistralLayers, Qwen2Layers, Qwen3Layers
from specframe.models.native import NativeModel
from specframe.models.qwen3_5 import Qwen35Layers, Qwen35MoeLayers
from specframe.models.qwen3_moe import Qwen3MoeLayers
from specframe.models.qwen3_next import Qwen3NextLayers

NATIVE_FAMILIES: dict[str, type[LlamaLayers]] = {
    "glm4_moe": Glm4MoeLayers,
    "llama": LlamaLayers,
    "mistral": MistralLayers,
    "qwen2": Qwen2Layers,
    "qwen3": Qwen3Layers,
    "qwen3_5_moe_text": Qwen35MoeLayers,
    "qwen3_5_text": Qwen35Layers,
    "qwen3_moe": Qwen3MoeLayers,
    "qwen3_next": Qwen3NextLayers,
}


def is_native(config: Any) -> bool:
    return config.model_type in NATIVE_FAMILIES


def cache_specs_of(config: Any) -> tuple[CacheSpec, ...]:
    """What each layer keeps between steps, as far as the config tells."""
    if is_native(config):
        return tuple(NATIVE_FAMILIES[config.model_type].cache_specs(config))
    if getattr(config, "is_heterogeneous", False):
        return tuple(map(kv_shape_of, config.per_layer_config))
    return (kv_shape_of(config),) * config.num_hidden_layers


def check_supported(checkpoint: Checkpoint) -> None:
    """Raise if the config shows that the model cannot run. No weights are read."""
    config = checkpoint.config
    is_quantized = schemes_of(checkpoint) or getattr(config, "quantization_config", None)
    if is_native(config):
        NATIVE_FAMILIES[config.model_type].check_config(checkpoint.name, config)
        return
    if is_quantized:
        raise SpecframeError(
            f"quantized weights are not supported for {checkpoint.name}, whose model_type "
            f"{config.model_type!r} runs on transformers; they are for {', '.join(NATIVE_FAMILIES)}"
        )
    from specframe.models.transformers_backend.model import TransformersModel

    TransformersModel.check_config(checkpoint)


def check_splits(checkpoint: Checkpoint, num_ranks: int) -> None:
    """Raise if the model cannot be shared by `num_ranks`. No weights are read."""
    if num_ranks == 1:
        return
    config = checkpoint.config
    setting = f"tensor_parallel_size {num_ranks}"
    if not is_native(config):
        raise SpecframeError(
            f"{setting} needs a native family, and the model_type {config.model_type!r} of "
            f"{checkpoint.name} runs on the transformers backend"
        )
    for key, size in NATIVE_FAMILIES[config.model_type].split_sizes(config).items():
        if size % num_ranks:
            raise SpecframeError(
                f"{setting} does not divide {key} of {checkpoint.name}, which is {size}"
            )
    num_kv_heads = checkpoint.kv_shape.num_heads
    if num_kv_heads % num_ranks and num_ranks % num_kv_heads:
        raise SpecframeError(
            f"{setting} must divide num_key_value_heads of {checkpoint.name}, which is "
            f"{num_kv_heads}, or be a multiple of it"
        )


def load_model(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    device: torch.device,
    num_positions: int,
    *,
    reproducible: bool = False,
    mapping: Mapping = ONE_RANK,
) -> CausalModel:
    """No row's position may reach `num_positions`."""
    _warn_of_unused_layers(checkpoint)
    config = checkpoint.config
    if is_native(config):
        family = NATIVE_FAMILIES[config.model_type]
        family.check_config(checkpoint.name, config)
        load = ParameterLoader(
            checkpoint, dtype=dtype, device=device, reproducible=reproducible, mapping=mapping
        )
        model = NativeModel(family(config, load, num_positions))
        if schemes := schemes_of(checkpoint):
            log.info(
                "the weights are quantized; activations and the KV cache are not",
                model=checkpoint.name,
                method=schemes[0].method,
                linear_gib=round(load.linear_bytes / 2**30, 2),
            )
        return model
    from specframe.models.transformers_backend.model import TransformersModel

    return TransformersModel(checkpoint, dtype=dtype, device=device)


def _warn_of_unused_layers(checkpoint: Checkpoint) -> None:
    """MTP modules are stored as further layers. Any beyond those point to a wrong config."""
    expected = checkpoint.num_layers + (checkpoint.raw_config.get("num_nextn_predict_layers") or 0)
    if any(name.startswith(f"model.layers.{expected}.") for name in checkpoint.tensor_shapes):
        log.warning(
            "the weights hold more layers than the config calls for, and those are not run",
            model=checkpoint.name,
            num_hidden_layers=checkpoint.num_layers,
        )
