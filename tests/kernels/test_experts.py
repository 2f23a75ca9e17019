import dataclasses

import pytest
import torch

from specframe_kernels.decoder.experts import apply_experts, sum_experts
from specframe_kernels.decoder.routing import Routes, RoutingRule, route, sort_into_tiles
from support.backends import TRITON, on_both

SOFTMAX = RoutingRule(num_experts=12, top_k=3, renormalize=False)
SIGMOID = RoutingRule(
    num_experts=15,
    top_k=4,
    renormalize=True,
    correction_bias=torch.linspace(-0.7, 0.1, 15).roll(4),
    scaling_factor=2.5,
)
RULES = [SOFTMAX, SIGMOID, dataclasses.replace(SIGMOID, num_groups=3, top_groups=2)]


def on_device(rule, device):
    bias = rule.correction_bias
    return dataclasses.replace(rule, correction_bias=None if bias is None else bias.to(device))


def random_choices(num_rows, num_experts, top_k):
    return torch.rand(num_rows, num_experts).argsort()[:, :top_k].int().contiguous()


@pytest.mark.parametrize("rule", RULES)
def test_routing_equals_its_reference_and_ties_go_to_the_lowest_id(rule):
    logits = 2 * torch.randn(7, rule.num_experts + 1)
    logits[0] = 1.0
    logits[1] = logits[1].round()
    reference, kernel = on_both(
        lambda x: route(logits.to(x.device)[:, :-1], on_device(rule, x.device))
    )
    torch.testing.assert_close(kernel, reference)
    if rule is SOFTMAX:
        assert kernel[0][0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("rule", RULES)
def test_logits_that_are_not_finite_still_give_distinct_experts(backend, rule):
    values = [torch.nan, -torch.nan, torch.inf, -torch.inf]
    logits = backend.tensor([[value] * rule.num_experts for value in values], torch.float32)
    for experts in route(logits, on_device(rule, backend.device)).experts.tolist():
        assert len(set(experts) & set(range(rule.num_experts))) == rule.top_k


@pytest.mark.parametrize(("num_rows", "num_used"), [(17, 5), (600, 2)])
def test_each_pair_is_in_one_tile_of_its_expert(num_rows, num_used):
    experts = random_choices(num_rows, num_used, 2) + 5 - num_used
    with TRITON.active():
        tiles = sort_into_tiles(experts.to(TRITON.device), num_experts=5, height=16)
    found = [
        (pair, expert)
        for expert, pairs in zip(tiles.experts.tolist(), tiles.pairs.tolist(), strict=True)
        for pair in pairs
        if expert != -1 and pair != experts.numel()
    ]
    assert sorted(found) == list(enumerate(experts.flatten().tolist()))


@pytest.mark.parametrize(("num_rows", "num_experts"), [(1, 5), (16, 4), (19, 7), (70, 3)])
def test_the_experts_equal_their_reference_and_a_nan_stays_in_its_row(num_rows, num_experts):
    rows = torch.randn(num_rows, 72)
    rows[1:2] = torch.nan
    experts = random_choices(num_rows, num_experts, 3)
    operands = [rows, experts, torch.randn(num_experts, 40, 72), torch.randn(num_experts, 72, 20)]
    reference, kernel = on_both(lambda x: [apply_experts(*(y.to(x.device) for y in operands))])
    torch.testing.assert_close(kernel, reference, atol=2e-3, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize("num_shared_operands", [0, 1, 2])
def test_the_sum_equals_its_reference(num_shared_operands):
    operands = [torch.randn(3, 2, 600), torch.rand(3, 2), torch.randn(3, 600), torch.randn(3, 5)]

    def run(backend):
        outputs, weights, shared, logits = (each.to(backend.device) for each in operands)
        shared_operands = [shared, logits[:, 4]][:num_shared_operands]
        return [sum_experts(outputs, Routes(None, weights), *shared_operands)]

    torch.testing.assert_close(*on_both(run))


@pytest.mark.gpu
def test_the_experts_give_a_row_the_same_bits_in_any_launch():
    gate_up = torch.randn(32, 1536, 2048, device="cuda").bfloat16() / 45
    down = torch.randn(32, 2048, 768, device="cuda").bfloat16() / 28
    rows = torch.randn(1100, 2048, device="cuda").bfloat16()
    experts = random_choices(len(rows), 32, 4).cuda()
    whole = apply_experts(rows, experts, gate_up, down)
    for count in (1, 5, 16, 17, 100, 200):
        part = slice(3, 3 + count)
        assert torch.equal(apply_experts(rows[part], experts[part], gate_up, down), whole[part])
