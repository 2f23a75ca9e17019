"""Checks that a model gives transformers' logprobs, and the same bits however it is batched."""

import torch

from specframe import SamplingParams
from support.drafters import Oracle
from support.models import VOCAB, random_prompts, tiny_llm


@torch.no_grad()
def assert_logprobs_match(llm, model, prompts, tolerance=1e-4):
    params = SamplingParams(max_tokens=6, seed=1, ignore_eos=True, logprobs=VOCAB)
    for prompt, output in zip(prompts, llm.generate(prompts, params), strict=True):
        logits = model(torch.tensor([prompt + output.token_ids])).logits[0, len(prompt) - 1 : -1]
        actual = torch.tensor([[row[token] for token in range(VOCAB)] for row in output.logprobs])
        torch.testing.assert_close(actual, logits.log_softmax(-1), atol=tolerance, rtol=0)


def assert_reproducible_in_bf16(folder, **settings):
    """Eager requests, one at a time, against a batch with drafts and chunks in CUDA graphs."""
    settings |= {"device": "cuda", "dtype": "bfloat16"}  # where it is the default
    prompts = random_prompts([3, 40, 9, 17, 200, 130])
    params = SamplingParams(max_tokens=30, seed=1, ignore_eos=True, logprobs=2)
    alone = tiny_llm(folder, max_num_seqs=1, enforce_eager=True, **settings)
    expected = alone.generate(prompts, params)
    llm = tiny_llm(folder, Oracle(prompts, expected, 0.7), max_num_batched_tokens=96, **settings)
    for _ in ("capture", "replay"):
        outputs = llm.generate(prompts, params)
        assert [each.token_ids for each in outputs] == [each.token_ids for each in expected]
        assert [each.logprobs for each in outputs] == [each.logprobs for each in expected]
