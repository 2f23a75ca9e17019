"""Reads a head's layout, whichever trainer wrote it. Its tensors are trusted over its config."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

from specframe import Checkpoint, KVShape, SpecframeError, Target
from specframe_eagle3.config import Eagle3Config

_AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
_REQUIRED_KEYS = ("hidden_size", "intermediate_size", "num_attention_heads")
_OPTIONAL_KEYS = (
    "num_key_value_heads",
    "head_dim",
    "hidden_act",
    "rms_norm_eps",
    "max_position_embeddings",
    "attention_bias",
    "mlp_bias",
    "rope_theta",
    "rope_scaling",
    "rope_parameters",
    "partial_rotary_factor",
    "layer_types",
    "sliding_window",
    "use_sliding_window",
    "max_window_layers",
)
# Options that change the computation, with the one value of each that we implement.
_FIXED_OPTIONS = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "eh_proj_before_attn": False,
    "return_hidden_post_norm": False,
    "parallel_draft_step": 1,
    "parallel_drafting": False,
    "kv_lora_rank": None,
}


@dataclass(frozen=True, kw_only=True)
class Layout:
    checkpoint: Checkpoint
    layer_config: Any  # a transformers config
    prefixes: tuple[str, ...]  # of the decoder blocks
    draft_vocab_size: int
    tapped_layers: tuple[int, ...]
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    norm_output: bool  # the hidden states are fed back after the final norm
    norm_before_lm_head: bool
    assumptions: tuple[str, ...]  # what had to be guessed

    @property
    def kv_shape(self) -> KVShape:
        return KVShape(self.layer_config.num_key_value_heads, self.layer_config.head_dim)


def read_layout(config: Eagle3Config, target: Target) -> Layout:
    head = target.open_head(config.model)
    raw = head.raw_config
    shapes = head.tensor_shapes
    is_speculators = "speculators_model_type" in raw
    if raw.get("speculators_model_type", "eagle3") != "eagle3":
        raise SpecframeError(f"{head.name} is a {raw['speculators_model_type']} head, not EAGLE-3")
    layer_keys = raw.get("transformer_layer_config", raw)
    options = layer_keys | raw | (raw.get("eagle_config") or {})
    for key, implemented in _FIXED_OPTIONS.items():
        if options.get(key) not in (None, implemented):
            raise SpecframeError(f"{head.name} sets {key}: {options[key]}, which is not supported")
    if "mask_hidden" in shapes:
        raise SpecframeError(
            f"{head.name} drafts in parallel (mask_hidden), which is not supported"
        )

    prefixes = _block_prefixes(head, layer_keys)
    assumptions = []
    aux_layers = config.tapped_layers or _named_aux_layers(head)
    if aux_layers is None:
        aux_layers = default_aux_layers(target.checkpoint)
        assumptions.append(f"it names no tapped layers; assuming the usual {list(aux_layers)}")
    before_residual = config.norm_before_residual
    if before_residual is None:
        before_residual = bool(options.get("norm_before_residual"))
        if is_speculators and "norm_before_residual" not in options:
            assumptions.append("it does not set norm_before_residual; assuming false")
    norm_output = bool(options.get("norm_output"))
    norm_before_lm_head = True
    if _has_specforge_norm_output(raw, prefixes):
        norm_before_lm_head = norm_output
        norm_output = False
        assumptions.append(
            "assuming that norm_output switches the norm before lm_head, as SpecForge first used "
            "it; if it has EAGLE-3.1's meaning, move it into eagle_config in the head's config"
        )

    vocab_size = target.checkpoint.vocab_size
    listed_vocab = shapes.get("lm_head.weight", shapes.get("d2t", (None,)))[0]
    layout = Layout(
        checkpoint=head,
        layer_config=_layer_config(head, layer_keys, prefixes),
        prefixes=prefixes,
        draft_vocab_size=listed_vocab or options.get("draft_vocab_size") or vocab_size,
        tapped_layers=aux_layers,
        norm_before_residual=before_residual,
        norm_before_fc=bool(options.get("norm_before_fc")) or "input_norm.weight" in shapes,
        fc_norm=bool(options.get("fc_norm")) or "fc_norm.0.weight" in shapes,
        norm_output=norm_output,
        norm_before_lm_head=norm_before_lm_head,
        assumptions=tuple(assumptions),
    )
    if cause := _find_mismatch(layout, options, target.checkpoint):
        raise SpecframeError(f"{head.name} is not a head for {target.checkpoint.name}: {cause}")
    return layout


def default_aux_layers(target: Checkpoint) -> tuple[int, ...]:
    return (2, target.num_layers // 2, target.num_layers - 3)


def _block_prefixes(head: Checkpoint, layer_keys: dict[str, Any]) -> tuple[str, ...]:
    numbered = (f"layers.{index}" for index in itertools.count())
    if head.random_weights:
        return tuple(itertools.islice(numbered, layer_keys.get("num_hidden_layers", 1)))
    present = functools.partial(_has_prefix, head)
    prefixes = (
        ("midlayer",) if present("midlayer") else tuple(itertools.takewhile(present, numbered))
    )
    if not prefixes or not present(f"{prefixes[0]}.hidden_norm"):
        raise SpecframeError(
            f"{head.name} is not an EAGLE-3 head: it has no midlayer.hidden_norm "
            "or layers.0.hidden_norm"
        )
    return prefixes


def _has_prefix(head: Checkpoint, prefix: str) -> bool:
    return any(name.startswith(f"{prefix}.") for name in head.tensor_shapes)


def _has_specforge_norm_output(raw: dict[str, Any], prefixes: tuple[str, ...]) -> bool:
    """TorchSpec exports the same layout, but marks it, and gives the key EAGLE-3.1's meaning."""
    return (
        raw.get("norm_output") is not None
        and "norm_output" not in (raw.get("eagle_config") or {})
        and "LlamaForCausalLMEagle3" in (raw.get("architectures") or ())
        and prefixes[0] == "midlayer"
        and "_torchspec_version" not in raw
    )


def _named_aux_layers(head: Checkpoint) -> tuple[int, ...] | None:
    """The layers whose inputs the head reads, if its config names them."""
    raw = head.raw_config
    nested = raw.get("eagle_config") or {}
    # An offset of 1 is for keys that name a layer by its output.
    for section, key, offset in (
        (raw, _AUX_LAYERS_KEY, 0),
        (nested, _AUX_LAYERS_KEY, 1),
        (raw | nested, "aux_hidden_states_layer_ids", 1),  # AngelSlim
    ):
        if ids := section.get(key):
            if not isinstance(ids, list) or not all(isinstance(index, int) for index in ids):
                raise SpecframeError(f"{key} of {head.name} must list layer numbers, got {ids!r}")
            return tuple(index + offset for index in ids)
    return None


def _layer_config(head: Checkpoint, layer_keys: dict[str, Any], prefixes: tuple[str, ...]) -> Any:
    from transformers import AutoConfig

    known = _REQUIRED_KEYS + _OPTIONAL_KEYS
    keys = {key: layer_keys[key] for key in known if layer_keys.get(key) is not None}
    for required in _REQUIRED_KEYS:
        if required not in keys:
            raise SpecframeError(f"the config of {head.name} lacks {required}")
    num_heads = keys.pop("num_attention_heads")
    q_shape = head.tensor_shapes.get(
        f"{prefixes[0]}.self_attn.q_proj.weight", (keys["hidden_size"],)
    )
    keys.setdefault("num_key_value_heads", num_heads)
    keys.setdefault("head_dim", q_shape[0] // num_heads)
    if "layer_types" in keys:
        keys["layer_types"] = keys["layer_types"][: len(prefixes)]
    elif keys.get("use_sliding_window") and keys.get("sliding_window"):
        keys["layer_types"] = ["sliding_attention"] * len(prefixes)
    keys["use_sliding_window"] = "sliding_attention" in keys.get("layer_types", ())
    has_qk_norm = _has_prefix(head, f"{prefixes[0]}.self_attn.q_norm")
    if head.random_weights:
        has_qk_norm = layer_keys.get("model_type") == "qwen3"
    try:
        family = "qwen3" if has_qk_norm else "llama"
        # Set afterwards, or transformers demands that the number of heads divides the width.
        config = AutoConfig.for_model(
            family, num_hidden_layers=len(prefixes), num_attention_heads=1, **keys
        )
        config.num_attention_heads = num_heads
        return config
    except Exception as error:
        cause = error.__cause__ or error
        raise SpecframeError(f"cannot read the config of {head.name}: {cause}") from None


def _find_mismatch(layout: Layout, options: dict[str, Any], target: Checkpoint) -> str | None:
    """Why the head cannot be one for `target`, if its files show it."""
    shapes = layout.checkpoint.tensor_shapes
    layers = layout.tapped_layers
    target_width = target.config.hidden_size
    aux_width = len(layers) * target_width
    fc_inputs = shapes.get("fc.weight", (aux_width,))[-1]
    if fc_inputs != aux_width:
        return (
            f"it reads {fc_inputs} tapped values, "
            f"and {len(layers)} layers of the target give {aux_width}"
        )
    vocab_size = shapes.get("t2d", (options.get("vocab_size") or target.vocab_size,))[0]
    if vocab_size != target.vocab_size:
        return f"it is for {vocab_size} ids, and the target has {target.vocab_size}"
    if not all(0 <= index <= target.num_layers for index in layers):
        return f"it taps layers {list(layers)}, and the target has {target.num_layers}"
    width = layout.layer_config.hidden_size
    if width != target_width and not {"embed_tokens.weight", "lm_head.weight"} <= shapes.keys():
        return (
            f"it borrows the target's embedding or head, but is {width} wide and not {target_width}"
        )
    return None
