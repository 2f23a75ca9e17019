"""The `eagle3` mode: a small head drafts from the target's hidden states."""

import logging

from specframe import (
    DraftContext,
    SpecMetadata,
    SpecMode,
    SplitWorker,
    Target,
    hookimpl,
)
from specframe_eagle3.config import Eagle3Config
from specframe_eagle3.drafter import Eagle3Drafter, Eagle3Manager
from specframe_eagle3.layout import read_layout
from specframe_eagle3.training import Eagle3Head


@hookimpl
def get_spec_mode() -> SpecMode:
    return SpecMode(
        name="eagle3",
        summary="An EAGLE-3 head drafts from the target's hidden states",
        config_class=Eagle3Config,
        capturable=True,
        low_acceptance_causes=(
            "the head was trained for another target or chat template, or on other layers "
            "(set tapped_layers), or with the other norm_before_residual"
        ),
    )


@hookimpl
def get_spec_metadata(config: Eagle3Config, target: Target) -> SpecMetadata:
    layout = read_layout(config, target)
    for assumption in layout.assumptions:
        logging.getLogger("specframe").warning("%s: %s", config.model, assumption)
    if config.prompt_vocab_size and layout.draft_vocab_size == target.checkpoint.vocab_size:
        logging.getLogger("specframe").warning(
            "%s can draft every id, so prompt_vocab_size has no effect", config.model
        )
    if config.min_confidence and target.device.type != "cpu":
        logging.getLogger("specframe").info("min_confidence applies on the CPU only")
    return SpecMetadata(
        tapped_layers=layout.tapped_layers,
        kv_shapes=(layout.kv_shape,) * len(layout.prefixes),
    )


@hookimpl
def get_spec_resource_manager(config: Eagle3Config, target: Target) -> Eagle3Manager | None:
    if config.eagle3_one_model and not config.prompt_vocab_size:
        return None
    return Eagle3Manager(target, read_layout(config, target).layer_config.hidden_size)


@hookimpl
def get_spec_drafter(config: Eagle3Config, context: DraftContext) -> Eagle3Drafter:
    return Eagle3Drafter(context, read_layout(config, context.target), config)


@hookimpl
def get_spec_worker(config: Eagle3Config) -> SplitWorker | None:
    return None if config.eagle3_one_model else SplitWorker()


@hookimpl
def get_spec_trainable_head(target: Target, draft_vocab_size: int | None) -> Eagle3Head:
    return Eagle3Head(target.checkpoint, draft_vocab_size)
