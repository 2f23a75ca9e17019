"""How many answers equal plain decoding's in bf16, with default settings. Needs a GPU.

    python benchmarks/same_text.py QUESTIONS.jsonl CONFIG [CONFIG ...]

Each config answers at concurrency 1, 64 and 256, greedy and seeded. At 64 the adaptive policy would
choose chains, so it also answers there with its full draft size. The reference is plain decoding
of the first config's model at concurrency 32, with small prefill chunks and a KV pool that forces
preemption.
"""

import sys
from pathlib import Path

import torch

from specframe import LLM, SamplingParams
from specframe.config.prompt_files import read_prompts, under_template
from specframe.config.settings import load_settings


def generate_all(llms: list[LLM], chats: list, temperature: float) -> list[list[list[int]]]:
    """The engines take turns, each on its own stream: one alone leaves most of the GPU idle."""
    params = [
        SamplingParams(max_tokens=128, temperature=temperature, seed=n) for n in range(len(chats))
    ]
    requests = [
        [
            llm._engine.input_processor.process(*pair, is_chat=True)
            for pair in zip(chats, params, strict=True)
        ]
        for llm in llms
    ]
    for llm, own in zip(llms, requests, strict=True):
        for request in own:
            llm._engine.add(request)
    device_module = torch.get_device_module(llms[0]._engine.device)
    device_module.synchronize()
    streams = {llm._engine: device_module.Stream() for llm in llms}
    while busy := [engine for engine in streams if engine.has_requests]:
        for engine in busy:
            with device_module.stream(streams[engine]):
                engine.step()
    return [[request.output.result.token_ids for request in own] for own in requests]


def main(questions: Path, configs: list[Path]) -> None:
    chats = [under_template(prompt, raw=False) for prompt in read_prompts(questions)]
    model = load_settings(configs[0], {}).engine.model
    tight = {"max_num_seqs": 32, "max_num_batched_tokens": 300, "num_pages": 520}
    llms = {"plain": LLM(model, enable_prefix_caching=False, **tight)}
    for path in configs:
        for concurrency, adaptive in ((1, True), (64, True), (64, False), (256, True)):
            name = f"{path.stem} at {concurrency}{'' if adaptive else ', fixed'}"
            llms[name] = LLM.from_config(
                path,
                speculative_config={"adaptive": adaptive},
                max_num_seqs=concurrency,
                num_pages=max(32 * concurrency, 512),
            )
    for label, temperature in (("greedy", 0.0), ("seeded", 0.8)):
        plain, *others = generate_all(list(llms.values()), chats, temperature)
        for name, answers in zip(list(llms)[1:], others, strict=True):
            same = sum(ours == theirs for ours, theirs in zip(answers, plain, strict=True))
            print(f"{label}, {name}: {same} of {len(plain)}", flush=True)
    print(f"the reference was preempted {llms['plain']._engine.stats().num_preemptions} times")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), [Path(each) for each in sys.argv[2:]])
