"""The mode's options."""

from pydantic import AliasChoices, Field

from specframe import ModelName, SpeculativeConfig


class Eagle3Config(SpeculativeConfig):
    model: ModelName
    eagle3_one_model: bool = True
    # Index i is the input of target layer i. It overrides what the head's config says.
    tapped_layers: tuple[int, ...] | None = Field(
        default=None,
        min_length=1,
        validation_alias=AliasChoices("tapped_layers", "eagle_aux_hidden_state_layer_ids"),
    )
    norm_before_residual: bool | None = None  # likewise
