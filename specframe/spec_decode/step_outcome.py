"""The `StepOutcome` that a drafter is given, after a step or in a deferred update."""

from dataclasses import dataclass

import torch

from specframe.contract.step_data import StepOutcome
from specframe_kernels.decoder.indexing import take_elements


@dataclass(frozen=True, kw_only=True)
class EngineStepOutcome(StepOutcome):
    _token_table: torch.Tensor  # [slots, positions]
    _chunk_ends: torch.Tensor | None  # [prefill chunks]: the row after each one's last

    @property
    def next_tokens(self) -> torch.Tensor:
        return take_elements(self._token_table[:, 1:], self.rows.slots, self.rows.positions)

    @property
    def last_rows(self) -> torch.Tensor:
        batch_size, query_len, _ = self.logits.shape
        first_rows = torch.arange(0, batch_size * query_len, query_len, device=self.slots.device)
        verified = first_rows + self.num_accepted
        return verified if self._chunk_ends is None else torch.cat([verified, self._chunk_ends - 1])
