"""What a `prediction` and a grammar's forced text gain, and what prompt logprobs cost in memory.

Each part prints its own lines. One that fails prints its error, and the others still run.
"""

import argparse
import functools
import json
import re
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from specframe import LLM, Output, SamplingParams
from specframe.engine.request import EngineRequest

ANSWER_TOKENS = 200
NUM_EDITS = 5
QUESTION = "Explain in detail how a suspension bridge is built, from the survey to the opening."
REPLACEMENTS = ("marmalade", "seven", "quietly blue", "a kettle", "xylophone")
UNRELATED = (
    "To make the soup, peel the carrots and the onions, and cut them into small pieces. Heat the "
    "oil in a large pot, and add the onions first. When they are soft, add the carrots, the stock "
    "and a little salt. It is best to let the soup simmer for half an hour, so that the flavours "
    "have time to blend. In the meantime, toast the bread and grate the cheese. The soup can be "
    "kept in the fridge for three days, and it also freezes well. This is one of the simplest "
    "dishes that there are, and most of the work is done by the stove. If the soup is too thick, "
    "thin it with water, and if it is too thin, let it boil for a few minutes without the lid. "
    "Serve it in warm bowls, with the bread on the side and the cheese on top."
)
JSON_QUESTION = "Describe a made-up person as JSON. Keep each value to one word or one number."
_WORD = {"type": "string", "maxLength": 12}
_FIELDS = {
    "first_name": _WORD,
    "last_name": _WORD,
    "age": {"type": "integer", "minimum": 0, "maximum": 99},
    "city": _WORD,
    "country": _WORD,
    "occupation": _WORD,
    "is_married": {"type": "boolean"},
    "children": {"type": "integer", "minimum": 0, "maximum": 9},
    "eye_color": {"enum": ["blue", "brown", "green"]},
    "hobby": _WORD,
}
SCHEMA = {
    "type": "object",
    "properties": _FIELDS,
    "required": list(_FIELDS),
    "additionalProperties": False,
}
SCORED_TOKENS = 8192
WIDE_MODEL = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 2 * SCORED_TOKENS,
}

Run = Callable[[], Output]


def answer(llm: LLM, question: str, params: SamplingParams) -> Output:
    (output,) = llm.chat([{"role": "user", "content": question}], params)
    if output.error:
        raise RuntimeError(output.error)
    return output


def compare(runs: dict[str, Run], rounds: int) -> None:
    """The first run is plain decoding. They take turns, so that a drift in speed hits all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    outputs = {}
    # A graph is captured on its second use, so the first two rounds on a GPU are not timed.
    num_warm_ups = 2 if torch.cuda.is_available() else 0
    for _ in range(num_warm_ups + rounds):
        for name, run in runs.items():
            started = time.perf_counter()
            outputs[name] = run()
            seconds[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(each[num_warm_ups:]) for name, each in seconds.items()}
    plain = next(iter(runs))
    for name, output in outputs.items():
        num_tokens = len(output.token_ids)
        stats = output.stats
        speedup = medians[plain] / medians[name]
        print(
            f"{name}: {num_tokens} tokens in {stats.steps} steps "
            f"({num_tokens / stats.steps:.2f} a step), {stats.accepted} of {stats.drafted} drafts "
            f"accepted, {medians[name] * 1000:.1f} ms, {speedup:.3f}x plain, "
            f"same text: {output.token_ids == outputs[plain].token_ids}",
            flush=True,
        )


def with_edits(text: str) -> str:
    """`text` with words replaced at evenly spaced places."""
    words = text.split(" ")
    for index, replacement in enumerate(REPLACEMENTS, 1):
        words[len(words) * index // (NUM_EDITS + 1)] = replacement
    return " ".join(words)


def predictions(llm: LLM, rounds: int) -> None:
    plain = SamplingParams(max_tokens=ANSWER_TOKENS, temperature=0, ignore_eos=True)
    text = answer(llm, QUESTION, plain).text
    cases = {
        "plain": plain,
        "prediction with five edits": replace(plain, prediction=with_edits(text)),
        "useless prediction": replace(plain, prediction=UNRELATED),
    }
    runs = {name: functools.partial(answer, llm, QUESTION, each) for name, each in cases.items()}
    compare(dict(runs), rounds)


def forced_text(llm: LLM, rounds: int) -> None:
    params = SamplingParams(max_tokens=ANSWER_TOKENS, temperature=0, json_schema=SCHEMA)
    drafted = functools.partial(answer, llm, JSON_QUESTION, params)

    def plain() -> Output:
        with mock.patch.object(EngineRequest, "own_draft", return_value=None):
            return drafted()

    compare({"ten keys, plain": plain, "ten keys, forced text drafted": drafted}, rounds)
    print(drafted().text)


def peak_bytes(run: Callable[[], object], *, on_gpu: bool) -> int:
    """Of torch's GPU memory, or of the process's resident memory."""
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated()
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    run()
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def prompt_logprobs() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(WIDE_MODEL))
        llm = LLM(
            folder,
            load_format="dummy",
            max_num_seqs=1,
            enforce_eager=True,
            enable_prefix_caching=False,
        )
    prompt = torch.randint(WIDE_MODEL["vocab_size"], (SCORED_TOKENS,)).tolist()
    on_gpu = llm._engine.device.type == "cuda"
    peaks = []
    for top_n in (None, 20):
        params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=top_n)
        peaks.append(peak_bytes(functools.partial(llm.generate, [prompt], params), on_gpu=on_gpu))
    plain, scored = peaks
    print(
        f"prompt logprobs, the top 20 for {SCORED_TOKENS} tokens of {WIDE_MODEL['vocab_size']} "
        f"ids: the peak grows by {(scored - plain) / 2**20:.0f} MiB from {plain / 2**20:.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each case")
    parser.add_argument("--only", choices=["prediction", "json", "memory"])
    arguments = parser.parse_args()
    llm = functools.cache(lambda: LLM(arguments.model, max_num_seqs=1, max_model_len=512))
    parts = {
        "prediction": lambda: predictions(llm(), arguments.rounds),
        "json": lambda: forced_text(llm(), arguments.rounds),
        "memory": prompt_logprobs,
    }
    failed = []
    for name in [arguments.only] if arguments.only else parts:
        try:
            parts[name]()
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
