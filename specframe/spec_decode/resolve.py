"""Resolving `speculative_config` to plugins and their checked configs, before any weights load."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from specframe.bundled import canonical_mode, mode_named_by, mode_of_checkpoint
from specframe.config.other_engines import explain_foreign_key
from specframe.config.settings import LayeredBlock, LoadedSettings
from specframe.config.speculative import MAX_DRAFTS, ModelName, SpeculativeConfig
from specframe.contract.context import Target
from specframe.contract.drafter import Drafter, TokenDrafter
from specframe.contract.metadata import SpecMetadata
from specframe.errors import SpecframeError, nearest, unknown_name
from specframe.logs import log
from specframe.model_loader.checkpoint import Checkpoint
from specframe.registry.discovery import find_plugin
from specframe.registry.plugin import Plugin
from specframe.registry.user_provided import USER_PROVIDED, UserProvidedPlugin

UserDrafter = TokenDrafter | type[Drafter] | None

_RULE_KEYS = ("acceptance", "threshold_single", "threshold_acc")
_TREE_KEYS = ("max_total_draft_tokens", "tree_width")


class _ConfigWithModel(SpeculativeConfig):
    model: ModelName


@dataclass(frozen=True)
class ResolvedMode:
    """One entry of the cascade."""

    name: str  # the mode's name, with a number if an earlier entry has the same mode
    plugin: Plugin
    config: SpeculativeConfig

    def needs(self, target: Target) -> tuple[SpecMetadata, int]:
        """The mode's metadata, and how many KV layers it wants."""
        plugin = self.plugin
        arguments = {"config": self.config, "target": target}
        metadata = plugin.call_hook("get_spec_metadata", SpecMetadata, **arguments)
        num_drafts = min(
            metadata.num_speculative_tokens,
            self.config.num_speculative_tokens,
            self.config.max_total_draft_tokens or MAX_DRAFTS,
        )
        metadata = replace(metadata, num_speculative_tokens=num_drafts)
        num_layers = plugin.call_hook("get_num_spec_layers", int, **arguments, metadata=metadata)
        num_shapes = len(metadata.kv_shapes)
        num_target_layers = target.checkpoint.num_layers
        if num_shapes not in (0, num_layers):
            problem = f"{num_shapes} KV shapes for {num_layers} layers"
        elif num_drafts < 1:
            problem = f"{num_drafts} drafts"
        elif not 0 <= metadata.num_lookahead_tokens <= MAX_DRAFTS:
            problem = f"{metadata.num_lookahead_tokens} lookahead tokens; the most is {MAX_DRAFTS}"
        elif any(not 0 <= layer <= num_target_layers for layer in metadata.tapped_layers):
            problem = f"taps {metadata.tapped_layers} on a target of {num_target_layers} layers"
        else:
            return metadata, num_layers
        raise SpecframeError(f"{plugin.distribution} asks for {problem}")


def resolve_cascade(settings: LoadedSettings, drafter: UserDrafter) -> list[ResolvedMode]:
    """The plugin and config of each entry of `speculative_config`. Empty for plain decoding."""
    entries = settings.speculative
    if drafter is not None and not entries:
        entries = [LayeredBlock([], prefix="speculative_config.")]
    cascade: list[ResolvedMode] = []
    for entry in entries:
        plugin = _find_plugin(entry, drafter)
        mode = plugin.mode
        values = entry.values(mode.config_class)
        has_model = "model" in mode.config_class.model_fields
        if not has_model and canonical_mode(str(values.get("model"))) == mode.name:
            del values["model"]  # vLLM takes such a mode's name as its model
        if cascade:
            values |= _inherited_values(cascade[0].config, entry, values)
        config = entry.validate(mode.config_class, values | {"method": mode.name})
        num_earlier = sum(each.plugin.mode.name == mode.name for each in cascade)
        name = f"{mode.name}.{num_earlier + 1}" if num_earlier else mode.name
        cascade.append(ResolvedMode(name=name, plugin=plugin, config=config))
    if drafter is not None and all(each.name != USER_PROVIDED.name for each in cascade):
        raise SpecframeError(
            f"give either drafter=... or the method {cascade[0].name!r}, not both; "
            f"in a cascade, give the drafter an entry with the method {USER_PROVIDED.name!r}"
        )
    if lossy := next((each for each in cascade if each.config.is_lossy), None):
        log.warning(
            "acceptance is lossy: output no longer follows the target's distribution",
            mode=lossy.name,
        )
    return cascade


def without_trees(cascade: Sequence[ResolvedMode], *, reason: str) -> Sequence[ResolvedMode]:
    if not (cascade and cascade[0].config.max_total_draft_tokens):
        return cascade
    log.warning(f"drafts are chains, despite max_total_draft_tokens: {reason}")
    no_trees = dict.fromkeys(_TREE_KEYS)
    return [replace(mode, config=mode.config.model_copy(update=no_trees)) for mode in cascade]


def _find_plugin(entry: LayeredBlock, drafter: UserDrafter) -> Plugin:
    method = entry.values(SpeculativeConfig).get("method")
    is_user_provided = method is None or canonical_mode(str(method)) == USER_PROVIDED.name
    if drafter is not None and is_user_provided:
        return Plugin(UserProvidedPlugin(drafter), "LLM(drafter=...)")
    if method is None:
        method = _infer_method(entry)
        log.info("the method follows from the draft model", method=method)
    try:
        return find_plugin(str(method))
    except SpecframeError as error:
        raise SpecframeError(f"{entry.locate('method')}{error}") from None


def _infer_method(entry: LayeredBlock) -> str:
    """The method of an entry that gives only `model`, from its name or else its config.json."""
    keys = entry.values(_ConfigWithModel)
    advice = "`specframe modes` lists the choices"
    if "method" in keys:
        raise SpecframeError(f"{entry.locate('method')}{entry.prefix}method is empty; {advice}")
    for key in keys:
        if nearest(key, ["method"], similarity=0.8):
            cause = unknown_name("key", key, ["method"], entry.prefix)
            raise SpecframeError(entry.locate(key) + cause)
    required = f"{entry.prefix}method is required"
    if keys.get("model") is None:
        for key in keys:
            if foreign := explain_foreign_key(key, entry.prefix):
                raise SpecframeError(entry.locate(key) + foreign)
        raise SpecframeError(f"{entry.locate(next(iter(keys), ''))}{required}; {advice}")
    model = str(keys["model"])
    try:
        return mode_named_by(model) or mode_of_checkpoint(Checkpoint(model).raw_config)
    except SpecframeError as error:
        place = entry.locate("model", _ConfigWithModel)
        raise SpecframeError(f"{place}{required}, or a model to infer it from: {error}") from None


def _inherited_values(
    first: SpeculativeConfig, entry: LayeredBlock, values: dict[str, Any]
) -> dict[str, Any]:
    """The common keys that a later entry takes from the first. It may draft fewer tokens."""
    inherited = first.model_dump(include=set(SpeculativeConfig.model_fields))
    stated = {key: value for key, value in values.items() if key in inherited}
    if first.max_total_draft_tokens is None:
        for key in _TREE_KEYS:
            if stated.get(key) is not None:
                raise SpecframeError(
                    f"{entry.locate(key, SpeculativeConfig)}{entry.prefix}{key} needs "
                    "max_total_draft_tokens in the first entry, since the entries share one tree"
                )
    own = entry.validate(SpeculativeConfig, inherited | stated)
    for key in _RULE_KEYS:
        if getattr(own, key) != inherited[key]:
            raise SpecframeError(
                f"the cascade has conflicting samplers: {entry.prefix}{key} is "
                f"{getattr(own, key)}, and the first entry's is {inherited[key]}"
            )
    num_drafts = min(own.num_speculative_tokens, first.num_speculative_tokens)
    inherited["num_speculative_tokens"] = num_drafts
    inherited["tree_width"] = own.tree_width
    if first.max_total_draft_tokens and own.max_total_draft_tokens:
        num_nodes = min(own.max_total_draft_tokens, first.max_total_draft_tokens)
        inherited["max_total_draft_tokens"] = num_nodes
    for key in ("num_speculative_tokens", "max_total_draft_tokens", "adaptive"):
        if getattr(own, key) != inherited[key]:
            log.warning(
                "the first entry of the cascade overrules this key",
                key=entry.prefix + key,
                value=inherited[key],
            )
    return inherited
