"""Drafting with a whole causal model, from its own paged KV."""

import torch

from specframe import (
    Checkpoint,
    DraftBatch,
    DraftContext,
    Drafts,
    PagedRows,
    RecurrentDrafter,
    SpecframeError,
    StepOutcome,
)


class ModelDrafter(RecurrentDrafter):
    """A draft model, kept one token ahead of the target so that k drafts cost k forward passes."""

    def __init__(self, context: DraftContext, checkpoint: Checkpoint) -> None:
        super().__init__(context, checkpoint.config.hidden_size)
        self._model = context.load_model(checkpoint)
        self._last_id = checkpoint.vocab_size - 1
        self._max_positions = checkpoint.max_positions
        if self._model.cache_specs != context.metadata.kv_shapes:
            raise SpecframeError(
                f"{checkpoint.name} cannot draft: its KV shapes are not what its config says"
            )
        self.capturable = self._model.capturable

    def advance(self, tokens: torch.Tensor, states: torch.Tensor, rows: PagedRows) -> torch.Tensor:
        return self._forward(tokens, rows.shifted(1))

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        return self._model.logits(states)

    def run(self, outcome: StepOutcome) -> None:
        if (opening := outcome.opening_rows) is not None:
            self._forward(self.context.tokens[opening.slots, opening.positions], opening)
        super().run(outcome)

    def draft(self, batch: DraftBatch) -> Drafts:
        drafts = super().draft(batch)
        # Past its own context the model only guesses.
        room = self._max_positions + 1 - self.context.lengths[batch.slots]
        return Drafts(tokens=drafts.tokens, counts=room, probs=drafts.probs)

    def _forward(self, tokens: torch.Tensor, rows: PagedRows) -> torch.Tensor:
        # A target with a wider LM head can emit padding ids that this model has no embedding for.
        known = tokens.clamp(max=self._last_id)
        return self._model.forward(known, rows, self.context.kv_layers).hidden
