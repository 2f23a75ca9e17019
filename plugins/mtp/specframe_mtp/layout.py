"""Where a checkpoint keeps its MTP modules, and under what names."""

import itertools
from dataclasses import dataclass

from specframe import Checkpoint, SpecframeError, Target
from specframe_mtp.config import MtpConfig


@dataclass(frozen=True, kw_only=True)
class Naming:
    """One family's tensor names."""

    prefix: str  # of module `index`, which is layer `after_target` if counted on from the target
    layer: str = ""  # what follows the prefix in the names of the module's decoder layer
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str
    hidden_first: bool  # the projection's input is [hidden states, embedding]


DEEPSEEK = Naming(  # and GLM-4.5
    prefix="model.layers.{after_target}",
    embedding_norm="enorm",
    hidden_norm="hnorm",
    projection="eh_proj",
    final_norm="shared_head.norm",
    hidden_first=False,
)
MIMO = Naming(
    prefix="model.mtp_layers.{index}",
    embedding_norm="token_layernorm",
    hidden_norm="hidden_layernorm",
    projection="input_proj",
    final_norm="final_layernorm",
    hidden_first=True,
)
QWEN = Naming(  # Qwen3.5 and Qwen3-Next, which have one module
    prefix="mtp",
    layer=".layers.0",
    embedding_norm="pre_fc_norm_embedding",
    hidden_norm="pre_fc_norm_hidden",
    projection="fc",
    final_norm="norm",
    hidden_first=False,
)
_NAMINGS = (DEEPSEEK, MIMO, QWEN)


@dataclass(frozen=True, kw_only=True)
class Layout:
    checkpoint: Checkpoint
    sized_by: Checkpoint  # whose config describes the decoder layer
    naming: Naming
    prefixes: tuple[str, ...]  # of all its modules
    num_kv_layers: int  # one for each draft if vanilla, else 1
    is_vanilla: bool


def read_layout(config: MtpConfig, target: Target) -> Layout:
    checkpoint = target.open_head(config.model) if config.model else target.checkpoint
    depth = target.checkpoint.num_layers
    for naming in _NAMINGS:
        if prefixes := _module_prefixes(checkpoint, naming, depth):
            break
    else:
        looked_for = " or ".join(
            f"{each.prefix.format(index=0, after_target=depth)}.{each.projection}.weight"
            for each in _NAMINGS
        )
        advice = (
            f"is it a head for {target.checkpoint.name}?" if config.model else "name one as `model`"
        )
        raise SpecframeError(f"{checkpoint.name} has no MTP head: it lacks {looked_for}; {advice}")
    for key in ("hidden_size", "vocab_size"):
        expected = getattr(target.checkpoint.config, key)
        if checkpoint.raw_config.get(key, expected) != expected:
            raise SpecframeError(
                f"{checkpoint.name} is not a head for {target.checkpoint.name}: "
                f"its {key} is {checkpoint.raw_config[key]}, and the target's is {expected}"
            )
    is_vanilla = config.use_mtp_vanilla or len(prefixes) > 1
    # A separate Llama head can serve a target of any family. Any other is of the target's family.
    is_llama = checkpoint.raw_config.get("model_type") == "llama"
    return Layout(
        checkpoint=checkpoint,
        sized_by=checkpoint if is_llama else target.checkpoint,
        naming=naming,
        prefixes=prefixes,
        num_kv_layers=config.num_speculative_tokens if is_vanilla else 1,
        is_vanilla=is_vanilla,
    )


def _module_prefixes(checkpoint: Checkpoint, naming: Naming, depth: int) -> tuple[str, ...]:
    indices = range(1) if naming is QWEN else itertools.count()
    prefixes = (naming.prefix.format(index=k, after_target=depth + k) for k in indices)
    if checkpoint.random_weights:
        count = checkpoint.raw_config.get("num_nextn_predict_layers") or 1
        return tuple(itertools.islice(prefixes, count))

    def is_present(prefix: str) -> bool:
        module = f"{prefix}.{naming.projection}."  # in INT4 it has no tensor named `weight`
        return any(name.startswith(module) for name in checkpoint.tensor_shapes)

    return tuple(itertools.takewhile(is_present, prefixes))
