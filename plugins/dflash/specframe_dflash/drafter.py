"""The head's forward pass."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from specframe import DraftBatch, DraftContext, Drafter, Drafts, StepOutcome
from specframe_dflash.layout import Layout

Project = Callable[[torch.Tensor], torch.Tensor]

# The confidence head trims drafts in DeepSpec. Here the adaptive policy sizes them.
_UNUSED_TENSORS = (
    "confidence_head.proj.weight",
    "confidence_head.proj.bias",
    "t2d",
    "verifier_norm.weight",
    "verifier_lm_head.weight",
)


class BlockDrafter(Drafter):
    """Only the block runs the layers. The context's K and V come from the target's states.

    A block's own K and V lie where the next step writes the context's, so they need no rollback.
    """

    may_skip_prefix = True
    may_run_late = True

    def __init__(self, context: DraftContext, layout: Layout) -> None:
        super().__init__(context)
        width = layout.layer_config.hidden_size
        vocab_size = context.target.checkpoint.vocab_size
        load = context.layer_loader(layout.checkpoint, layout.layer_config)
        prefixes = [f"layers.{index}" for index in range(len(layout.is_bidirectional))]
        self._layout = layout
        self._fc = load.linear("fc", width, len(layout.tapped_layers) * width)
        self._hidden_norm = load.norm("hidden_norm")
        self._kv_writers = [load.kv_writer(prefix) for prefix in prefixes]
        self._layers = [load.layer(prefix, index) for index, prefix in enumerate(prefixes)]
        self._norm = load.norm("norm")

        self._embed, self._lm_head, self._target_ids = load.vocabulary(
            context.model, layout.draft_vocab_size, vocab_size
        )
        self._markov_bias: Project | None = None
        if rank := layout.markov_rank:
            w1 = load.tensor("markov_head.markov_w1.weight", vocab_size, rank)
            w2 = load.linear("markov_head.markov_w2", layout.draft_vocab_size, rank)
            self._markov_bias = lambda previous: w2(F.embedding(previous, w1))
        load.refuse_unread("", unused=_UNUSED_TENSORS)

    def run(self, outcome: StepOutcome) -> None:
        assert outcome.taps is not None
        states = self._hidden_norm(self._fc(outcome.taps))
        for write_kv, cache in zip(self._kv_writers, self.context.kv_layers, strict=True):
            write_kv(states, outcome.rows, cache)

    def draft(self, batch: DraftBatch) -> Drafts:
        layout = self._layout
        # The head was trained on whole blocks, so one runs even when fewer drafts are wanted.
        padding = (0, layout.block_size - 1)
        tokens = F.pad(batch.last_tokens[:, None], padding, value=layout.mask_token_id)
        rows = {
            bidirectional: batch.rows(
                offset=0,
                width=layout.block_size,
                bidirectional=bidirectional,
                window_from_start=layout.window_from_anchor,
            )
            for bidirectional in set(layout.is_bidirectional)
        }
        states: tuple[torch.Tensor, torch.Tensor | None] = (self._embed(tokens.flatten()), None)
        layers = zip(self._layers, layout.is_bidirectional, self.context.kv_layers, strict=True)
        for layer, bidirectional, cache in layers:
            states = layer(states, rows[bidirectional], cache)
        hidden, _ = self._norm.of_sum(*states)
        hidden = hidden.unflatten(0, tokens.shape).narrow(1, layout.first_draft_row, batch.k)
        logits = self._lm_head(hidden.flatten(0, 1)).unflatten(0, (-1, batch.k))
        return batch.sample_block(logits, bias=self._markov_bias, target_ids=self._target_ids)
