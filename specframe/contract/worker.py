"""How a step is cut into launches."""

from abc import ABC, abstractmethod
from typing import Literal, Protocol

Phase = Literal["draft", "verify", "update"]


class Step(Protocol):
    """Three phases, each of which must be launched once, in this order.

    "draft" calls `Drafter.draft`. "verify" runs the target and the sampler, and appends what is
    emitted. "update" calls `Drafter.run`.
    """

    def launch(self, *phases: Phase) -> None:
        """Run phases as one CUDA graph where they can be captured, and eagerly elsewhere."""


class Worker(ABC):
    @abstractmethod
    def execute(self, step: Step) -> None:
        """Launch the phases. Python between launches runs in every step, captured or not."""


class FusedWorker(Worker):
    """Drafter and target in one graph: the "one-model" flow."""

    def execute(self, step: Step) -> None:
        step.launch("draft", "verify", "update")


class SplitWorker(Worker):
    """The drafter on its own, around the target's graph: the "two-model" flow."""

    def execute(self, step: Step) -> None:
        step.launch("draft")
        step.launch("verify")
        step.launch("update")
