"""The head's forward pass."""

from collections.abc import Callable

import torch

from specframe import (
    DraftBatch,
    DraftContext,
    Drafts,
    HiddenStateManager,
    PagedRows,
    RecurrentDrafter,
    RequestInfo,
    StepOutcome,
)
from specframe_eagle3.config import Eagle3Config
from specframe_eagle3.layout import Layout
from specframe_eagle3.prompt_vocab import PromptVocab

Project = Callable[[torch.Tensor], torch.Tensor]


class Eagle3Manager(HiddenStateManager):
    prompt_vocab: PromptVocab | None = None  # set by the drafter, since it needs the head's weights

    def on_admit(self, request: RequestInfo) -> None:
        super().on_admit(request)
        if self.prompt_vocab is not None:
            self.prompt_vocab.add_request(request)


class Eagle3Drafter(RecurrentDrafter):
    def __init__(self, context: DraftContext, layout: Layout, config: Eagle3Config) -> None:
        width = layout.layer_config.hidden_size
        target = context.target.checkpoint
        super().__init__(context, width)
        load = context.layer_loader(layout.checkpoint, layout.layer_config)
        self._layout = layout
        self._min_confidence = config.min_confidence

        aux_width = target.config.hidden_size
        fc_inputs = len(layout.tapped_layers) * aux_width
        self._input_norm = load.norm("input_norm", fc_inputs) if layout.norm_before_fc else None
        names = [f"fc_norm.{index}" for index in range(len(layout.tapped_layers))]
        self._fc_norms = load.joined_norms(*names, width=aux_width) if layout.fc_norm else None
        self._fc = load.linear("fc", width, fc_inputs)

        first, *later = layout.prefixes
        self._first_norms = load.joined_norms(f"{first}.input_layernorm", f"{first}.hidden_norm")
        self._attention = load.attention(first, 0, inputs=2 * width)
        self._feed_forward = load.feed_forward(first)
        self._later_layers = [load.layer(prefix, index) for index, prefix in enumerate(later, 1)]
        self._norm = load.norm("norm")

        self._embed, self._lm_head, self.target_ids = load.vocabulary(
            context.model, layout.draft_vocab_size, target.vocab_size
        )
        load.refuse_unread("", unused=("t2d", "verifier_norm.weight", "verifier_lm_head.weight"))

        self._prompt_vocab = None
        if config.prompt_vocab_size and layout.draft_vocab_size != target.vocab_size:
            assert self.target_ids is not None
            assert isinstance(context.resource_manager, Eagle3Manager)
            self._prompt_vocab = PromptVocab(
                context, self._lm_head, self.target_ids, width=width, size=config.prompt_vocab_size
            )
            context.resource_manager.prompt_vocab = self._prompt_vocab

    def draft(self, batch: DraftBatch) -> Drafts:
        if self._prompt_vocab is None and not self._min_confidence:
            return super().draft(batch)
        lm_head = self._lm_head
        target_ids = self.target_ids
        if self._prompt_vocab is not None:
            lm_head, target_ids = self._prompt_vocab.for_batch(batch.slots)
        return batch.grow(
            self.states.index_select(0, batch.slots),
            self.advance,
            lambda states: lm_head(self._before_lm_head(states)),
            target_ids=target_ids,
            min_confidence=self._min_confidence,
        )

    def states_from_target(self, outcome: StepOutcome) -> torch.Tensor:
        aux_states = outcome.taps
        assert aux_states is not None
        if self._input_norm is not None:
            aux_states = self._input_norm(aux_states)
        if self._fc_norms is not None:
            aux_states = self._fc_norms(*aux_states.chunk(len(self._layout.tapped_layers), dim=1))
        return self._fc(aux_states)

    def advance(self, tokens: torch.Tensor, states: torch.Tensor, rows: PagedRows) -> torch.Tensor:
        first_cache, *later_caches = self.context.kv_layers
        joined = self._first_norms(self._embed(tokens), states)
        residual = joined[:, states.shape[1] :] if self._layout.norm_before_residual else states
        output = self._feed_forward(self._attention(joined, rows, first_cache), residual)
        for layer, cache in zip(self._later_layers, later_caches, strict=True):
            output = layer(output, rows, cache)
        normed, raw = self._norm.of_sum(*output)
        return normed if self._layout.norm_output else raw

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        return self._lm_head(self._before_lm_head(states))

    def _before_lm_head(self, states: torch.Tensor) -> torch.Tensor:
        needs_norm = self._layout.norm_before_lm_head and not self._layout.norm_output
        return self._norm(states) if needs_norm else states
