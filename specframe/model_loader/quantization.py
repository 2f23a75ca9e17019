"""A checkpoint's `quantization_config`: the schemes that it uses, or why it cannot run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from specframe.errors import SpecframeError
from specframe.model_loader.checkpoint import Checkpoint

# A module that has one of these tensors is quantised.
INT4_TENSORS = ("weight_packed", "qweight")
MARKING_TENSORS = (*INT4_TENSORS, "weight_scale", "weight_scale_inv")
_GROUP_SIZE_MULTIPLE = 16


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """How some of a checkpoint's matrices are stored. Their tensors show which ones."""

    method: str  # fp8, compressed-tensors, gptq or awq
    bits: int  # 8 for FP8, and 4 for INT4
    group_size: int | None = None  # the inputs that share a scale, or None for all
    outputs_per_scale: int | None = 1  # or None for all
    has_zeros: bool = False
    zero_offset: int = 0  # what to add to a stored zero point


FP8_BY_BLOCK = Scheme(method="fp8", bits=8, group_size=128, outputs_per_scale=128)
_FP8_BY_CHANNEL = Scheme(method="fp8", bits=8)


class _Unsupported(Exception):
    """Its message names the feature."""


def stored_schemes(checkpoint: Checkpoint) -> list[Scheme]:
    """Those of the checkpoint's config. It raises for any that we cannot run."""
    config = _quantization_config(checkpoint)
    if not config:
        return []
    try:
        return _parse(config)
    except _Unsupported as feature:
        raise SpecframeError(
            f"the quantization_config of {checkpoint.name} uses {feature}, which is not supported; "
            "weights may be FP8 (fp8, compressed-tensors) or INT4 (compressed-tensors, gptq, awq)"
        ) from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise SpecframeError(
            f"cannot read the quantization_config of {checkpoint.name}: {cause}"
        ) from None


def check_head(checkpoint: Checkpoint) -> None:
    """Raise if a draft head is quantised in a way that we cannot run.

    Its tensors decide, since a 16-bit head may carry a copy of any target's config.
    """
    if not _quantization_config(checkpoint):
        return
    if any(name.rpartition(".")[2] in MARKING_TENSORS for name in checkpoint.tensor_shapes):
        stored_schemes(checkpoint)


def scheme_at_load(checkpoint: Checkpoint) -> Scheme | None:
    """The scheme to which 16-bit or random weights are rounded as they load, if any."""
    setting = checkpoint.quantization
    if setting is None and not checkpoint.random_weights:
        return None
    stored = stored_schemes(checkpoint)
    if setting == "fp8" and not stored:
        return _FP8_BY_CHANNEL
    names = {scheme.method for scheme in stored} | {"fp8" for x in stored if x.bits == 8}
    if setting is not None and setting not in names:
        found = f"is quantized with {stored[0].method}" if stored else "is not quantized"
        raise SpecframeError(
            f"quantization is {setting}, and {checkpoint.name} {found}; "
            "only fp8 can be applied while loading, and only to 16-bit weights"
        )
    return stored[0] if stored and checkpoint.random_weights else None


def schemes_of(checkpoint: Checkpoint) -> list[Scheme]:
    """All that the loaded model will have. It raises if the config or the setting is at fault."""
    at_load = scheme_at_load(checkpoint)
    return [at_load] if at_load else stored_schemes(checkpoint)


def _quantization_config(checkpoint: Checkpoint) -> Any:
    """From the raw config, since transformers cannot read every draft head's."""
    for config in (checkpoint.raw_config, checkpoint.raw_config.get("text_config") or {}):
        if found := config.get("quantization_config") or config.get("compression_config"):
            return found
    if (checkpoint.folder / "hf_quant_config.json").exists():
        return {"quant_method": "modelopt"}
    return None


def _parse(config: Mapping[str, Any]) -> list[Scheme]:
    method = config.get("quant_method")
    if method == "fp8":
        return [_fp8_scheme(config)]
    if method == "gptq":
        return [_gptq_scheme(config)]
    if method == "awq":
        return [_awq_scheme(config)]
    if method == "compressed-tensors":
        return _compressed_tensors_schemes(config)
    if method is None and (config.get("load_in_4bit") or config.get("load_in_8bit")):
        method = "bitsandbytes"
    algorithm = f" ({config['quant_algo']})" if config.get("quant_algo") else ""
    raise _Unsupported(f"quant_method {method!r}{algorithm}")


def _fp8_scheme(config: Mapping[str, Any]) -> Scheme:
    _require(config, "fmt", "e4m3")
    if not config.get("weight_block_size"):
        return Scheme(method="fp8", bits=8, outputs_per_scale=None)
    return _block_scheme("fp8", config["weight_block_size"])


def _gptq_scheme(config: Mapping[str, Any]) -> Scheme:
    _require(config, "bits", 4)
    layout = _require(config, _layout_key(config, "checkpoint_format"), "gptq", "gptq_v2")
    group_size = _group_size(config.get("group_size", 128))
    # A pattern that starts with "-:" only keeps its modules in 16 bits.
    for pattern, changes in (config.get("dynamic") or {}).items():
        for key in ("bits", "group_size"):
            if not pattern.startswith("-:") and changes.get(key) not in (None, config.get(key)):
                raise _Unsupported(f"{key}: {changes[key]} for some modules (dynamic)")
    # With static groups, or a single one, the order in which inputs were rounded leaves no trace.
    if config.get("desc_act") and group_size and not config.get("static_groups"):
        _refuse_activation_order("desc_act: true")
    return Scheme(
        method="gptq",
        bits=4,
        group_size=group_size,
        has_zeros=True,
        zero_offset=1 if layout == "gptq" else 0,
    )


def _awq_scheme(config: Mapping[str, Any]) -> Scheme:
    _require(config, "bits", 4)
    _require(config, _layout_key(config, "version"), "gemm", "GEMM")
    _require(config, "zero_point", True)
    group_size = _group_size(config.get("group_size", 128))
    return Scheme(method="awq", bits=4, group_size=group_size, has_zeros=True)


def _layout_key(config: Mapping[str, Any], older_key: str) -> str:
    """transformers 5 calls it `format`, and lets the older key win."""
    return older_key if config.get(older_key) else "format"


def _compressed_tensors_schemes(config: Mapping[str, Any]) -> list[Scheme]:
    if config.get("transform_config"):
        raise _Unsupported("rotations (transform_config)")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _Unsupported("sparse storage (sparsity_config)")
    return [
        _compressed_tensors_scheme(group["weights"], group.get("format") or config["format"])
        for group in (config.get("config_groups") or {}).values()
        if group.get("weights")
    ]


def _compressed_tensors_scheme(weights: Mapping[str, Any], layout: str) -> Scheme:
    method = "compressed-tensors"
    kind = f"{'FP' if weights['type'] == 'float' else 'INT'}{weights['num_bits']}"
    if kind == "FP4":
        raise _Unsupported("NVFP4" if weights.get("group_size") == 16 else "MXFP4")
    layouts = {"FP8": ("float-quantized", "naive-quantized"), "INT4": ("pack-quantized",)}
    if layout not in layouts.get(kind, ()):
        raise _Unsupported(f"{kind} weights in the format {layout!r}")
    if weights.get("actorder") in (True, "group", "dynamic"):
        _refuse_activation_order(f"actorder: {weights['actorder']}")
    if kind == "INT4":
        strategy = _require(weights, "strategy", "group", "channel")
        return Scheme(
            method=method,
            bits=4,
            group_size=_group_size(weights["group_size"]) if strategy == "group" else None,
            has_zeros=not weights.get("symmetric", True),
        )
    _require(weights, "symmetric", True)
    strategy = _require(weights, "strategy", "tensor", "channel", "block")
    if strategy == "block":
        return _block_scheme(method, weights["block_structure"])
    return Scheme(method=method, bits=8, outputs_per_scale=1 if strategy == "channel" else None)


def _block_scheme(method: str, block: list[int]) -> Scheme:
    outputs, inputs = block
    if not (isinstance(outputs, int) and outputs > 0):
        raise _Unsupported(f"blocks of {outputs!r} outputs")
    return Scheme(method=method, bits=8, group_size=_group_size(inputs), outputs_per_scale=outputs)


def _group_size(size: int) -> int | None:
    if size == -1:
        return None
    if not (isinstance(size, int) and size > 0 and size % _GROUP_SIZE_MULTIPLE == 0):
        raise _Unsupported(f"a group size of {size!r}, not a multiple of {_GROUP_SIZE_MULTIPLE}")
    return size


def _require(config: Mapping[str, Any], key: str, *supported: object) -> object:
    """The key's value. The first of `supported` is its default."""
    value = supported[0] if config.get(key) is None else config[key]
    if value not in supported:
        raise _Unsupported(f"{key}: {value}")
    return value


def _refuse_activation_order(setting: str) -> NoReturn:
    raise _Unsupported(f"activation order ({setting})")
