"""A server's warm-up: whatever a request would do for the first time is done before it is ready.

Nothing here goes through the scheduler or tells a drafter of a request, so it leaves no trace.
"""

import contextlib
import time

import torch
import triton

from specframe.core.chat_options import ChatOptions
from specframe.core.sampling_params import SamplingParams
from specframe.engine.engine import Engine
from specframe.engine.input_processor import InputProcessor
from specframe.errors import SpecframeError, first_line
from specframe.logs import log

_CHAT = [{"role": "user", "content": "Hi"}]
_TOOL = {"type": "function", "function": {"name": "wait", "parameters": {"type": "object"}}}


def warm_up(engine: Engine, *, max_logprobs: int) -> None:
    """For an idle engine. From then on, a step that still has to compile or capture says so."""
    assert not engine.has_requests
    started = time.perf_counter()
    _build_tokenizer_tables(engine.input_processor)
    if not engine.has_first_use_costs:
        return
    try:
        num_graphs = engine.warm_up(max_logprobs)
    except torch.OutOfMemoryError as error:
        raise SpecframeError(
            f"the largest step does not fit on {engine.device}; lower max_num_seqs, "
            f"max_num_batched_tokens or the cache's size: {first_line(error)}"
        ) from None
    triton.knobs.runtime.kernel_load_start_hook.add(warn_of_late_kernel)
    log.info("warmed up", graphs=num_graphs, seconds=round(time.perf_counter() - started, 1))


def warn_of_late_kernel(module: object, function: object, name: str, *_: object) -> None:
    log.warning("a step waits for a kernel that the warm-up missed", kernel=name)


def _build_tokenizer_tables(processor: InputProcessor) -> None:
    """The chat template and the grammars' vocabularies hold the GIL while they are built."""
    plain = SamplingParams(seed=0)  # without a seed, a request would draw one from the engine's
    requests = [
        ("Hi", SamplingParams(seed=0, json_schema={"type": "object"}), None),
        (_CHAT, plain, ChatOptions()),
        (_CHAT, plain, ChatOptions.from_arguments(tools=[_TOOL], tool_choice="required")),
    ]
    for prompt, params, chat in requests:
        with contextlib.suppress(SpecframeError):  # the model has no use for it
            processor.process_choices(prompt, params, chat)
