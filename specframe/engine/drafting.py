"""A step's drafts from the CPU: the requests' own, and those of the cascade's `TokenDrafter`s."""

from collections.abc import Mapping, Sequence

from specframe.engine.request import EngineRequest
from specframe.scheduler.output import SchedulerOutput
from specframe.scheduler.request import Allocation
from specframe.spec_decode.cpu_drafters import CpuDrafter, CpuDrafts, propose_on_cpu
from specframe.spec_decode.request_drafts import (
    NO_REQUEST_DRAFTS,
    RequestDraftPlan,
    RequestDraftPlanner,
)
from specframe.spec_decode.trees import DraftSize


def plan_request_drafts(
    planner: RequestDraftPlanner,
    cascade_size: DraftSize,
    *,
    requests: Mapping[int, EngineRequest],
    running: Mapping[int, Allocation],
    stalls_overlap: bool,
) -> RequestDraftPlan:
    """For the next step. `requests` are those that have a prediction or a grammar."""
    decoding = [key for key, allocation in running.items() if not allocation.is_prefilling]
    max_length = max(planner.max_length(len(decoding)), cascade_size.depth)
    drafts = {
        key: draft
        for key in decoding
        if key in requests and (draft := requests[key].own_draft(max_length))
    }
    if not drafts:
        return NO_REQUEST_DRAFTS
    return planner.plan(
        drafts, batch_size=len(decoding), cascade_size=cascade_size, stalls_overlap=stalls_overlap
    )


def collect_cpu_drafts(
    batch: SchedulerOutput,
    plan: RequestDraftPlan,
    *,
    drafters: Sequence[CpuDrafter],
    requests: Mapping[int, EngineRequest],
) -> CpuDrafts:
    if not (batch.num_drafts and (drafters or plan.drafts)):
        return []
    size = DraftSize(num_nodes=batch.num_nodes, depth=batch.num_drafts)
    return [
        [plan.drafts[key].cut(size.depth)]
        if key in plan.drafts
        else propose_on_cpu(drafters, requests[key], size)
        for key in batch.decode_ids
    ]
