"""One decoder layer of a family that transformers runs for us, as a draft head needs it."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from specframe.errors import SpecframeError
from specframe.layers.norm import HiddenAndResidual
from specframe.layers.parameters import ParameterLoader
from specframe.models.transformers_backend.attention import (
    IMPLEMENTATION,
    AttentionSpec,
    attending,
)
from specframe.models.transformers_backend.loading import (
    experts_for,
    load_pretrained,
    random_weights_on,
)
from specframe.models.transformers_backend.tracing import trace_attention
from specframe_kernels.decoder.paged_rows import PagedRows


@dataclass(kw_only=True)
class TransformersLayer:
    """A `Layer`."""

    model: Any  # of this one layer
    specs: list[AttentionSpec]

    def __call__(
        self, states: HiddenAndResidual, rows: PagedRows, cache: torch.Tensor
    ) -> HiddenAndResidual:
        hidden, residual = states
        if residual is not None:
            hidden = hidden + residual
        with attending(rows, self.specs, [cache]):
            output = self.model(
                inputs_embeds=hidden[None],
                position_ids=rows.positions[None].long(),
                use_cache=False,
            )
        return output.last_hidden_state[0], None


def load_layer(
    load: ParameterLoader, *, prefix: str, config: Any, index: int, num_positions: int
) -> TransformersLayer:
    """The layer goes into a model of its own, which brings its RoPE and its weight conversions."""
    name = load.name
    weights = load.weights
    dtype = load.dtype
    device = load.device
    config = _one_layer_config(config, index)
    options = {"dtype": dtype, "attn_implementation": IMPLEMENTATION, **experts_for(dtype)}
    described = f"{name} (under {prefix})"
    with torch.device("meta") if weights.shapes else random_weights_on(device):
        model = transformers.AutoModel.from_config(config, **options)
    if not (hasattr(model, "layers") and hasattr(model, "norm")):
        raise SpecframeError(f"a draft layer of model_type {config.model_type!r} is not supported")
    if weights.shapes:  # else they are to be random, as they are now
        tensors = {
            key: torch.zeros(value.shape)
            for key, value in model.state_dict().items()
            if not key.startswith("layers.")
        }
        parts = tuple(f"{prefix}.{part}." for part, _ in model.layers[0].named_children())
        for key, shape in weights.shapes.items():
            if key.startswith(parts) and not key.endswith("_scale_inv"):
                # In float32, which routers keep some tensors in whatever the model's dtype.
                tensor = load.tensor(key, *shape, dtype=torch.float32).cpu()
                tensors[key.replace(prefix, "layers.0", 1)] = tensor
        model, unexpected = load_pretrained(
            described, type(model), None, config=config, state_dict=tensors, **options
        )
        weights.unread |= {key.replace("layers.0", prefix, 1) for key in unexpected}
    model.norm = torch.nn.Identity()
    model.to(device).eval().requires_grad_(False)
    sample = torch.zeros(1, 2, config.hidden_size, dtype=dtype, device=device)
    specs = trace_attention(name, model, num_positions, inputs_embeds=sample)
    return TransformersLayer(model=model, specs=specs)


def _one_layer_config(config: Any, index: int) -> Any:
    config = copy.deepcopy(config)
    for key in ("layer_types", "mlp_layer_types"):
        if kinds := getattr(config, key, None):
            setattr(config, key, [kinds[index]])
    if hasattr(config, "first_k_dense_replace"):
        # DeepSeek and GLM put experts in their draft layers, which come after all the others.
        config.first_k_dense_replace = int(config.first_k_dense_replace > config.num_hidden_layers)
    config.num_hidden_layers = 1
    config.vocab_size = 1
    config.pad_token_id = None
    return config
