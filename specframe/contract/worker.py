"""How a step is cut into launches."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol


class Step(Protocol):
    """One step's three phases. Each must be launched once, in this order."""

    def draft(self) -> None:
        """`Drafter.draft`."""

    def verify(self) -> None:
        """The target's pass, the sampler, and appending what is emitted."""

    def update(self) -> None:
        """`Drafter.run`."""

    def launch(self, *phases: Callable[[], None]) -> None:
        """Run phases as one CUDA graph where they can be captured, and eagerly elsewhere."""


class Worker(ABC):
    @abstractmethod
    def execute(self, step: Step) -> None:
        """Launch the phases. Python between launches runs in every step, captured or not."""


class FusedWorker(Worker):
    """Drafter and target in one graph: the "one-model" flow."""

    def execute(self, step: Step) -> None:
        step.launch(step.draft, step.verify, step.update)


class SplitWorker(Worker):
    """The drafter on its own, around the target's graph: the "two-model" flow."""

    def execute(self, step: Step) -> None:
        step.launch(step.draft)
        step.launch(step.verify)
        step.launch(step.update)
