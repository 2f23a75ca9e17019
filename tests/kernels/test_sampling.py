import math
import pickle

import pytest
import torch
import transformers
import triton.language as tl

from specframe_kernels import (
    Features,
    SamplingBatchInfo,
    SamplingPools,
    SamplingRequest,
    count_tokens,
    sample_tokens,
    token_logprobs,
    token_probabilities,
)
from specframe_kernels.sampling import filters
from specframe_kernels.sampling.noise import philox_reference
from support.backends import REFERENCE, TRITON, on_both
from support.sampling import batch_info, pack_bits, random_logits

FILTERS = [
    {"temperature": 0, "top_k": 3},
    {"temperature": 0.7},
    {"top_k": 1},
    {"top_k": 5, "temperature": 1.5},
    {"top_k": 700},
    {"top_p": 0.9},
    {"top_p": 0.3, "temperature": 2.0},
    {"top_p": 1e-6},
    {"min_p": 0.2},
    {"min_p": 1.0},
    {"top_k": 50, "top_p": 0.9, "seed": 2**64 - 1},
    {"top_k": 40, "top_p": 0.95, "min_p": 0.02, "temperature": 0.8, "seed": -5},
]
# A GPU gets through real sizes; the interpreter would take minutes.
VOCABS = [1, 7, 257, 1001, 9000] + ([50257, 128256, 262200] if TRITON.device == "cuda" else [])


def test_philox_matches_the_published_vectors():
    # Known answers for Philox-4x32-10, from the Random123 library of Salmon et al.
    for word, expected in [
        (0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (0xFFFFFFFF, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ]:
        words = philox_reference(torch.tensor(-1 if word else 0), [torch.tensor(word)] * 4)
        assert [int(each) for each in words] == expected


@pytest.mark.parametrize("vocab", VOCABS)
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("gaussian", torch.bfloat16),
        ("peaked", torch.float32),
        ("flat", torch.float16),
        ("tied", torch.float32),
        ("masked", torch.float32),
    ],
)
def test_kernels_equal_their_references_under_every_filter(vocab, kind, dtype, monkeypatch):
    if TRITON.device == "cpu":  # so that the interpreter's small vocabularies reach the sweep
        monkeypatch.setattr(filters, "_MAX_LISTED_BLOCKS", tl.constexpr(20))
    rows = 8 if TRITON.device == "cuda" else 1
    logits = random_logits(kind, len(FILTERS), rows, vocab).to(dtype)

    def run(backend):
        arguments = (logits.to(backend.device), batch_info(backend, vocab, *FILTERS))
        return *sample_tokens(*arguments), token_probabilities(*arguments)

    reference, kernel = on_both(run)
    assert torch.equal(reference[0], kernel[0])
    assert not kernel[1].any()
    assert torch.equal(reference[2] > 1e-30, kernel[2] > 1e-30)
    torch.testing.assert_close(reference[2], kernel[2], rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("most_listed", [2, 128])
@pytest.mark.parametrize("kind", ["gaussian", "tied"])
def test_top_p_stops_its_search_only_once_the_token_is_certain(kind, most_listed, monkeypatch):
    if TRITON.device == "cpu":  # with few listed blocks, the search starts from a sample
        monkeypatch.setattr(filters, "_MAX_LISTED_BLOCKS", tl.constexpr(most_listed))
    # Under a low top-p the unfiltered leader is often removed, so most rows take several passes.
    options = [{"top_p": top_p} for top_p in (0.2, 0.5, 0.8)]
    logits = random_logits(kind, len(options), 12, 3000)

    def run(backend):
        return sample_tokens(logits.to(backend.device), batch_info(backend, 3000, *options))

    reference, kernel = on_both(run)
    assert torch.equal(reference[0], kernel[0])


@pytest.mark.parametrize("bias", [-3.0, 3.0])
def test_a_misleading_sample_of_the_row_does_not_change_the_token(bias):
    vocab = 40960  # the sample takes every fifth run of 8 ids
    logits = random_logits("gaussian", 2, 3, vocab)
    logits.view(2, 3, -1, 5, 8)[..., 0, :] += bias

    def run(backend):
        info = batch_info(backend, vocab, {"top_p": 0.8}, {"top_p": 0.6, "temperature": 2.0})
        return sample_tokens(logits.to(backend.device), info)

    reference, kernel = on_both(run)
    assert torch.equal(reference[0], kernel[0])


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 0.9}, {"top_p": 0.6}])
def test_each_kernel_variant_equals_its_reference_on_strided_logits(options):
    padded = random_logits("gaussian", 4, 6, 1100).bfloat16()

    def run(backend):
        info = batch_info(backend, 1001, *[options] * 4)
        return sample_tokens(padded.to(backend.device)[:, 1:, 3:1004], info)

    reference, kernel = on_both(run)
    assert torch.equal(reference[0], kernel[0])


def test_distribution_agrees_with_transformers(backend):
    vocab = 600
    prompt = [3, 9, 9]
    output = [4, 5]
    logits = random_logits("gaussian", 1, 1, vocab)
    logits[0, 0, [3, 4, 11, 12]] = torch.tensor([9.0, 8.5, 10.0, 1.0])
    options = {
        "logit_bias": {12: 7.5, 4: -0.5},
        "repetition_penalty": 1.2,
        "min_tokens": 3,
        "temperature": 1.3,
        "top_k": 30,
        "top_p": 0.9,
        "min_p": 0.05,
    }
    processors = {
        "logit_bias": transformers.SequenceBiasLogitsProcessor([[[12], 7.5], [[4], -0.5]]),
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor(1.2),
        "min_tokens": transformers.MinNewTokensLengthLogitsProcessor(len(prompt), 3, [11]),
        "temperature": transformers.TemperatureLogitsWarper(1.3),
        "top_k": transformers.TopKLogitsWarper(30),
        "top_p": transformers.TopPLogitsWarper(0.9),
        "min_p": transformers.MinPLogitsWarper(0.05),
    }
    history = {"prompt_token_ids": prompt, "output_token_ids": output, "stop_token_ids": [11]}
    for names in [*([name] for name in options), list(options)]:
        chain = transformers.LogitsProcessorList(processors[name] for name in names)
        expected = chain(torch.tensor([prompt + output]), logits[0].clone()).softmax(-1)
        assert not torch.allclose(expected, logits[0].softmax(-1))
        info = batch_info(backend, vocab, history | {name: options[name] for name in names})
        actual = token_probabilities(logits.to(backend.device), info)[0].cpu()
        assert torch.equal(actual > 0, expected > 0), names
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("options", [{"top_k": 2}, {"top_p": 0.6}, {"min_p": 0.3}])
def test_ties_at_the_edge_are_all_kept(backend, options):
    logits = backend.tensor([[[1, 0, 2, 1, -3, 1]]], torch.float32)
    kept = token_probabilities(logits, batch_info(backend, 6, options)) > 0
    assert kept.flatten().tolist() == [True, False, True, True, False, True]


@pytest.mark.parametrize("batch_mate", [{"temperature": 0}, {"top_k": 3}])
def test_greedy_takes_the_lowest_id(backend, batch_mate):
    logits = torch.zeros(2, 1, 900, device=backend.device)
    logits[..., [300, 301, 800]] = 1
    info = batch_info(backend, 900, {"temperature": 0}, batch_mate)
    assert sample_tokens(logits, info).tokens[0].item() == 300


def test_a_token_depends_on_neither_batch_nor_vocabulary_size_nor_row(backend):
    logits = random_logits("gaussian", 1, 4, 700).to(backend.device)
    options = {"seed": 11, "prompt_token_ids": [1, 2]}
    alone = sample_tokens(logits, batch_info(backend, 700, options)).tokens
    wide = torch.nn.functional.pad(logits, (0, 4300), value=-math.inf).repeat(3, 1, 1)
    info = batch_info(backend, 5000, {"top_k": 4}, options, {"temperature": 0})
    assert torch.equal(sample_tokens(wide, info).tokens[1:2], alone)
    assert torch.equal(sample_tokens(wide[1:2], info[1:2]).tokens, alone)
    later = batch_info(backend, 700, options | {"output_token_ids": [5, 5, 5]})
    assert torch.equal(sample_tokens(logits[:, 3:], later).tokens, alone[:, 3:])


def test_extreme_temperatures_stay_finite(backend):
    logits = random_logits("gaussian", 2, 1, 500).to(backend.device)
    info = batch_info(backend, 500, {"temperature": 1e-300}, {"temperature": 1e300, "top_k": 1})
    assert torch.equal(sample_tokens(logits, info).tokens, logits.argmax(-1).int())


def test_penalties_count_the_drafts_before_each_row(backend):
    logits = backend.tensor([5, 4.5, 0], torch.float32).repeat(1, 5, 1)
    info = batch_info(backend, 3, {"temperature": 0, "frequency_penalty": 1})
    drafts = backend.tensor([[0, 1, 0, 1]])
    assert sample_tokens(logits, info, drafts).tokens.tolist() == [[0, 1, 0, 1, 0]]
    assert sample_tokens(logits[:, :2], info, drafts, first_row=3).tokens.tolist() == [[1, 0]]
    count_tokens(info, backend.tensor([[0, 1]]), backend.tensor([1]))
    assert sample_tokens(logits[:, :1], info).tokens.item() == 1


def test_presence_and_frequency_ignore_the_prompt(backend):
    options = {"presence_penalty": 0.5, "frequency_penalty": 0.25}
    history = {"prompt_token_ids": [0], "output_token_ids": [1, 2, 2]}
    info = batch_info(backend, 4, options | history)
    actual = token_probabilities(torch.zeros(1, 1, 4, device=backend.device), info)
    torch.testing.assert_close(actual[0, 0].cpu(), torch.tensor([0, -0.75, -1, 0]).softmax(0))


def test_processing_equals_its_reference():
    vocab = 1500
    rows = 4
    logits = random_logits("gaussian", 3, rows, vocab).half()
    drafts = torch.tensor([[5, 5, 1400], [-1, 9999, 2], [7, 8, 9]])
    bitmask = pack_bits(torch.rand(3, rows, vocab) < 0.5)
    everything = {
        "prompt_token_ids": [1, 2, 1400],
        "output_token_ids": [5, 6],
        "repetition_penalty": 1.4,
        "presence_penalty": -0.3,
        "frequency_penalty": 0.6,
        "logit_bias": {5: 9, 1499: -math.inf},
        "min_tokens": 4,
        "stop_token_ids": [1, 1030],
    }

    def run(backend):
        options = (everything, everything | {"constrained": True}, {})
        info = batch_info(backend, vocab, *options, bitmask=bitmask)
        return [token_probabilities(logits.to(backend.device), info, drafts.to(backend.device))]

    (reference,), (kernel,) = on_both(run)
    torch.testing.assert_close(reference, kernel, rtol=1e-4, atol=1e-9)
    assert (kernel[0, :, 1030] > 0).tolist() == [False, False, True, True]
    assert torch.equal(pack_bits(kernel[1, 2:, :1472] > 0), bitmask[1, 2:, :46])
    assert (kernel[2] > 0).all()


def test_a_reassigned_slot_forgets_its_last_request(backend):
    pools = SamplingPools(2, 3, backend.device)
    pools.assign(1, SamplingRequest(temperature=0, logit_bias={2: 50}, constrained=True))
    pools.bitmask[1] = 0b100
    pools.assign(1, SamplingRequest(temperature=0))
    info = SamplingBatchInfo(pools, backend.tensor([1]), Features.ADJUSTED | Features.CONSTRAINED)
    assert sample_tokens(backend.tensor([[[0, 1, 0]]], torch.float32), info).tokens.item() == 1


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 9, "top_p": 0.8}])
@pytest.mark.parametrize("damage", ["all NaN", "one NaN", "all -inf", "one +inf"])
def test_a_bad_row_fails_alone(backend, options, damage):
    logits = random_logits("gaussian", 3, 1, 1001).to(backend.device)
    info = batch_info(backend, 1001, *[options] * 3)
    healthy = sample_tokens(logits, info).tokens
    extent, value = damage.split()
    logits[1, 0, slice(None) if extent == "all" else 1000] = float(value)
    tokens, failed = sample_tokens(logits, info)
    assert failed.flatten().tolist() == [False, True, False]
    assert tokens.flatten().tolist() == [healthy[0].item(), 0, healthy[2].item()]
    assert token_probabilities(logits, info).sum(-1).flatten().tolist() == pytest.approx([1, 0, 1])
    assert 0 <= token_logprobs(logits, tokens, 3).ids.min() <= tokens.max() < 1001


@pytest.mark.parametrize(("kind", "vocab"), [("tied", 1001), ("masked", 300), ("peaked", 5000)])
@pytest.mark.parametrize("top_n", [0, 9])
def test_logprobs_equal_log_softmax(backend, kind, vocab, top_n):
    logits = random_logits(kind, 2, 2, vocab).bfloat16()
    tokens = torch.randint(0, vocab, (2, 2))
    ids, values = token_logprobs(logits.to(backend.device), tokens.to(backend.device), top_n)
    assert torch.equal(ids[..., 0].cpu(), tokens.int())
    for row, top in zip(logits.flatten(0, 1).tolist(), ids.flatten(0, 1).tolist(), strict=True):
        assert top[1:] == sorted(range(vocab), key=lambda i: -row[i])[:top_n]
    expected = logits.double().log_softmax(-1).gather(-1, ids.cpu().long())
    torch.testing.assert_close(values.cpu(), expected.float())


def test_references_take_float64():
    logits = torch.tensor([[[1.0, 1.0 + 1e-12]]], dtype=torch.float64)
    info = batch_info(REFERENCE, 2, {"temperature": 0, "logit_bias": {0: 0.0}})
    assert sample_tokens(logits, info).tokens.item() == 1
    assert token_probabilities(logits, info).dtype == torch.float64


@pytest.mark.parametrize(
    ("logits", "options", "message"),
    [
        (torch.zeros(1, 8), {}, r"logits must have shape \[1, rows, 8\]"),
        (torch.zeros(2, 1, 8), {}, "logits must have shape"),
        (torch.zeros(1, 1, 8, dtype=torch.int32), {}, "logits must have dtype"),
        (torch.zeros(1, 1, 16)[..., ::2], {}, "contiguous in its last dimension"),
        (torch.zeros(1, 3, 8), {"presence_penalty": 1}, "penalties need the 2 drafts"),
        (torch.zeros(1, 1, 8), {"logit_bias": {8: 1}}, "logit_bias holds id 8"),
        (torch.zeros(1, 1, 8), {"top_p": 0}, "top_p must be above 0"),
        (torch.zeros(1, 1, 8), {"temperature": math.nan}, "temperature must be finite"),
        (torch.zeros(1, 1, 8), {"constrained": True}, "give a bitmask"),
    ],
)
def test_bad_arguments_are_named(logits, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sample_tokens(logits, batch_info(REFERENCE, 8, options))


@pytest.mark.parametrize("options", [{"top_p": 0}, {"min_tokens": -1}, {"logit_bias": {8: 1}}])
def test_an_invalid_option_is_named_by_its_error(options):
    with pytest.raises(ValueError, match=next(iter(options))) as raised:
        batch_info(REFERENCE, 8, options)
    assert pickle.loads(pickle.dumps(raised.value)).param == next(iter(options))
