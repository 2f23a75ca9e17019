"""The draft loop of a model that proposes one token at a time from its own paged KV."""

from abc import abstractmethod

import torch

from specframe.contract.context import DraftContext, Target
from specframe.contract.drafter import Drafter
from specframe.contract.resources import RequestInfo, ResourceManager
from specframe.contract.step_data import DraftBatch, Drafts, PagedRows, StepOutcome
from specframe_kernels.decoder.indexing import copy_rows, take_rows


class HiddenStateManager(ResourceManager):
    """Holds each request's last state from one step to the next."""

    def __init__(self, target: Target, width: int) -> None:
        self.states = torch.zeros(target.num_slots, width, dtype=target.dtype, device=target.device)

    def on_admit(self, request: RequestInfo) -> None:
        self.states[request.slot].zero_()


class RecurrentDrafter(Drafter):
    """Row t pairs the target's state at position t with token t + 1, and predicts token t + 2.

    Later drafts pair the drafter's own state with its last draft. After verification those rows
    are all written again from the target's states, the accepted ones included.

    States are kept in the mode's `HiddenStateManager`, or here if it has none.
    """

    may_skip_prefix = True
    may_run_late = True
    # The target id of each column of `logits`, for a reduced vocabulary.
    target_ids: torch.Tensor | None = None

    def __init__(self, context: DraftContext, width: int) -> None:
        super().__init__(context)
        manager = context.resource_manager
        if not isinstance(manager, HiddenStateManager):
            manager = HiddenStateManager(context.target, width)
        self.states = manager.states

    def states_from_target(self, outcome: StepOutcome) -> torch.Tensor:
        """[T, width]: what `advance` is given for the rows that the target has read."""
        return outcome.hidden

    @abstractmethod
    def advance(self, tokens: torch.Tensor, states: torch.Tensor, rows: PagedRows) -> torch.Tensor:
        """The next states [T, width], from target ids [T] and states [T, width]."""

    @abstractmethod
    def logits(self, states: torch.Tensor) -> torch.Tensor:
        """[T, width] to [T, draft vocabulary]."""

    def run(self, outcome: StepOutcome) -> None:
        states = self.advance(outcome.next_tokens, self.states_from_target(outcome), outcome.rows)
        copy_rows(self.states, outcome.slots, states, outcome.last_rows)

    def draft(self, batch: DraftBatch) -> Drafts:
        states = take_rows(self.states, batch.slots)
        drafts = batch.grow(states, self.advance, self.logits, target_ids=self.target_ids)
        return batch._as_chain(drafts)  # a subclass may be written for chains
