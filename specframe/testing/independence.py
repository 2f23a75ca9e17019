"""Checks that a request's drafts depend on its own tokens alone."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch

from specframe.spec_decode.draft_length import DraftLengthPolicy, SizeChoice
from specframe.spec_decode.trees import DraftSize
from specframe.testing.cases import Case
from specframe.testing.correctness import NotApplicable
from specframe.testing.harness import DraftRecords, Harness


def ignores_batch_mates(harness: Harness, case: Case) -> str | None:
    return _compare(harness, case, harness.start().record(case), "in a batch")


def ignores_chunking(harness: Harness, case: Case) -> str | None:
    records: DraftRecords = {}
    budget = (harness.config.max_total_draft_tokens or harness.config.num_speculative_tokens) + 1
    for alone in _each_alone(case):
        records |= harness.start(max_num_batched_tokens=budget).record(alone)
    return _compare(harness, case, records, f"in chunks of {budget}")


def ignores_preemption(harness: Harness, case: Case) -> str | None:
    records: DraftRecords = {}
    for alone in _each_alone(case):
        records |= harness.start(enable_prefix_caching=False).record(alone, preempt_every=3)
    return _compare(harness, case, records, "after a preemption")


def ignores_earlier_requests(harness: Harness, case: Case) -> str | None:
    """The second time round, the prompts come from the prefix cache if the drafter allows it."""
    tested = harness.start()
    records: DraftRecords = {}
    for alone in _each_alone(case) * 2:
        records |= tested.record(alone)
    return _compare(harness, case, records, "after other requests")


def ignores_pauses(harness: Harness, case: Case) -> str | None:
    records: DraftRecords = {}
    for alone in _each_alone(case):
        tested = harness.start(harness.config_with(adaptive=True))
        on = tested.engine.spec.largest_tree
        off = DraftSize.chain(0)
        tested.engine.draft_length = _ScriptedLength([on, on, off, on, off, off, off])
        records |= tested.record(alone)
    return _compare(harness, case, records, "after steps without drafts")


class _ScriptedLength(DraftLengthPolicy):
    def __init__(self, script: Sequence[DraftSize]) -> None:
        self._sizes = sorted(set(script))
        self._script = itertools.cycle(script)

    def sizes(self, batch_size: int) -> list[DraftSize]:
        return self._sizes

    def choose(self, batch_size: int) -> SizeChoice:
        return SizeChoice(next(self._script))


def _each_alone(case: Case) -> list[Case]:
    return [replace(case, requests=(request,)) for request in case.requests]


def _compare(harness: Harness, case: Case, records: DraftRecords, circumstance: str) -> str | None:
    if harness.shares_state:
        raise NotApplicable("the mode declares shared_state")
    expected: DraftRecords = {}
    for alone in _each_alone(case):
        expected |= harness.solo_records(alone)
    for key in (key for key in records if key in expected):
        ours = records[key]
        solo = expected[key]
        after = f"after {list(key.token_ids)}"
        if (ours.drafts, ours.parents) != (solo.drafts, solo.parents):
            return f"{after} it drafts {solo} on its own, and {ours} {circumstance}"
        for logits, solo_logits in zip(ours.logits, solo.logits, strict=False):
            if not torch.allclose(logits, solo_logits, rtol=1e-3, atol=1e-3, equal_nan=True):
                gap = (logits - solo_logits).nan_to_num().abs().max()
                return f"{after} its logits change by {gap:.2g} {circumstance}"
    return None
