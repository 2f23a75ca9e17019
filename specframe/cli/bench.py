"""`specframe bench`: its flags."""

import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from specframe.cli import flags
from specframe.errors import SpecframeError

if TYPE_CHECKING:
    from specframe.config.settings import LoadedSettings


def bench(
    model: flags.Model = None,
    config: Annotated[list[Path] | None, Option(help="A config file to time. Repeatable.")] = None,
    method: Annotated[
        list[str] | None, Option(help="A mode to time as it comes. Repeatable.")
    ] = None,
    prompts: Annotated[
        Path | None, Option(help="Spec-Bench JSONL or a prompt file. Default: 8 built-in prompts.")
    ] = None,
    context: Annotated[int | None, Option(help="Use random prompts of this many ids.")] = None,
    sample: Annotated[int | None, Option(help="This many prompts, evenly spaced.")] = None,
    concurrency: Annotated[str, Option(help="Concurrent requests, such as 1,8,64.")] = "1",
    max_tokens: Annotated[int, Option(help="The most tokens in each answer.")] = 128,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    seed: Annotated[int, Option(help="Prompt i is sampled with this plus i.")] = 0,
    raw: Annotated[bool, Option("--raw", help="Do not apply the chat template.")] = False,
    transformers: Annotated[
        bool, Option("--transformers", help="Time its `generate` too.")
    ] = False,
    acceptance_rate: Annotated[
        float | None, Option(help="On random weights, keep each draft with this chance.")
    ] = None,
    json: Annotated[Path | None, Option(help="Write the figures to this file.")] = None,
    plot: Annotated[Path | None, Option(help="Draw them into this .png, .svg or .pdf.")] = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    tensor_parallel_size: flags.TensorParallelSize = None,
) -> None:
    """Time configs against plain decoding, in one interleaved run."""
    given = locals() | {"concurrency": concurrency.split(",")}
    _check_destinations(json, plot)
    from specframe.bench import report
    from specframe.bench.cases import BenchConfig, build_cases
    from specframe.bench.options import BenchOptions
    from specframe.bench.run import run_benchmark
    from specframe.config.validation import validate

    options = validate(BenchOptions, {key: given[key] for key in BenchOptions.model_fields})
    arguments = flags.as_arguments(model, None, trust_remote_code)
    arguments["tensor_parallel_size"] = tensor_parallel_size
    configs = {
        name: BenchConfig(settings=settings, acceptance_rate=options.acceptance_rate)
        for name, settings in _load_configs(arguments, config or [], method or []).items()
    }
    cases = build_cases(configs, options)

    machine = "; ".join(dict.fromkeys(report.describe_machine(case.target) for case in cases))
    results = [result for level in options.concurrency for result in run_benchmark(cases, level)]
    report.print_tables(results, machine)
    if json is not None:
        report.write_json(results, machine, options, json)
    if plot is not None:
        report.write_plot(results, machine, plot)


def _load_configs(
    arguments: dict[str, Any], paths: list[Path], methods: list[str]
) -> dict[str, "LoadedSettings"]:
    from specframe.config.settings import load_settings

    named: dict[str, LoadedSettings] = {}
    for path in paths:
        name = str(path) if path.stem in (*named, *methods, "plain", "transformers") else path.stem
        named[name] = load_settings(path, arguments)
    engine = arguments
    if named:  # beside config files, a bare method takes the first one's engine settings
        engine = next(iter(named.values())).engine.model_dump(exclude_unset=True)
    for name in methods:
        named[name] = load_settings(None, engine | {"speculative_config": [{"method": name}]})
    return named or {"configured": load_settings(None, engine)}


def _check_destinations(json: Path | None, plot: Path | None) -> None:
    """Before the run, which would otherwise be lost."""
    for path in filter(None, (json, plot)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise SpecframeError(f"cannot write {path}")
    if plot is not None and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SpecframeError(f"--plot must name a .png, .svg or .pdf file, got {plot}")
    if plot is not None and importlib.util.find_spec("matplotlib") is None:
        raise SpecframeError("--plot needs the `plot` extra; run: pip install matplotlib")
