import pytest
import torch
from scipy.stats import chisquare

from specframe_kernels import (
    Features,
    SamplingBatchInfo,
    SamplingPools,
    SamplingRequest,
    sample_tokens,
    token_probabilities,
    verify_match,
    verify_rejection,
    verify_threshold,
)
from specframe_kernels.sampling.pools import SEED
from support.backends import REFERENCE, TRITON, on_both
from support.sampling import batch_info, random_logits

RULES = [verify_match, verify_rejection, verify_threshold]
P = torch.tensor([0.1, 0.6, 0.3])
Q = torch.tensor([0.5, 0.4, 0.1])
SIGNIFICANCE = 1e-3
# Many seeds are out of the interpreter's reach, so without a GPU the reference is tested.
COUNTING = TRITON if TRITON.device == "cuda" else REFERENCE
# The reference pads each row to a block, and is fastest while those fit in the CPU's cache.
ROWS_AT_ONCE = 20_000 if COUNTING.is_triton else 500


def many_seeds(count, vocab, **options):
    pools = SamplingPools(count, vocab, COUNTING.device)
    request = SamplingRequest(**options)
    pools.assign(0, request)
    pools.reals[1:] = pools.reals[0]
    pools.integers[1:] = pools.integers[0]
    slots = torch.arange(count, device=COUNTING.device)
    pools.integers[:, SEED.value] = slots
    return SamplingBatchInfo(pools, slots, request.features)


def fit(tokens, probabilities):
    """The chi-square test's p-value."""
    counts = torch.bincount(tokens.cpu(), minlength=len(probabilities)).double()
    possible = probabilities > 0
    assert counts[~possible].sum() == 0
    expected = probabilities[possible].double()
    return chisquare(counts[possible], expected / expected.sum() * len(tokens)).pvalue


def two_positions(rule, *, independent, reported=None, count=200_000):
    """The first two tokens of many requests, when Q drafts for P."""
    info = many_seeds(count, 3)
    target = P.log().to(COUNTING.device).repeat(count, 2, 1)
    draft = Q.log().to(COUNTING.device).repeat(count, 2, 1)
    emitted = []
    for part in range(0, count, ROWS_AT_ONCE):
        rows = slice(part, part + ROWS_AT_ONCE)
        drafts = sample_tokens(draft[rows, :1], info[rows], independent=independent).tokens
        options = {}
        if reported is not None:
            options["draft_probs"] = reported.to(COUNTING.device).repeat(len(drafts), 1, 1)
        verdict = rule(target[rows], drafts, info[rows], **options)
        info.pools.lengths[rows] += 1
        next_step = rule(target[rows, :1], drafts[:, :0], info[rows]).tokens[:, 0]
        second = torch.where(verdict.num_accepted == 1, verdict.tokens[:, 1], next_step)
        emitted.append(torch.stack([verdict.tokens[:, 0], second, verdict.num_accepted]))
    return torch.cat(emitted, dim=1)


@pytest.mark.parametrize(
    ("rule", "independent", "reported"),
    [(verify_match, False, None), (verify_rejection, True, Q), (verify_threshold, False, None)],
)
def test_rules_keep_the_target_distribution(rule, independent, reported):
    first, second, accepted = two_positions(rule, independent=independent, reported=reported)
    assert fit(first, P) > SIGNIFICANCE
    assert fit(second, P) > SIGNIFICANCE
    assert fit(first * 3 + second, torch.outer(P, P).flatten()) > SIGNIFICANCE
    if rule is verify_rejection:
        # The acceptance rate is the sum of min(p, q).
        assert accepted.float().mean().item() == pytest.approx(0.6, abs=0.01)


def hotter_match(logits, *arguments):
    return verify_match(logits / 1.1, *arguments)


def lenient_threshold(*arguments):
    return verify_threshold(*arguments, threshold_acc=0.8)


@pytest.mark.parametrize(
    ("rule", "reported"),
    [
        (hotter_match, None),
        (lenient_threshold, None),
        (verify_rejection, torch.tensor([0.4, 0.4, 0.2])),  # not the q that was sampled
    ],
)
def test_the_chi_square_test_catches_a_biased_rule(rule, reported):
    first, _, _ = two_positions(rule, independent=True, reported=reported, count=40_000)
    assert fit(first, P) < 1e-6


@pytest.mark.parametrize("options", [{"temperature": 1.4}, {"top_k": 12, "top_p": 0.9}])
def test_two_level_sampling_is_exact_across_blocks(options):
    vocab = 700
    count = 20_000
    logits = torch.full((vocab,), -torch.inf)
    logits[torch.randperm(vocab)[:30]] = torch.randn(30)
    logits = logits.to(COUNTING.device).expand(count, 1, vocab)
    info = many_seeds(count, vocab, **options)
    expected = token_probabilities(logits[:1], info[:1]).flatten().cpu()
    assert fit(sample_tokens(logits, info).tokens.flatten(), expected) > SIGNIFICANCE


@pytest.mark.parametrize("rule", RULES)
def test_rows_with_fewer_drafts_and_wrong_drafts(backend, rule):
    logits = random_logits("gaussian", 4, 4, 300).to(backend.device)
    best = logits.argmax(-1).int()
    drafts = best[:, :3].clone()
    drafts[1, 1] = (drafts[1, 1] + 1) % 300
    drafts[3, 0] = 10**6
    info = batch_info(backend, 300, *[{"temperature": 0}] * 4)
    verdict = rule(logits, drafts, info, backend.tensor([3, 3, 2, 3]))
    assert verdict.num_accepted.tolist() == [3, 1, 2, 0]
    for row, accepted in enumerate([3, 1, 2, 0]):
        assert torch.equal(verdict.tokens[row, : accepted + 1], best[row, : accepted + 1])
    plain = rule(logits[:, :1], drafts[:, :0], info)
    assert torch.equal(plain.tokens, best[:, :1])


@pytest.mark.parametrize("rule", RULES)
def test_a_bad_row_counts_only_if_it_is_reached(backend, rule):
    logits = torch.zeros(3, 3, 1001, device=backend.device)
    logits[..., 0] = 100
    logits[:2, 1] = torch.nan
    drafts = backend.tensor([[0, 0], [5, 0], [0, 0]])
    verdict = rule(logits, drafts, batch_info(backend, 1001, {}, {}, {}))
    assert verdict.failed.tolist() == [True, False, False]
    assert verdict.num_accepted.tolist() == [1, 0, 2]
    assert 0 <= verdict.tokens.min() <= verdict.tokens.max() < 1001


def test_nan_draft_probabilities_fail_nothing(backend):
    logits = random_logits("gaussian", 6, 2, 20).to(backend.device)
    arguments = (logits, logits[:, :1].argmax(-1), batch_info(backend, 20, *[{}] * 6))
    broken = verify_rejection(*arguments, draft_probs=torch.full_like(logits[:, :1], torch.nan))
    assert not broken.failed.any()
    assert torch.equal(broken.tokens, verify_rejection(*arguments).tokens)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("vocab", "k"), [(5, 1), (4500, 5)])
def test_kernels_equal_their_references(rule, vocab, k):
    options = [{}, {"temperature": 0}, {"top_k": 4}, {"top_p": 0.8, "frequency_penalty": 0.4}] * 2
    logits = random_logits("peaked", len(options), k + 1, vocab)
    proposal = (logits[:, :k] + 0.5 * torch.randn(len(options), k, vocab)).softmax(-1)
    drafts = proposal.flatten(0, 1).multinomial(1).view(-1, k)

    def run(backend):
        extra = {"draft_probs": proposal.to(backend.device)} if rule is verify_rejection else {}
        info = batch_info(backend, vocab, *options)
        assert Features.ADJUSTED in info.features
        verdict = rule(logits.to(backend.device), drafts.to(backend.device), info, **extra)
        emitted = torch.arange(k + 1, device=backend.device) <= verdict.num_accepted[:, None]
        return verdict.tokens * emitted, verdict.num_accepted, verdict.failed

    reference, kernel = on_both(run)
    assert all(map(torch.equal, reference, kernel))
    assert 0 < reference[1].sum() < k * len(options)


@pytest.mark.parametrize("rule", RULES)
def test_an_empty_batch_gives_an_empty_verdict(backend, rule):
    logits = torch.zeros(0, 3, 9, device=backend.device)
    drafts = torch.zeros(0, 2, dtype=torch.int32, device=backend.device)
    assert rule(logits, drafts, batch_info(backend, 9)).tokens.shape == (0, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("rule", RULES)
def test_a_replay_follows_new_logits_options_and_lengths(rule):
    logits = random_logits("gaussian", 3, 5, 50257).bfloat16().cuda()
    drafts = logits[:, :4].argmax(-1)
    info = batch_info(TRITON, 50257, {"top_p": 0.9}, {"presence_penalty": 1}, {"temperature": 0})
    rule(logits, drafts, info)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = rule(logits, drafts, info)
    logits.copy_(random_logits("peaked", 3, 5, 50257))
    drafts.copy_(logits[:, :4].argmax(-1))
    info.pools.assign(2, SamplingRequest(top_k=7, seed=3))
    info.pools.lengths += 5
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    graph.replay()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert all(map(torch.equal, replayed, rule(logits, drafts, info)))
