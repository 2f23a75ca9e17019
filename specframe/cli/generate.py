"""`specframe generate`: its flags."""

import gc
from pathlib import Path
from typing import Annotated

from typer import Option

from specframe.cli import flags
from specframe.core.garbage import paused_gc
from specframe.errors import SpecframeError


def generate(
    model: flags.Model = None,
    config: flags.Config = None,
    method: flags.Method = None,
    prompt: Annotated[list[str] | None, Option(help="One prompt. Its answer is streamed.")] = None,
    prompts: Annotated[
        Path | None, Option(help="A file of prompts: text lines, JSON, JSONL, CSV, TSV or YAML.")
    ] = None,
    max_tokens: Annotated[int, Option(help="The most tokens in each answer.")] = 256,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 1.0,
    seed: Annotated[int | None, Option(help="The same seed gives the same text.")] = None,
    raw: Annotated[bool, Option("--raw", help="Do not apply the chat template.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print each output as a JSON line.")] = False,
    show_drafts: Annotated[
        bool, Option("--show-drafts", help="Colour accepted drafts, corrections and bonus tokens.")
    ] = False,
    trust_remote_code: flags.TrustRemoteCode = False,
    tensor_parallel_size: flags.TensorParallelSize = None,
) -> None:
    """Generate text. Answers go to stdout; logs, progress and speed go to stderr."""
    if (prompt is None) == (prompts is None):
        raise SpecframeError("give either --prompt TEXT or --prompts FILE")
    if len(prompt or ()) > 1:
        raise SpecframeError("--prompt is given more than once; put several in a --prompts FILE")
    if show_drafts and as_json:
        raise SpecframeError("--show-drafts colours text, and --json prints none: give one")
    with paused_gc():  # one collection at the end, in place of many over torch's objects
        from pydantic import ValidationError

        from specframe.cli.printing import print_batch, print_coloured, print_stream
        from specframe.config.prompt_files import FilePrompt, read_prompts, under_template
        from specframe.config.settings import load_settings
        from specframe.config.validation import describe
        from specframe.core.sampling_params import SamplingParams
        from specframe.llm import start_llm

        given: list[FilePrompt] = [*(prompt or ())] if prompts is None else read_prompts(prompts)
        inputs = [under_template(each, raw) for each in given]
        try:
            params = SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=seed)
        except ValidationError as error:
            raise SpecframeError(describe(error)) from None
        arguments = flags.as_arguments(model, method, trust_remote_code)
        arguments["tensor_parallel_size"] = tensor_parallel_size
        # One prompt needs no graphs for larger batches.
        defaults = {"max_num_seqs": 1} if len(inputs) == 1 else {}
        llm = start_llm(load_settings(config, arguments, defaults=defaults))
        gc.collect()
    if show_drafts:
        print_coloured(llm, inputs, params)
    elif prompts is None:
        print_stream(llm, inputs[0], params, as_json)
    else:
        print_batch(llm.generate if raw else llm.chat, inputs, params, as_json)
