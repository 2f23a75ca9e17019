"""Token recycling: draft from the target's latest top choices after each token. No training."""

import math

import torch
from pydantic import Field

from specframe import (
    DraftBatch,
    DraftContext,
    Drafter,
    Drafts,
    SpecMode,
    SpeculativeConfig,
    StepOutcome,
    hookimpl,
)


class RecyclingConfig(SpeculativeConfig):
    top_choices: int = Field(default=8, ge=1)


class Recycler(Drafter):
    may_skip_prefix = True  # it learns from verified rows only

    def __init__(self, context: DraftContext, top_choices: int) -> None:
        super().__init__(context)
        target, self._vocab = context.target, context.target.checkpoint.vocab_size
        shape = (self._vocab, min(top_choices, self._vocab))
        self._ids = torch.zeros(shape, dtype=torch.int64, device=target.device)
        self._logits = torch.full(shape, -math.inf, dtype=target.dtype, device=target.device)

    def run(self, outcome: StepOutcome) -> None:
        """Rejected rows teach as much as accepted ones."""
        logits = outcome.logits.flatten(0, 1)
        tokens = outcome.tokens[: len(logits)]
        self._logits[tokens], self._ids[tokens] = logits.topk(self._ids.shape[1])

    def draft(self, batch: DraftBatch) -> Drafts:
        tokens, drafts, known = batch.last_tokens, None, []
        for _ in range(batch.k):
            known.append(self._logits[tokens, 0].isfinite())
            logits = self._logits.new_full((len(tokens), self._vocab), -math.inf)
            # Through the host's sampler, so that a sampled request draws as the target will.
            drafts = batch.sample(
                logits.scatter_(1, self._ids[tokens], self._logits[tokens]), drafts
            )
            tokens = drafts.tokens[:, -1]
        assert drafts is not None
        return Drafts(drafts.tokens, torch.stack(known, dim=1).cumprod(1).sum(1), drafts.probs)


@hookimpl
def get_spec_mode() -> SpecMode:
    return SpecMode(
        name="token_recycling",
        summary="Drafts from the target's latest top choices after each token",
        config_class=RecyclingConfig,
        capturable=True,
        shared_state=True,
    )


@hookimpl
def get_spec_drafter(config: RecyclingConfig, context: DraftContext) -> Recycler:
    return Recycler(context, config.top_choices)
