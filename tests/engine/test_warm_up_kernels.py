"""Without a GPU: a warm-up launches each variant of a kernel that Triton would compile apart."""

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from specframe.engine.warm_up import warm_up
from support.backends import TRITON
from support.graphs import WITH_GRAPHS
from support.models import tiny_llm
from support.traffic import mode_settings, prompts_up_to, run_traffic, try_every_draft_size

pytestmark = pytest.mark.skipif(TRITON.device == "cuda", reason="a GPU counts its real kernels")
# They take most of the interpreter's time, and nothing here depends on their results.
SLOW_MODULES = ("attention_portable", "attention_splits", "pointwise", "rotary")


def specialization(kernel, name, value):
    if name.isupper() or value is None:
        return value
    if name in (kernel.kwargs.get("do_not_specialize") or ()):
        return "any"
    by_alignment = name not in (kernel.kwargs.get("do_not_specialize_on_alignment") or ())
    if isinstance(value, torch.Tensor):
        return value.dtype, by_alignment and value.data_ptr() % 16 == 0
    return isinstance(value, int) and (value == 1, by_alignment and value % 16 == 0)


@pytest.mark.parametrize("mode", ["plain", "merged"])
def test_no_request_needs_a_new_variant(tiny, mode, monkeypatch):
    run = InterpretedFunction.run
    variants = set()

    def record(kernel, *, grid, warmup, **arguments):
        kinds = (specialization(kernel, *argument) for argument in arguments.items())
        variants.add((kernel.fn.__name__, *kinds))

    def record_and_run(kernel, **arguments):
        record(kernel, **arguments)
        if not kernel.fn.__module__.endswith(SLOW_MODULES):
            run(kernel, **arguments)

    # The warm-up's kernels are too many to interpret, so their outputs must start as valid indices.
    monkeypatch.setattr(InterpretedFunction, "run", record)
    monkeypatch.setattr(torch, "empty", torch.zeros)
    monkeypatch.setattr(torch, "empty_like", torch.zeros_like)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    settings = mode_settings(mode, tiny) | {"max_model_len": 256, "max_num_batched_tokens": 300}
    with TRITON.active():
        llm = tiny_llm(tiny, platform=WITH_GRAPHS, dtype="float16", **settings)
        warm_up(llm._engine, max_logprobs=5)
        warmed_up = set(variants)
        variants.clear()
        monkeypatch.setattr(InterpretedFunction, "run", record_and_run)
        try_every_draft_size(llm._engine)
        run_traffic(llm, prompts_up_to(230))
    assert variants
    assert variants - warmed_up == set()
