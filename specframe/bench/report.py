"""A benchmark's figures as tables, as JSON and as a plot."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.markup import escape
from rich.table import Table
from rich.text import Text

from specframe.bench.options import BenchOptions
from specframe.bench.results import DraftSizeShare, Result
from specframe.contract.context import Target

FORMAT_VERSION = 1
_MIN_WAVES_FOR_INTERVAL = 5
_SIZES_SHOWN = 3


def describe_machine(target: Target) -> str:
    dtype = str(target.dtype).removeprefix("torch.")
    device = f"CPU, {torch.get_num_threads()} threads"
    if target.device.type == "cuda":
        device = torch.cuda.get_device_name(target.device)
    ranks = f", {target.mapping.size} ranks" if target.mapping.size > 1 else ""
    return f"{device}, {dtype}{ranks}"


def print_tables(results: Sequence[Result], machine: str) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = max(console.width, 200)
    console.print(Text(machine))
    for rows_of in (_overall, _latency, _drafting, _by_group):
        header, *rows = rows_of(results)
        table = Table(*map(escape, header), box=box.MARKDOWN)
        for row in rows:
            table.add_row(*map(Text, row))
        if rows:
            console.print(table)
    for note in dict.fromkeys(_notes(results)):
        console.print(Text(f"note: {note}"))


def write_json(results: Sequence[Result], machine: str, options: BenchOptions, path: Path) -> None:
    contents = {
        "version": FORMAT_VERSION,
        "machine": machine,
        "options": options.model_dump(mode="json"),
        "results": [asdict(result) for result in results],
    }
    path.write_text(json.dumps(contents, indent=1) + "\n")


def write_plot(results: Sequence[Result], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4), layout="tight")
    by_concurrency, by_group = figure.subplots(1, 2)
    levels = sorted({result.concurrency for result in results})
    labels = list(dict.fromkeys(map(_label, results)))
    bar_width = 0.8 / len(labels)
    for index, label in enumerate(labels):
        series = [result for result in results if _label(result) == label]
        colour = f"C{index}"
        concurrencies = [result.concurrency for result in series]
        speed_ups = [result.speed_up for result in series]
        by_concurrency.plot(concurrencies, speed_ups, marker="o", color=colour, label=label)
        for result in series:
            if result.waves >= _MIN_WAVES_FOR_INTERVAL:
                by_concurrency.vlines(result.concurrency, *result.speed_up_interval, color=colour)
        groups = next(result.groups for result in series if result.concurrency == levels[0])
        places = [place - 0.4 + (index + 0.5) * bar_width for place in range(len(groups))]
        by_group.bar(places, [group.speed_up for group in groups.values()], bar_width, color=colour)
        by_group.set_xticks(range(len(groups)), list(groups), rotation=15)
    by_concurrency.set(xscale="log", xlabel="concurrency", ylabel="speed-up over plain", ylim=0)
    by_concurrency.set_xticks(levels, map(str, levels))
    by_concurrency.minorticks_off()
    by_concurrency.legend(loc="upper left", bbox_to_anchor=(1, 1))
    by_group.set_title(f"by task, at concurrency {levels[0]}", fontsize="medium")
    figure.suptitle(machine)
    figure.savefig(path, dpi=90)


def _label(result: Result) -> str:
    return f"{result.name} (simulated)" if result.simulated else result.name


def _overall(results: Sequence[Result]) -> Iterator[list[str]]:
    yield [
        "",
        "concurrency",
        "tok/s",
        "speed-up (95% CI)",
        "acceptance length",
        "same text",
    ]
    for result in results:
        low, high = result.speed_up_interval
        interval = f" ({low:.2f}-{high:.2f})" if result.waves >= _MIN_WAVES_FOR_INTERVAL else ""
        num_equal = result.answers_equal_to_plain
        yield [
            _label(result),
            str(result.concurrency),
            f"{result.tokens_per_second:,.1f}",
            f"{result.speed_up:.2f}{interval}",
            f"{result.tokens_per_step:.2f}",
            "" if num_equal is None else f"{num_equal} of {result.answers}",
        ]


def _latency(results: Sequence[Result]) -> Iterator[list[str]]:
    yield [
        "",
        "concurrency",
        "tok/s with prefill",
        "TTFT p50 / p99, ms",
        "TPOT p50 / p99, ms",
        "draft size",
    ]
    for result in results:
        yield [
            _label(result),
            str(result.concurrency),
            f"{result.tokens_per_second_with_prefill:,.1f}",
            f"{result.ttft_ms.p50:,.1f} / {result.ttft_ms.p99:,.1f}",
            f"{result.tpot_ms.p50:,.2f} / {result.tpot_ms.p99:,.2f}",
            ", ".join(map(_draft_size, result.draft_sizes[:_SIZES_SHOWN])) if result.drafts else "",
        ]


def _draft_size(size: DraftSizeShare) -> str:
    name = f"chain of {size.depth}" if size.depth else "none"
    if size.nodes:
        name = f"tree of {size.nodes}, depth {size.depth}"
    return f"{name} ({size.share:.0%})"


def _drafting(results: Sequence[Result]) -> Iterator[list[str]]:
    yield ["", "concurrency", "draft, ms", "target, ms", "verify, ms", "accepted by position"]
    for result in (result for result in results if result.ms_by_phase):
        accepted = "; ".join(_acceptance(result, drafter) for drafter in result.drafts)
        times = (f"{milliseconds:.3f}" for milliseconds in result.ms_by_phase.values())
        yield [_label(result), str(result.concurrency), *times, accepted]


def _acceptance(result: Result, drafter: str) -> str:
    if not result.drafts[drafter]:
        return f"{drafter}: nothing drafted"
    by_position = list(result.acceptance_by_position[drafter])
    while len(by_position) > 1 and not by_position[-1]:  # those may never have been drafted
        by_position.pop()
    shares = " ".join(f"{share:.0%}" for share in by_position)
    return f"{drafter} {shares} of {result.drafts[drafter]:,} drafts"


def _notes(results: Sequence[Result]) -> Iterator[str]:
    for result in results:
        where = f"at concurrency {result.concurrency}"
        if result.waves < _MIN_WAVES_FOR_INTERVAL:
            yield (
                f"{result.waves} waves {where} are too few for a confidence interval; "
                f"--sample {_MIN_WAVES_FOR_INTERVAL * result.concurrency} gives enough"
            )
        if result.drafts and not any(result.drafts.values()):
            yield f"{result.name} drafted nothing {where}, so that row shows no speculation"


def _by_group(results: Sequence[Result]) -> Iterator[list[str]]:
    groups = list(results[0].groups)
    yield ["speed-up (acceptance length)", "concurrency", *groups]
    if len(groups) == 1:
        return
    for result in results:
        own = [result.groups.get(name) for name in groups]
        cells = (f"{x.speed_up:.2f} ({x.tokens_per_step:.2f})" if x else "" for x in own)
        yield [_label(result), str(result.concurrency), *cells]
