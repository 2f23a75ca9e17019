"""Processing reaches the kernels as edits of the raw logits. No edit may be lost or linger."""

import math

import numpy as np
import pytest
import torch
import triton.language as tl

from specframe_kernels import (
    Features,
    SamplingBatchInfo,
    SamplingPools,
    SamplingRequest,
    count_tokens,
    process_logits,
    sample_tokens,
)
from specframe_kernels.sampling import filters
from specframe_kernels.sampling.blocks import summarise_blocks
from specframe_kernels.sampling.processing import process_lazily
from support.backends import TRITON, on_both
from support.sampling import batch_info, pack_bits, random_logits


def every_adjustment(vocab, history):
    return {
        "prompt_token_ids": torch.randint(vocab, (history,)).tolist(),
        "output_token_ids": torch.randint(vocab, (history,)).tolist(),
        "repetition_penalty": 1.4,
        "presence_penalty": -0.3,
        "frequency_penalty": 0.6,
        "logit_bias": {vocab // 2: -math.inf, vocab - 1: 9.0},
        "min_tokens": history + 2,
        "stop_token_ids": [vocab // 3],
    }


# The last case spans several programs, each with more lanes to patch than it has threads.
@pytest.mark.parametrize(("vocab", "history"), [(5, 1), (1003, 0), (1003, 20), (40000, 900)])
@pytest.mark.parametrize("parents", [None, [-1, -1, 1]])
def test_edited_logits_equal_the_reference(vocab, history, parents):
    logits = random_logits("gaussian", 3, 3, vocab).bfloat16()
    drafts = torch.tensor([[vocab - 2, 1, 1], [-1, vocab, 2], [0, 1, 2]])
    bitmask = pack_bits(torch.rand(3, 4, vocab) < 0.5)
    adjusted = every_adjustment(vocab, history)

    def run(backend):
        options = (adjusted, adjusted | {"constrained": True}, {})
        info = batch_info(backend, vocab, *options, bitmask=bitmask)
        tree = parents and backend.tensor([parents] * 3)
        arguments = (logits.to(backend.device), info, drafts.to(backend.device))
        return [process_logits(*arguments, first_row=1, parents=tree)]

    (reference,), (kernel,) = on_both(run)
    torch.testing.assert_close(kernel, reference)
    assert torch.equal(kernel[2], logits[2].float())


@pytest.mark.parametrize("most_listed", [0, 128])
def test_every_way_of_sampling_reads_the_edits(most_listed, monkeypatch):
    if TRITON.device == "cpu":  # so that the interpreter's small vocabulary reaches the sweep
        monkeypatch.setattr(filters, "_MAX_LISTED_BLOCKS", tl.constexpr(most_listed))
    vocab = 2001 if TRITON.device == "cpu" else 128256
    settings = [{"temperature": 0}, {}, {"top_p": 0.7}, {"top_k": 20, "top_p": 0.9}]
    options = [every_adjustment(vocab, 300) | {"constrained": True} | each for each in settings]
    logits = random_logits("gaussian", 4, 4, vocab).half()
    drafts = logits[:, 1:].argmax(-1)
    bitmask = pack_bits(torch.rand(4, 4, vocab) < 0.5)

    def run(backend):
        info = batch_info(backend, vocab, *options, bitmask=bitmask)
        return sample_tokens(logits.to(backend.device), info, drafts.to(backend.device))

    reference, kernel = on_both(run)
    assert torch.equal(kernel[0], reference[0])


def test_a_batch_mate_with_penalties_changes_no_bit_of_the_summaries():
    vocab = 4096
    logits = random_logits("gaussian", 2, 1, vocab).bfloat16().to(TRITON.device)

    def masses_beside(batch_mate):
        info = batch_info(TRITON, vocab, {"temperature": 0.8}, batch_mate)
        raw, edits = process_lazily(logits, info, drafts=None, first_row=0, parents=None)
        return summarise_blocks(raw, info, edits, with_masses=True)[1][0]

    with TRITON.active():
        assert torch.equal(masses_beside({}), masses_beside(every_adjustment(vocab, 50)))


def test_counted_tokens_are_penalised_wherever_they_lie(backend):
    info = batch_info(backend, 100, *[{"frequency_penalty": 1}] * 2)
    tokens = backend.tensor([[99] * 40 + [17, 50], [100, -1, 33] + [60] * 39], torch.int64)
    count_tokens(info, tokens, backend.tensor([41, 3]))
    expected = torch.zeros(2, 1, 100)
    expected[0, 0, 99] = -40
    expected[0, 0, 17] = -1
    expected[1, 0, 33] = -1
    processed = process_logits(torch.zeros(2, 1, 100, device=backend.device), info)
    assert torch.equal(processed.cpu(), expected)


def test_a_slot_keeps_only_its_latest_adjustments(backend):
    pools = SamplingPools(2, 64, backend.device)
    pools.assign(1, SamplingRequest(logit_bias={8: 5, 40: 5}))
    pools.assign(1, SamplingRequest(logit_bias={9: 2}))
    info = SamplingBatchInfo(pools, backend.tensor([1]), Features.ADJUSTED)
    processed = process_logits(torch.zeros(1, 1, 64, device=backend.device), info)
    assert processed.flatten().tolist() == [2 * (token == 9) for token in range(64)]


def test_requests_assigned_together_keep_their_own_adjustments(backend):
    vocab = 1003  # its lanes end past it, so a slot's lanes do not start where its ids do
    requests = {
        4: every_adjustment(vocab, 20),
        0: {"prompt_token_ids": [3, 900], "repetition_penalty": 2},
        3: {},
        1: {"prompt_token_ids": [5, 6], "stop_token_ids": [6, 700], "min_tokens": 1},
    }
    pools = SamplingPools(5, vocab, backend.device)
    pools.assign_many({slot: SamplingRequest(**every_adjustment(vocab, 50)) for slot in range(5)})
    pools.assign_many({slot: SamplingRequest(**options) for slot, options in requests.items()})
    pools.assign_many({})
    logits = random_logits("gaussian", 1, 1, vocab).to(backend.device)
    for slot, options in requests.items():
        together = SamplingBatchInfo(pools, backend.tensor([slot]), Features.ADJUSTED)
        alone = batch_info(backend, vocab, options)
        assert torch.equal(process_logits(logits, together), process_logits(logits, alone))


@pytest.mark.parametrize(("slot", "token"), [(2, 0), (1, 64), (1, -1), (1, 2**70)])
def test_one_bad_request_leaves_every_slot_as_it_was(backend, slot, token):
    pools = SamplingPools(2, 64, backend.device)
    pools.assign(0, SamplingRequest(logit_bias={9: 2}))
    good = SamplingRequest(logit_bias={8: 5})
    with pytest.raises(ValueError, match=f"got {slot}|holds id {token},"):
        pools.assign_many({0: good, slot: SamplingRequest(logit_bias={token: 1})})
    info = SamplingBatchInfo(pools, backend.tensor([0]), Features.ADJUSTED)
    processed = process_logits(torch.zeros(1, 1, 64, device=backend.device), info)
    assert processed.flatten().tolist() == [2 * (token == 9) for token in range(64)]


@pytest.mark.parametrize("kind", [np.uint8, np.uint16, np.array, torch.tensor])
def test_a_slot_may_be_any_kind_of_integer(kind):
    pools = SamplingPools(3, 50_000, "cpu")
    pools.assign(kind(2), SamplingRequest(logit_bias={7: 1}))
    pools.assign_many({np.uint8(1): SamplingRequest(logit_bias={9: 1})})
    assert pools.bias.nonzero().tolist() == [[1, 9], [2, 7]]


def test_a_stop_token_in_the_prompt_keeps_its_repetition_penalty(backend):
    options = {"prompt_token_ids": [1], "stop_token_ids": [1], "repetition_penalty": 2}
    logits = torch.ones(1, 1, 3, device=backend.device)
    assert process_logits(logits, batch_info(backend, 3, options)).tolist() == [[[1, 0.5, 1]]]


def test_constrained_requests_start_with_every_id_allowed(backend):
    pools = SamplingPools(3, 32, backend.device)
    pools.assign_many(dict.fromkeys([0, 2], SamplingRequest(constrained=True)))
    assert pools.bitmask.flatten().tolist() == [-1, 0, -1]
