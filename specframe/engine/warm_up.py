"""A server's warm-up: whatever a request would do for the first time is done before it is ready.

Nothing here goes through the scheduler or tells a drafter of a request, so it leaves no trace.
"""

import contextlib
import time

import numpy as np
import torch
import triton

from specframe.core.chat_options import ChatOptions
from specframe.core.math_utils import cdiv
from specframe.core.sampling_params import SamplingParams
from specframe.engine.engine import Engine
from specframe.engine.input_processor import InputProcessor
from specframe.errors import SpecframeError, first_line
from specframe.executor.device import device_context
from specframe.executor.model_runner import ModelRunner
from specframe.logs import log
from specframe.scheduler.output import AdmittedRequest, NewPage, NewSnapshot
from specframe_kernels import SamplingRequest

_CHAT = [{"role": "user", "content": "Hi"}]
_TOOL = {"type": "function", "function": {"name": "wait", "parameters": {"type": "object"}}}


def warm_up(engine: Engine, *, max_logprobs: int) -> None:
    """For an idle engine. From then on, a step that still has to compile or capture says so."""
    assert not engine.has_requests
    started = time.perf_counter()
    _build_tokenizer_tables(engine.input_processor)
    runner = engine.runner
    if runner.graphs is None and engine.device.type == "cpu":
        return
    try:
        with torch.inference_mode(), device_context(engine.device):
            _upload_request_state(runner)
            runner.warm_up(engine.step_limits(), min(max_logprobs, runner.batch.vocab_size))
    except torch.OutOfMemoryError as error:
        raise SpecframeError(
            f"the largest step does not fit on {engine.device}; lower max_num_seqs, "
            f"max_num_batched_tokens or the cache's size: {first_line(error)}"
        ) from None
    triton.knobs.runtime.kernel_load_start_hook.add(warn_of_late_kernel)
    num_graphs = runner.graphs.num_graphs if runner.graphs else 0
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


def _upload_request_state(runner: ModelRunner) -> None:
    """torch loads a kernel on its first use. Each admission overwrites all of the slot's state."""
    batch = runner.batch
    sampling = SamplingRequest(seed=0, logit_bias={0: 1.0}, stop_token_ids=[0], constrained=True)
    for shift in range(batch.max_model_len.bit_length()):  # pinned memory comes in powers of two
        length = batch.max_model_len >> shift
        request = AdmittedRequest(
            request_id=-1,
            slot=0,
            pages=[0],
            token_ids=[0] * length,
            prompt_len=cdiv(length, 2),
            max_len=0,
        )
        runner.add_request(request, sampling, None)
    slot = batch.padding_slot
    runner.add_pages([NewPage(slot=slot, column=0, page=0)])
    if batch.states is not None and batch.states.size.num_snapshots:
        runner.add_snapshots([NewSnapshot(slot=slot, column=0, entry=0)])
    runner.set_grammar_masks([slot], np.full((1, 1, cdiv(batch.vocab_size, 32)), -1, np.int32))
