"""The built-in acceptance rules."""

from dataclasses import dataclass

import torch

from specframe.contract.sampler import Sampler
from specframe.contract.step_data import Drafts
from specframe_kernels import (
    Features,
    SamplingBatchInfo,
    Verdict,
    verify_match,
    verify_rejection,
    verify_threshold,
)


@dataclass(frozen=True)
class MatchSampler(Sampler):
    """The same text as plain decoding."""

    def verify(self, logits: torch.Tensor, drafts: Drafts, info: SamplingBatchInfo) -> Verdict:
        return verify_match(logits, drafts.tokens, info, drafts.counts)


@dataclass(frozen=True)
class RejectionSampler(Sampler):
    """The same distribution as plain decoding."""

    needs_draft_probs = True

    def verify(self, logits: torch.Tensor, drafts: Drafts, info: SamplingBatchInfo) -> Verdict:
        if Features.RANDOM not in info.features:  # on one-hot rows the rules agree
            return verify_match(logits, drafts.tokens, info, drafts.counts)
        return verify_rejection(logits, drafts.tokens, info, drafts.counts, drafts.probs)


@dataclass(frozen=True)
class ThresholdSampler(Sampler):
    """Leans towards the drafts when a threshold is below 1."""

    threshold_single: float
    threshold_acc: float

    def verify(self, logits: torch.Tensor, drafts: Drafts, info: SamplingBatchInfo) -> Verdict:
        if Features.RANDOM not in info.features:
            return verify_match(logits, drafts.tokens, info, drafts.counts)
        return verify_threshold(
            logits,
            drafts.tokens,
            info,
            drafts.counts,
            threshold_single=self.threshold_single,
            threshold_acc=self.threshold_acc,
        )
