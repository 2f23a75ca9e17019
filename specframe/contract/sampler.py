"""The acceptance rule."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch

from specframe.contract.step_data import Drafts
from specframe_kernels import SamplingBatchInfo, Verdict


class Sampler(ABC):
    """Runs inside CUDA graphs, so it must never wait for the device."""

    # Whether `DraftBatch.sample` must use noise of its own and report `Drafts.probs`.
    needs_draft_probs: ClassVar[bool] = False

    @abstractmethod
    def verify(self, logits: torch.Tensor, drafts: Drafts, info: SamplingBatchInfo) -> Verdict:
        """Decide what each request emits, from raw `logits` [B, k + 1, V].

        `drafts.tokens` is [B, k] with valid ids, and `drafts.counts` is set. For a request's first
        token, and in a step without drafts, k is 0.
        """
