"""The `draft_target` mode: a smaller model with the same tokenizer drafts for the target."""

import logging
from collections.abc import Container
from typing import Any

from specframe import (
    Checkpoint,
    DraftContext,
    ModelName,
    SpecframeError,
    SpecMetadata,
    SpecMode,
    SpeculativeConfig,
    Target,
    hookimpl,
)
from specframe_draft_target.drafter import ModelDrafter


class DraftTargetConfig(SpeculativeConfig):
    model: ModelName


@hookimpl
def get_spec_mode() -> SpecMode:
    return SpecMode(
        name="draft_target",
        summary="A smaller model with the same tokenizer drafts",
        config_class=DraftTargetConfig,
        capturable=True,
        low_acceptance_causes="the draft model is of another lineage, or has another tokenizer",
    )


@hookimpl
def get_spec_metadata(config: DraftTargetConfig, target: Target) -> SpecMetadata:
    draft = target.open_model(config.model)
    _check_same_tokenizer(draft, target.checkpoint)
    return SpecMetadata(kv_shapes=target.cache_specs_of(draft))


@hookimpl
def get_spec_drafter(config: DraftTargetConfig, context: DraftContext) -> ModelDrafter:
    return ModelDrafter(context, context.target.open_model(config.model))


def _check_same_tokenizer(draft: Checkpoint, target: Checkpoint) -> None:
    """Ordinary tokens must have the same ids in both. Added ones, such as padding, may differ."""
    if draft.tokenizer is None or target.tokenizer is None:
        if not target.random_weights:
            logging.getLogger("specframe").warning(
                "the tokenizers of %s and %s cannot be compared: one has no tokenizer files",
                draft.name,
                target.name,
            )
        return
    added = draft.tokenizer.added_tokens_decoder | target.tokenizer.added_tokens_decoder
    draft_ids = _vocab_without(draft.tokenizer, added)
    target_ids = _vocab_without(target.tokenizer, added)
    if differing := draft_ids.items() ^ target_ids.items():
        token, _ = min(differing, key=lambda entry: entry[::-1])
        raise SpecframeError(
            f"the draft model {draft.name} has a different tokenizer from {target.name}: "
            f"{token!r} has id {draft_ids.get(token)} in the first "
            f"and {target_ids.get(token)} in the second"
        )


def _vocab_without(tokenizer: Any, ids: Container[int]) -> dict[str, int]:
    return {token: index for token, index in tokenizer.get_vocab().items() if index not in ids}
