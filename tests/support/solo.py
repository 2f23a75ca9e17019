"""The reference for the promise: plain decoding of one request at a time."""

import functools

import pytest

from specframe.spec_decode.request_drafts import CPU_ROW_COSTS, RequestDraftPlanner
from support.models import ids, tiny_llm


@functools.cache
def plain_llm(folder):
    """It drafts nothing, not even the text that a grammar forces."""
    llm = tiny_llm(folder)
    llm._engine._planner = RequestDraftPlanner(max_drafts=0, costs=CPU_ROW_COSTS, uses_graphs=False)
    return llm


def solo_runs(folder, prompts, params):
    return [plain_llm(folder).generate([p], x)[0] for p, x in zip(prompts, params, strict=True)]


def assert_same_outputs(actual, expected):
    assert ids(actual) == ids(expected)
    for ours, plain in zip(actual, expected, strict=True):
        assert (ours.text, ours.finish_reason) == (plain.text, plain.finish_reason)
        for row, plain_row in zip(ours.logprobs or [], plain.logprobs or [], strict=True):
            assert list(row) == list(plain_row)
            assert row == pytest.approx(plain_row, abs=1e-9)
