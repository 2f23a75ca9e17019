"""What all drafters of a step share: placing their rows, and sampling their drafts."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from specframe.contract.step_data import Drafts, PagedRows
from specframe_kernels import SamplingBatchInfo, sample_tokens, token_probabilities
from specframe_kernels.decoder.draft_vocab import check_request_ids, expand_draft_logits
from specframe_kernels.decoder.paged_rows import TreeRows
from specframe_kernels.decoder.pointwise import concat_rows
from specframe_kernels.decoder.token_table import TokenTable


@dataclass(frozen=True, kw_only=True)
class DraftBackend:
    sampling: SamplingBatchInfo
    slots: torch.Tensor  # the drafters' copy of the batch's slots, since `rows` hands it out
    with_probs: bool  # draw with independent noise, and report the probabilities
    token_table: TokenTable
    draft_rows: Callable[[torch.Tensor, int, int], PagedRows]
    tree_rows: Callable[[TreeRows, int], PagedRows]

    def last_tokens(self) -> torch.Tensor:
        slots = self.sampling.slots
        return self.token_table.tokens[slots, self.token_table.lengths[slots] - 1]

    def rows(self, offset: int, width: int) -> PagedRows:
        return self.draft_rows(self.slots, offset, width)

    def sample(
        self, logits: torch.Tensor, earlier: Drafts | None, target_ids: torch.Tensor | None
    ) -> Drafts:
        logits = self._over_target_vocab(logits, target_ids)[:, None]
        earlier_tokens = None if earlier is None else earlier.tokens
        row = 0 if earlier is None else earlier.tokens.shape[1]
        tokens, _ = sample_tokens(
            logits, self.sampling, earlier_tokens, first_row=row, independent=self.with_probs
        )
        probs = None
        if self.with_probs:
            probs = token_probabilities(logits, self.sampling, earlier_tokens, first_row=row)
            probs = probs.float()
        if earlier is None:
            return Drafts(tokens, probs=probs)
        if probs is not None and earlier.probs is not None:
            probs = torch.cat([earlier.probs, probs], dim=1)
        return Drafts(concat_rows([earlier.tokens, tokens]), counts=earlier.counts, probs=probs)

    def _over_target_vocab(
        self, logits: torch.Tensor, target_ids: torch.Tensor | None
    ) -> torch.Tensor:
        vocab_size = self.sampling.pools.vocab_size
        if target_ids is not None:
            check_request_ids(target_ids, logits)
            return expand_draft_logits(logits, target_ids, vocab_size)
        if logits.shape[1] < vocab_size:
            return F.pad(logits, (0, vocab_size - logits.shape[1]), value=-math.inf)
        return logits[:, :vocab_size]
