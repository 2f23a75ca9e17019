"""The draft sizes that an engine may schedule, for which it prepares its graphs."""

from specframe.executor.padding_steps import StepLimits
from specframe.scheduler.scheduler import Scheduler
from specframe.spec_decode.draft_length import DraftLengthPolicy, graph_lengths
from specframe.spec_decode.request_drafts import RequestDraftPlanner
from specframe.spec_decode.trees import DraftSize


def step_limits(
    scheduler: Scheduler, draft_length: DraftLengthPolicy, planner: RequestDraftPlanner
) -> StepLimits:
    cascade_sizes = {}
    request_draft_sizes = {}
    for num_requests in range(1, scheduler.max_num_seqs + 1):
        room = scheduler.room_for_drafts(num_requests)
        sizes = draft_length.sizes(num_requests)
        cascade_sizes[num_requests] = [size.within(DraftSize(room, room)) for size in sizes]
        # A request's own drafts are a chain, at least as long as the cascade's drafts are deep.
        lengths = {*graph_lengths(planner.max_length(num_requests)), *(x.depth for x in sizes)}
        lengths = {min(length, room) for length in lengths} - {0}
        request_draft_sizes[num_requests] = list(map(DraftSize.chain, sorted(lengths)))
    return StepLimits(
        cascade_sizes=cascade_sizes,
        request_draft_sizes=request_draft_sizes,
        token_budget=scheduler.token_budget,
    )
