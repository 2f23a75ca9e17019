"""The adaptive draft length against plain decoding and against fixed lengths.

    python benchmarks/never_slower.py QUESTIONS.jsonl [--concurrency 1 8 64 256] [--sample N]
    python benchmarks/never_slower.py --large [--concurrency 1 8 64 256]

On SmolLM2-135M the good drafter is the bundled EAGLE-3 head, and the useless one is that head with
its output rows shuffled. On the 8B shape, both are simulated: 64 tokens after 1,024.
"""

import argparse
import contextlib
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from large_shape import EAGLE3, large_entry, without_prefill
from safetensors.torch import load_file, save_file

from specframe import TokenDrafter
from specframe.bench import report
from specframe.bench.lineup import Entrant, Entry, line_up
from specframe.bench.options import BenchOptions
from specframe.bench.run import race
from specframe.config.settings import load_settings

HEAD = Path(__file__).parents[1] / "examples" / "heads" / "eagle3"
GOOD_RATE = 0.7
LENGTHS = {"adaptive": {}} | {
    f"fixed {k}": {"adaptive": False, "num_speculative_tokens": k} for k in (1, 2, 3, 4)
}


class UselessDrafter(TokenDrafter):
    def propose(self, tokens: list[int], k: int) -> list[int]:
        return [0] * k


def small_lineup(model: str, options: BenchOptions, with_good: bool) -> list[Entrant]:
    def entry(speculative: dict[str, Any], drafter: TokenDrafter | None = None) -> Entry:
        arguments = {"model": model, "speculative_config": speculative}
        return Entry(load_settings(None, arguments), drafter)

    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(HEAD / "config.json", folder)
        tensors = load_file(HEAD / "model.safetensors")
        rows = tensors["lm_head.weight"]
        tensors["lm_head.weight"] = rows[torch.randperm(len(rows))]
        save_file(tensors, Path(folder, "model.safetensors"))
        entries = {
            "useless head": entry({"method": "eagle3", "model": folder}),
            "useless TokenDrafter": entry({}, UselessDrafter()),
        }
        if not with_good:  # shows what verifying four drafts costs
            entries["useless TokenDrafter, fixed 4"] = entry({"adaptive": False}, UselessDrafter())
        for name, keys in LENGTHS.items() if with_good else ():
            entries[f"good, {name}"] = entry({"method": "eagle3", "model": str(HEAD)} | keys)
        return line_up(entries, options)


def large_lineup(options: BenchOptions, with_good: bool) -> list[Entrant]:
    entries = {"useless head": large_entry(EAGLE3, 0.0, max_model_len=2048)}
    for name, keys in LENGTHS.items() if with_good else ():
        entries[f"good, {name}"] = large_entry(EAGLE3 | keys, GOOD_RATE, max_model_len=2048)
    return line_up(entries, options)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("questions", type=Path, nargs="?")
    source.add_argument("--large", action="store_true", help="the 8B shape")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 8, 64, 256])
    parser.add_argument("--sample", type=int, help="this many questions, evenly spaced")
    parser.add_argument("--only-useless", action="store_true", help="leave the good drafter out")
    args = parser.parse_args()

    common = {"concurrency": args.concurrency, "sample": args.sample}
    if args.large:
        options = BenchOptions(context=1024, max_tokens=64, **common)
        entrants = large_lineup(options, not args.only_useless)
    else:
        options = BenchOptions(prompts=args.questions, **common)
        entrants = small_lineup(args.model, options, not args.only_useless)
    with without_prefill(entrants) if args.large else contextlib.nullcontext():
        results = [each for level in args.concurrency for each in race(entrants, level, False)]
    report.print_tables(results, report.describe_machine(entrants[0].target))


if __name__ == "__main__":
    main()
