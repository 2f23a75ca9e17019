"""The MODE_NAME mode: one decoder layer drafts from two of the target's hidden states.

The head is written twice, with the same tensor names: `MyHead` is what `specframe train` trains,
and `MyDrafter` runs its weights over the paged KV cache, inside the step's CUDA graph.
"""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from specframe import (
    Checkpoint,
    DraftContext,
    KVShape,
    ModelName,
    PagedRows,
    RecurrentDrafter,
    SpecframeError,
    SpecMetadata,
    SpecMode,
    SpeculativeConfig,
    StepOutcome,
    Target,
    TrainableHead,
    TrainingBatch,
    UnrolledLayer,
    hookimpl,
)


class MyConfig(SpeculativeConfig):
    model: ModelName = ""  # a folder from `specframe train`


def tapped_layers(target: Checkpoint) -> tuple[int, ...]:
    """The target layers whose inputs the head reads as auxiliary hidden states."""
    return (target.num_layers // 2, target.num_layers)


class MyDrafter(RecurrentDrafter):
    def __init__(self, context: DraftContext, weights: Checkpoint) -> None:
        sizes = UnrolledLayer.config_like(context.target.checkpoint.config)
        width = sizes.hidden_size
        super().__init__(context, width)
        load = context.layer_loader(weights, sizes)
        self.mix = load.linear("mix", width, 2 * width)
        self.state_norm = load.norm("state_norm")
        self.token_norm = load.norm("token_norm")
        self.out_norm = load.norm("out_norm")
        self.attention = load.attention("block", inputs=2 * width)
        self.feed_forward = load.feed_forward("block")

    def states_from_target(self, outcome: StepOutcome) -> torch.Tensor:
        assert outcome.taps is not None
        return self.mix(outcome.taps)

    def advance(self, tokens: torch.Tensor, states: torch.Tensor, rows: PagedRows) -> torch.Tensor:
        """[T] ids and [T, width] states to the next states. The engine has placed the rows."""
        states = self.state_norm(states)
        joined = torch.cat([self.token_norm(self.context.model.embed(tokens)), states], dim=1)
        attended = self.attention(joined, rows, self.context.kv_layers[0])
        return self.out_norm.of_sum(*self.feed_forward(attended, states))[0]

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        return self.context.model.logits(states)


class MyHead(TrainableHead):
    def __init__(self, target: Checkpoint) -> None:
        super().__init__()
        self.sizes = UnrolledLayer.config_like(target.config)
        self.tapped_layers = tapped_layers(target)
        width = self.sizes.hidden_size
        self.mix = nn.Linear(2 * width, width, bias=False)
        self.state_norm = nn.RMSNorm(width, self.sizes.rms_norm_eps)
        self.token_norm = nn.RMSNorm(width, self.sizes.rms_norm_eps)
        self.out_norm = nn.RMSNorm(width, self.sizes.rms_norm_eps)
        self.block = UnrolledLayer(self.sizes, inputs=2 * width)

    def unroll(self, batch: TrainingBatch, steps: int) -> Iterator[torch.Tensor]:
        """Run `advance` over whole texts, once for each draft position."""
        assert batch.taps is not None
        states = self.mix(batch.taps.float())
        past: list[Any] = []
        embedded = self.token_norm(self.teacher.embed(batch.tokens).float())
        for step in range(steps):
            states = self.state_norm(states.float())
            joined = torch.cat([batch.ahead(embedded, step + 1), states], dim=-1)
            states = self.out_norm(self.block(joined, states, past))
            yield states

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(states, self.teacher.head_weight, self.teacher.head_bias)

    def export(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        return self.sizes.to_diff_dict(), self.state_dict()


@hookimpl
def get_spec_mode() -> SpecMode:
    return SpecMode(
        name="MODE_NAME", summary="A small head", config_class=MyConfig, capturable=True
    )


@hookimpl
def get_spec_metadata(config: MyConfig, target: Target) -> SpecMetadata:
    sizes = UnrolledLayer.config_like(target.checkpoint.config)
    return SpecMetadata(
        tapped_layers=tapped_layers(target.checkpoint),
        kv_shapes=(KVShape(sizes.num_key_value_heads, sizes.head_dim),),
    )


@hookimpl
def get_spec_drafter(config: MyConfig, context: DraftContext) -> MyDrafter:
    target = context.target
    if config.model:
        return MyDrafter(context, target.open_head(config.model))
    logging.getLogger("specframe").warning("MODE_NAME has no `model`, so its weights are random")
    return MyDrafter(context, Checkpoint(target.checkpoint.folder, random_weights=True))


@hookimpl
def get_spec_trainable_head(target: Target, draft_vocab_size: int | None) -> MyHead:
    if draft_vocab_size is not None:
        raise SpecframeError("this head drafts from the whole vocabulary; drop --draft-vocab-size")
    return MyHead(target.checkpoint)
