"""The mode's options."""

from pydantic import AliasChoices, Field

from specframe import ModelName, SpeculativeConfig


class Eagle3Config(SpeculativeConfig):
    model: ModelName
    eagle3_one_model: bool = True
    prompt_vocab_size: int = Field(default=0, ge=0, le=4096)
    min_confidence: float = Field(default=0.0, ge=0, le=1)
    # The next two override the head's config. Tapped layer i is the input of target layer i.
    tapped_layers: tuple[int, ...] | None = Field(
        default=None,
        min_length=1,
        validation_alias=AliasChoices("tapped_layers", "eagle_aux_hidden_state_layer_ids"),
    )
    norm_before_residual: bool | None = None
