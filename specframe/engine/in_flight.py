"""A step that has been launched, and what the adaptive draft size learns from it."""

from collections.abc import Sequence
from dataclasses import dataclass

from specframe.executor.async_output import AsyncOutput, SampledTokens
from specframe.scheduler.output import SchedulerOutput
from specframe.scheduler.request import Allocation
from specframe.spec_decode.draft_length import DraftLengthPolicy, length_for_cpu_drafts


@dataclass(kw_only=True)
class InFlightStep:
    output: AsyncOutput
    scheduled: SchedulerOutput
    allocations: list[Allocation]  # of the requests that it samples for
    has_request_drafts: bool  # so it says nothing about the cascade
    cpu_draft_seconds: float
    # The CPU's time to schedule and launch it, if the CPU then went on without waiting for it.
    overlapped_seconds: float | None = None

    def record_cost(
        self,
        draft_length: DraftLengthPolicy,
        delivered: Sequence[SampledTokens],
        *,
        output_seconds: float,
        has_device_drafters: bool,
        is_gpu: bool,
    ) -> None:
        device_seconds = self.output.end.seconds_since(self.output.start)
        if self.overlapped_seconds is None:
            seconds = self.cpu_draft_seconds + device_seconds + output_seconds
        else:
            seconds = max(device_seconds, self.overlapped_seconds + output_seconds)
        batch_size = len(self.allocations)
        if self.output.size.num_nodes:
            trees = [sampled.tree for sampled in delivered if sampled.tree is not None]
            draft_length.record_trees(batch_size, self.output.size, seconds, trees)
            return
        k = self.scheduled.num_drafts
        if not has_device_drafters:
            k = length_for_cpu_drafts(
                scheduled=k,
                verified=self.output.size.depth,
                cpu_seconds=self.cpu_draft_seconds,
                stalls_overlap=is_gpu,
            )
        accepted = [sampled.num_accepted for sampled in delivered]
        draft_length.record(batch_size, k, seconds, accepted)
