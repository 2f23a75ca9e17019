"""Requests of every kind, and the modes to send them to, for the tests of the warm-up."""

import itertools
import random
from dataclasses import replace

from specframe import SamplingParams
from specframe.engine.loop import EngineLoop
from specframe.spec_decode.draft_length import SizeChoice
from support.models import random_prompts

BASE = SamplingParams(max_tokens=12, ignore_eos=True, seed=5)
PARAMS = [
    replace(BASE, temperature=0),
    BASE,
    replace(BASE, top_k=9, top_p=0.9),
    replace(BASE, temperature=0, logprobs=0),
    replace(BASE, logprobs=3),
    replace(BASE, frequency_penalty=0.7, logit_bias={4: 3.0}),
    replace(BASE, regex="[a-c]{3}, and then [a-c]{4}", max_tokens=20),
    replace(BASE, temperature=0, allowed_token_ids=[7, 8], prediction="'(" * 8),
    replace(BASE, temperature=0, prompt_logprobs=2),
]
TREE = {"max_total_draft_tokens": 11}


def mode_settings(mode, tiny):
    itself = {"method": "draft_target", "model": tiny, "num_speculative_tokens": 3}
    ngram = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1}
    speculative = {
        "plain": None,
        "ngram": ngram,
        "itself": itself,
        "rejection": itself | {"acceptance": "rejection", "adaptive": False},
        "tree": itself | TREE | {"adaptive": False},
        "cascade": [ngram, itself],
        "merged": [ngram | TREE, itself],
    }
    return {"speculative_config": speculative[mode], "max_num_seqs": 4, "max_model_len": 64}


def try_every_draft_size(engine):
    sizes = itertools.cycle(engine.draft_length.sizes(1))
    engine.draft_length.choose = lambda batch_size: SizeChoice(next(sizes))


def run_traffic(llm, prompts):
    """Each kind of request alone, and then all kinds as they arrive beside each other."""
    outputs = [llm.generate(prompts[:1], params)[0] for params in PARAMS]
    pairs = zip(prompts, itertools.cycle(PARAMS))
    requests = [llm._make_request(prompt, params, is_chat=False) for prompt, params in pairs]
    waiting = list(requests)
    arrivals = random.Random(0)
    with EngineLoop(llm._engine) as loop:
        while waiting:
            loop.add(waiting.pop())
            for _ in loop:
                while waiting and arrivals.random() < 0.3:
                    loop.add(waiting.pop())
    return outputs + [request.output.result for request in requests]


def prompts_up_to(longest):
    return random_prompts(random.Random(0).choices(range(1, longest), k=18))
