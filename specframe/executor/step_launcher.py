"""The `Step` that a `Worker` is given: it launches phases, from a CUDA graph where it can."""

from collections.abc import Hashable
from typing import Literal, get_args

from specframe.contract.step_data import Drafts
from specframe.contract.worker import Phase
from specframe.errors import SpecframeError
from specframe.executor.async_output import SamplerOutput
from specframe.executor.cuda_graphs import GraphCache
from specframe.executor.device_step import DeviceStep, StepState
from specframe_kernels import Features

_ALL_PHASES: tuple[Phase, ...] = get_args(Phase)


class StepLauncher:
    def __init__(
        self, step: DeviceStep, graphs: GraphCache | None, cpu_drafts: Drafts | None
    ) -> None:
        self.shape = step.shape  # as planned: on the CPU, a step may shrink to its drafts
        self.state = StepState(drafts=cpu_drafts)
        self.phases: list[Phase] = ["verify"]  # those that have work to do
        if step.shape.drafts_on_device or step.shape.num_nodes:  # trees are merged there
            self.phases.insert(0, "draft")
        if step.spec.device_drafters.with_update:
            self.phases.append("update")
        self._step = step
        self._graphs = graphs if step.uses_graphs else None
        self._pending = list(self.phases)
        self._buffered = None if "draft" in self.phases else _buffered(cpu_drafts)

    def replace_drafts(self, step: DeviceStep, drafts: Drafts | None) -> None:
        """After drafting: the phases that are left run with `step` and `drafts` instead."""
        self.shape = step.shape
        self.state = StepState(drafts=drafts)
        self._step = step
        self._buffered = _buffered(drafts)

    def launch(self, *phases: Phase) -> None:
        if unknown := [phase for phase in phases if phase not in _ALL_PHASES]:
            raise SpecframeError(
                f"the worker launched {unknown[0]!r}; the phases are {_ALL_PHASES}"
            )
        due = tuple(phase for phase in phases if phase in self._pending)
        if list(due) != self._pending[: len(due)]:
            raise SpecframeError(f"the worker launched {due} when {self._pending[0]} was due")
        if not self._step.spec.device_drafters.capturable:
            for phase in due:  # apart, so that the target still gets its graph
                self._run((phase,), can_capture=phase == "verify")
            return
        if due[:1] == ("draft",) and Features.CONSTRAINED in self.shape.features:
            self._run(due[:1], can_capture=True)  # as it is when masks must be computed after it
            due = due[1:]
        if due:
            self._run(due, can_capture=True)

    def outputs(self) -> tuple[SamplerOutput, ...]:
        if self._pending:
            raise SpecframeError(f"the worker did not launch {self._pending[0]}")
        return self.state.outputs

    def _run(self, phases: tuple[Phase, ...], *, can_capture: bool) -> None:
        if can_capture and self._graphs is not None:
            key = self._graph_key(phases)
            self.state = self._graphs.run(key, DeviceStep.run, self._step, phases, self.state)
        else:
            self.state = self._step.run(phases, self.state)
        if phases == ("draft",):
            self._buffered = _buffered(self.state.drafts)
        del self._pending[: len(phases)]

    def _graph_key(self, phases: tuple[Phase, ...]) -> Hashable:
        """Drafts that are in the buffers are verified by one graph, whoever put them there."""
        shape = self.shape
        if self._buffered is not None:
            shape = shape._replace(has_request_drafts=False, drafts_on_device=False)
        return shape, phases, self._buffered


def _buffered(drafts: Drafts | None) -> Literal["tokens", "tokens and probs"]:
    """What the draft buffers hold, once drafting is over."""
    return "tokens" if drafts is None or drafts.probs is None else "tokens and probs"
