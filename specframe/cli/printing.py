"""What `specframe generate` prints."""

import json
import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

import typer
from rich.console import Console

from specframe.cli.draft_colours import coloured, print_legend
from specframe.cli.terminal import for_stdout
from specframe.config.prompt_files import FilePrompt
from specframe.core.sampling_params import SamplingParams
from specframe.engine.batch_run import progress_bar
from specframe.engine.outputs import Output
from specframe.errors import SpecframeError
from specframe.llm import LLM, drafts_trees, stream_with_origins


def print_stream(llm: LLM, prompt: FilePrompt, params: SamplingParams, as_json: bool) -> None:
    first_token_time = math.inf
    for piece in llm.stream(prompt, params):
        first_token_time = min(first_token_time, time.perf_counter())
        if not as_json:
            print(for_stdout(piece.text), end="", flush=True)
    seconds = time.perf_counter() - first_token_time
    output = piece.output
    assert output is not None
    if as_json or output.token_ids:
        print(_as_json(output) if as_json else "", flush=True)
    if output.error:
        raise SpecframeError(output.error)
    rate = (len(output.token_ids) - 1) / seconds
    print(f"{_summary([output])}, {rate:.1f} tok/s", file=sys.stderr)


def print_coloured(llm: LLM, prompts: Sequence[FilePrompt], params: SamplingParams) -> None:
    outputs = []
    started = time.perf_counter()
    print_legend(has_trees=drafts_trees(llm))
    for index, prompt in enumerate(prompts):
        for piece in stream_with_origins(llm, prompt, params):
            print(coloured(piece), end="", flush=True)
        assert piece.output is not None
        outputs.append(piece.output)
        _print_output(index, replace(outputs[-1], text=""), as_json=False)
    _conclude(outputs, time.perf_counter() - started)


def print_batch(
    run: Callable[..., list[Output]],
    prompts: Sequence[FilePrompt],
    params: SamplingParams,
    as_json: bool,
) -> None:
    """Answers are printed in the file's order, each as soon as those before it are."""
    console = Console(stderr=True)
    progress = progress_bar(console, transient=True)
    task = progress.add_task("generating", total=len(prompts))
    ended: dict[int, Output] = {}
    num_printed = 0

    def on_output(index: int, output: Output) -> None:
        nonlocal num_printed
        ended[index] = output
        progress.advance(task)
        if num_printed in ended and console.is_terminal:
            progress.stop()  # or the bar would be drawn over the text
        while num_printed in ended:
            _print_output(num_printed, ended.pop(num_printed), as_json)
            num_printed += 1
        if console.is_terminal:
            progress.start()

    started = time.perf_counter()
    try:
        with progress:
            outputs = run(prompts, params, on_output=on_output)
    except KeyboardInterrupt as interrupt:
        _print_the_rest(getattr(interrupt, "outputs", []), num_printed, as_json)
        raise
    _conclude(outputs, time.perf_counter() - started)


def _print_the_rest(outputs: Sequence[Output], first: int, as_json: bool) -> None:
    """Up to the last finished answer. Those cut short before it keep the others in their places."""
    finished = [index for index, output in enumerate(outputs) if output.finish_reason != "abort"]
    for index in range(first, max(finished, default=-1) + 1):
        _print_output(index, outputs[index], as_json)
    print(f"interrupted: {len(finished)} answers were finished", file=sys.stderr)


def _conclude(outputs: Sequence[Output], seconds: float) -> None:
    rate = sum(len(output.token_ids) for output in outputs) / seconds
    print(f"{_summary(outputs)}, {rate:.1f} tok/s with prefill", file=sys.stderr)
    if any(output.error for output in outputs):
        raise typer.Exit(2)


def _print_output(index: int, output: Output, as_json: bool) -> None:
    if output.error or output.finish_reason == "abort":
        print(f"error: prompt {index + 1}: {output.error or 'cut short'}", file=sys.stderr)
    print(_as_json(output) if as_json else for_stdout(f"{output.text}\n"), flush=True)


def _as_json(output: Output) -> str:
    """Without the prompt, and without `outputs`, whose only choice would repeat the rest."""
    values = asdict(replace(output, outputs=[], prompt_token_ids=[]))
    for name in ("outputs", "prompt", "prompt_token_ids", "tool_calls"):
        del values[name]
    if output.reasoning is None:
        del values["reasoning"]
    return json.dumps(values)


def _summary(outputs: Sequence[Output]) -> str:
    """Tokens per step leaves out each first token, which comes from the prefill."""
    started = [output for output in outputs if output.token_ids]
    tokens = sum(len(output.token_ids) for output in started)
    steps = sum(output.stats.steps - 1 for output in started)
    per_step = (tokens - len(started)) / steps if steps else 1.0
    return f"{tokens} tokens, {per_step:.2f} tokens per step"
