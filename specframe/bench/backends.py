"""The backends that run a wave of requests: our engine, or transformers."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from specframe.bench.workload import PHASE_TIMING_TOKENS, BenchRequest, with_output_len
from specframe.contract.context import Target
from specframe.engine.engine import Engine
from specframe.engine.loop import EngineLoop
from specframe.engine.request import EngineRequest
from specframe.errors import SpecframeError
from specframe.spec_decode.metrics import DraftCounts
from specframe.spec_decode.trees import DraftSize


@dataclass(frozen=True, kw_only=True)
class RequestResult:
    group: str
    token_ids: list[int]
    ttft_seconds: float
    seconds: float  # from the wave's start to its last token
    # These count from the moment when every request of the wave had its first token.
    decode_tokens: int
    decode_steps: int
    decode_seconds: float


class Backend(Protocol):
    def run(self, wave: list[BenchRequest]) -> list[RequestResult]: ...

    def run_untimed(self, wave: list[BenchRequest]) -> None: ...

    def draft_counts(self) -> dict[str, DraftCounts]: ...

    def draft_sizes(self) -> Counter[DraftSize]: ...

    def ms_by_phase(self, wave: list[BenchRequest]) -> dict[str, float]: ...


class EngineBackend:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def run(self, wave: list[BenchRequest]) -> list[RequestResult]:
        process = self.engine.input_processor.process
        requests = [process(each.token_ids, each.params, is_chat=False) for each in wave]
        if self.engine.device.type == "cuda":
            torch.cuda.synchronize(self.engine.device)
        started = time.perf_counter()
        decode_started = started
        first_token_times: dict[EngineRequest, float] = {}
        last_token_times: dict[EngineRequest, float] = {}
        with EngineLoop(self.engine, requests) as loop:
            updates = iter(loop)
            while len(first_token_times) < len(requests):
                updated = next(updates)
                decode_started = time.perf_counter()
                last_token_times |= dict.fromkeys(updated, decode_started)
                first_token_times = last_token_times | first_token_times
            tokens_before = {request: request.num_output_tokens for request in requests}
            steps_before = {request: request.output.stats.steps for request in requests}
            for updated in updates:
                last_token_times |= dict.fromkeys(updated, time.perf_counter())

        results = []
        for bench_request, request in zip(wave, requests, strict=True):
            output = request.output.result
            if output is None or output.error:
                raise SpecframeError(f"a request failed: {output and output.error}")
            result = RequestResult(
                group=bench_request.group,
                token_ids=output.token_ids,
                ttft_seconds=first_token_times[request] - started,
                seconds=last_token_times[request] - started,
                decode_tokens=len(output.token_ids) - tokens_before[request],
                decode_steps=output.stats.steps - steps_before[request],
                decode_seconds=max(last_token_times[request] - decode_started, 0.0),
            )
            results.append(result)
        return results

    def run_untimed(self, wave: list[BenchRequest]) -> None:
        """The adaptive draft length learns nothing from this run, whose text and times mislead."""
        with self.engine.without_learning():
            self.run(wave)

    def draft_counts(self) -> dict[str, DraftCounts]:
        return self.engine.stats().draft_counts

    def draft_sizes(self) -> Counter[DraftSize]:
        return self.engine.draft_sizes.copy()

    def ms_by_phase(self, wave: list[BenchRequest]) -> dict[str, float]:
        """Measured in a short run of its own, since timing the phases slows a step."""
        with self.engine.timing_phases() as timer:
            self.run_untimed(with_output_len(wave, PHASE_TIMING_TOKENS))
        seconds = timer.seconds
        seconds["draft"] += seconds["update"]
        phases = ("draft", "target", "verify") if timer.num_steps else ()
        return {phase: 1e3 * seconds[phase] / timer.num_steps for phase in phases}


class TransformersBackend:
    """transformers' own `generate`, without speculation and one request at a time."""

    def __init__(self, target: Target) -> None:
        from transformers import AutoModelForCausalLM, GenerationConfig

        from specframe.models.transformers_backend.loading import quietly

        checkpoint = target.checkpoint
        options = {"dtype": target.dtype, "trust_remote_code": checkpoint.trust_remote_code}
        with quietly():
            if checkpoint.random_weights:
                model = AutoModelForCausalLM.from_config(checkpoint.config, **options)
            else:
                model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, **options)
        self._model = model.to(target.device).eval()
        self._model.generation_config = GenerationConfig()  # neutral, like ours
        self._eos_ids = sorted(checkpoint.eos_token_ids)
        self._times: list[float] = []

    def run(self, wave: list[BenchRequest]) -> list[RequestResult]:
        (request,) = wave
        params = request.params
        inputs = torch.tensor([request.token_ids], device=self._model.device)
        sampling = {"do_sample": True, "temperature": params.temperature, "top_k": 0}
        self._times = []
        token_ids = self._model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=params.max_tokens,
            eos_token_id=None if params.ignore_eos else self._eos_ids or None,
            pad_token_id=0,
            streamer=self,
            **(sampling if params.temperature else {}),
        )[0, len(request.token_ids) :].tolist()
        started, first_token_time, *_ = self._times
        result = RequestResult(
            group=request.group,
            token_ids=token_ids,
            ttft_seconds=first_token_time - started,
            seconds=self._times[-1] - started,
            decode_tokens=len(token_ids) - 1,
            decode_steps=len(token_ids) - 1,
            decode_seconds=self._times[-1] - first_token_time,
        )
        return [result]

    def run_untimed(self, wave: list[BenchRequest]) -> None:
        self.run(wave)

    def put(self, tokens: Any) -> None:
        """transformers' streamer interface: called with the prompt, then with each token."""
        self._times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def draft_counts(self) -> dict[str, DraftCounts]:
        return {}

    def draft_sizes(self) -> Counter[DraftSize]:
        return Counter()

    def ms_by_phase(self, wave: list[BenchRequest]) -> dict[str, float]:
        return {}
