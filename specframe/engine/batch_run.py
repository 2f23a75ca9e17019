"""Running a list of prompts to their end, each with its choices."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from specframe.engine.logprobs import TokenText, with_attributes
from specframe.engine.loop import EngineLoop, Steppable
from specframe.engine.outputs import CompletionOutput, Output, Stats, output_of
from specframe.engine.request import EngineRequest

OnOutput = Callable[[int, Output], None] | None


def progress_bar(console: Console, *, transient: bool = False, disable: bool = False) -> Progress:
    """It leaves stdout alone, where the caller may be printing answers."""
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=transient,
        disable=disable,
        redirect_stdout=False,
    )


def run_batch(
    engine: Steppable,
    choices: Iterable[list[EngineRequest]],
    *,
    num_prompts: int,
    on_output: OnOutput,
    shows_progress: bool,
    token_text: TokenText,
) -> list[Output]:
    """`choices` makes each prompt's requests lazily, so that Ctrl-C in there is caught too."""
    groups: list[list[EngineRequest]] = []
    outputs: dict[int, Output] = {}
    progress = progress_bar(
        Console(stderr=True, quiet=not shows_progress), disable=not shows_progress
    )
    task = progress.add_task("generating", total=num_prompts)
    try:
        groups.extend(choices)
        indices = {request: index for index, group in enumerate(groups) for request in group}
        with progress, EngineLoop(engine, indices) as loop:
            for updated in loop:
                for index in (indices[request] for request in updated if request.is_finished):
                    if index not in outputs and all(each.is_finished for each in groups[index]):
                        outputs[index] = _merge(groups[index], token_text)
                        progress.advance(task)
                        if on_output is not None:
                            on_output(index, outputs[index])
    except KeyboardInterrupt as interrupt:
        groups += [[]] * (num_prompts - len(groups))
        vars(interrupt)["outputs"] = [_merge(group, token_text) for group in groups]
        raise
    return [outputs[index] for index in range(num_prompts)]


def _merge(group: Sequence[EngineRequest], token_text: TokenText) -> Output:
    """One prompt's output. Ctrl-C can come before its requests are made, or have been added."""
    choices = [_choice(request, token_text) for request in group] or [_never_started()]
    if not group or (first := group[0].output.result) is None:
        return output_of(choices, prompt=None, prompt_token_ids=[], prompt_logprobs=None)
    num_top = group[0].num_prompt_logprobs
    prompt_logprobs = first.prompt_logprobs and [
        row and with_attributes(row, num_top, token_text) for row in first.prompt_logprobs
    ]
    return output_of(
        choices,
        prompt=first.prompt,
        prompt_token_ids=first.prompt_token_ids,
        prompt_logprobs=prompt_logprobs,
    )


def _choice(request: EngineRequest, token_text: TokenText) -> CompletionOutput:
    if request.output.result is None:
        return _never_started()
    (choice,) = request.output.result.outputs
    if choice.logprobs is None:
        return choice
    num_top = request.num_logprobs or 0
    logprobs = [with_attributes(row, num_top, token_text) for row in choice.logprobs]
    return replace(choice, logprobs=logprobs)


def _never_started() -> CompletionOutput:
    return CompletionOutput(
        index=0,
        text="",
        reasoning=None,
        tool_calls=[],
        token_ids=[],
        finish_reason="abort",
        stop_reason=None,
        error=None,
        logprobs=None,
        cumulative_logprob=None,
        stats=Stats(),
    )
