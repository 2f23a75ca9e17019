"""When the engine process sends a stream's tokens, on a clock that takes 1 ms for each step."""

from queue import SimpleQueue
from types import SimpleNamespace
from unittest import mock

import pytest

from specframe.serve import engine_process
from specframe.serve.messages import AddRequest
from support.models import random_prompts, tiny_llm

NUM_STREAMS = 64


@pytest.mark.parametrize(("has_new_request", "expected"), [(False, 19), (True, 4)])
def test_tokens_are_held_back_less_before_a_prefill(tiny, monkeypatch, has_new_request, expected):
    engine = tiny_llm(tiny, max_num_seqs=NUM_STREAMS, num_pages=4 * NUM_STREAMS)._engine
    clock = SimpleNamespace(monotonic=lambda: engine.num_steps * 0.00101)
    monkeypatch.setattr(engine_process, "time", clock)
    inbox = SimpleQueue()
    server = engine_process._EngineServer(engine, mock.Mock(), inbox)
    message = AddRequest(
        prompts=random_prompts([1] * NUM_STREAMS),
        chat=None,
        sampling_options={"max_tokens": 45, "ignore_eos": True},
        field_names={},
        n=1,
        stream=True,
    )
    server._handle(server._prepare(message))
    if has_new_request:
        inbox.put(server._prepare(message))
    sent_at = [engine.num_steps for updated in server._loop if list(server._due_deltas(updated))]
    assert sent_at[2] - sent_at[1] == expected
