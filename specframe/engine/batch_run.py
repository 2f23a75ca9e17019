"""Running a list of prompts to their end, each with its choices."""

from collections.abc import Callable, Iterable, Sequence

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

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
                        outputs[index] = _merge(groups[index])
                        progress.advance(task)
                        if on_output is not None:
                            on_output(index, outputs[index])
    except KeyboardInterrupt as interrupt:
        groups += [[]] * (num_prompts - len(groups))
        vars(interrupt)["outputs"] = [_merge(group) for group in groups]
        raise
    return [outputs[index] for index in range(num_prompts)]


def _merge(group: Sequence[EngineRequest]) -> Output:
    results = [request.output.result or _never_started() for request in group]
    first, *others = results or [_never_started()]
    if not others:
        return first
    return output_of(
        [result.outputs[0] for result in results],
        prompt=first.prompt,
        prompt_token_ids=first.prompt_token_ids,
        prompt_logprobs=first.prompt_logprobs,
    )


def _never_started() -> Output:
    choice = CompletionOutput(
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
    return output_of([choice], prompt=None, prompt_token_ids=[], prompt_logprobs=None)
