"""The adaptive draft length, on simulated step costs."""

import random
from collections import Counter

import pytest

from specframe.spec_decode.draft_length import AdaptiveLength
from specframe.spec_decode.trees import DraftSize, VerifiedTree


def simulate(policy, requests, accuracy, cost_per_draft, steps=1500):
    generator, chosen = random.Random(0), []
    for step in range(steps):
        k = policy.choose(requests).size.depth
        accepted = [
            next((n for n in range(k) if generator.random() >= accuracy), k)
            for _ in range(requests)
        ]
        drift = 1 + step / steps  # contexts grow
        policy.record(requests, k, (1 + cost_per_draft * k) * drift, accepted)
        chosen.append(k)
    return Counter(chosen[steps // 2 :])


@pytest.mark.parametrize(
    ("accuracy", "cost_per_draft", "best"), [(0.9, 0.05, 4), (0.0, 0.2, 0), (0.5, 0.25, 1)]
)
def test_it_settles_on_the_fastest_length(accuracy, cost_per_draft, best):
    chosen = simulate(AdaptiveLength(4), 16, accuracy, cost_per_draft)
    assert chosen[best] > 0.85 * chosen.total()


def test_it_turns_off_under_load_and_comes_back():
    policy = AdaptiveLength(4)
    assert simulate(policy, 64, 0.3, 0.8).most_common(1)[0][0] == 0
    assert simulate(policy, 1, 0.3, 0.01).most_common(1)[0][0] > 0


def test_a_draining_batch_does_not_probe_at_every_size():
    policy = AdaptiveLength(4)
    simulate(policy, 64, 0.0, 0.2)
    assert {policy.choose(requests).size.depth for requests in (32, 16, 8, 4, 2, 1)} == {0}


def test_it_comes_back_when_the_drafter_improves():
    policy = AdaptiveLength(4)
    assert simulate(policy, 1, 0.0, 0.1).most_common(1)[0][0] == 0
    assert simulate(policy, 1, 0.9, 0.1).most_common(1)[0][0] == 4


def test_a_large_batch_is_followed_within_a_few_steps():
    policy = AdaptiveLength(4)
    assert simulate(policy, 200, 0.9, 0.2, steps=200).most_common(1)[0][0] == 4
    for _ in range(6):
        policy.record(200, 4, 1.8 * 2, [0] * 200)
    assert Counter(policy.choose(200).size.depth for _ in range(3)).most_common(1)[0][0] == 0


def test_a_lucky_timing_does_not_turn_a_useless_drafter_on():
    chosen = simulate(AdaptiveLength(4), 1, 0.0, cost_per_draft=-0.01)
    assert chosen[0] > 0.85 * chosen.total()


def test_a_bad_stretch_at_late_positions_is_forgotten_without_a_trial():
    policy = AdaptiveLength(4)
    for _ in range(50):
        policy.record(1, 4, 1.0, [2])
    assert policy._expected_tokens(4) < 3.3
    for _ in range(200):
        policy.record(1, 2, 1.0, [2])
    assert policy._expected_tokens(4) > 4.5


def test_a_trial_that_slows_the_next_step_does_not_make_drafting_look_cheap():
    policy, last, trials = AdaptiveLength(4), 0, 0
    for step in range(6000):
        k = policy.choose(1).size.depth
        policy.record(1, k, 1.5 if k else 1.4 if last else 1.0, [0])
        last, trials = k, trials + (k > 0 and step >= 1000)
    assert 0 < trials < 50


@pytest.mark.parametrize("useless_steps", [32, 1500])
def test_a_new_request_brings_a_good_drafter_back_within_a_few_steps(useless_steps):
    policy = AdaptiveLength(4)
    policy.add_requests(1)
    simulate(policy, 1, 0.0, 0.1, steps=useless_steps)
    policy.add_requests(1)
    assert simulate(policy, 1, 0.7, 0.1, steps=16)[0] == 0


@pytest.mark.parametrize("cost_per_draft", [0.1, 3.0])
def test_short_requests_do_not_keep_a_useless_drafter_on(cost_per_draft):
    policy = AdaptiveLength(4)
    seconds = 0
    for step in range(6000):
        policy.add_requests(step % 8 == 0)
        k = policy.choose(1).size.depth
        policy.record(1, k, 1 + cost_per_draft * k, [0])
        seconds += 1 + cost_per_draft * k
    assert seconds < 6000 * 1.025


def draw_tree(generator, size, first_choice, other_choice):
    """The first children come first. After a miss, the right token may be one of the siblings."""
    depth = size.depth
    parents = [*range(-1, depth - 1), *(node % depth - 1 for node in range(size.num_nodes - depth))]
    num_hits = next((n for n in range(depth) if generator.random() >= first_choice), depth)
    accepted = list(range(num_hits))
    for sibling in range(depth + num_hits, size.num_nodes, depth) if num_hits < depth else ():
        if generator.random() < other_choice:
            accepted.append(sibling)
            break
    return VerifiedTree(parents=parents, drafters=[], accepted=accepted, faults=[])


def simulate_trees(policy, requests, cost_per_row, first_choice=0.6, other_choice=0.2, steps=1500):
    """The tokens a second, and the size that was chosen most."""
    generator = random.Random(0)
    chosen = Counter()
    tokens = seconds = 0
    for _ in range(steps):
        size = policy.choose(requests).size
        trees = [draw_tree(generator, size, first_choice, other_choice) for _ in range(requests)]
        cost = 1 + 0.03 * size.depth + cost_per_row * requests * max(size)
        if size.num_nodes:
            policy.record_trees(requests, size, cost, trees)
        else:
            policy.record(requests, size.depth, cost, [len(tree.accepted) for tree in trees])
        chosen[size] += 1
        tokens += sum(1 + len(tree.accepted) for tree in trees)
        seconds += cost
    return tokens / seconds, chosen.most_common(1)[0][0]


@pytest.mark.parametrize(("requests", "num_nodes"), [(1, 32), (8, 15), (200, 0)])
def test_trees_shrink_to_a_chain_under_load(requests, num_nodes):
    speed, size = simulate_trees(AdaptiveLength(5, 32), requests, cost_per_row=1e-3)
    chain_speed, _ = simulate_trees(AdaptiveLength(5), requests, cost_per_row=1e-3)
    assert size.num_nodes == num_nodes
    assert speed > (1.05 if num_nodes else 0.99) * chain_speed


@pytest.mark.parametrize("cost_per_row", [0.003, 0.1])
def test_trees_that_gain_nothing_cost_almost_nothing(cost_per_row):
    policy = AdaptiveLength(5, 32, free_rows=64)
    speed, size = simulate_trees(policy, 1, cost_per_row, other_choice=0, steps=6000)
    chain_speed, _ = simulate_trees(AdaptiveLength(5), 1, cost_per_row, other_choice=0, steps=6000)
    assert size.num_nodes <= 7
    assert speed > 0.97 * chain_speed


def test_a_tree_is_judged_by_its_tokens_and_not_by_the_share_of_its_nodes():
    policy = AdaptiveLength(5, 63, free_rows=64)
    _, size = simulate_trees(policy, 1, 1e-4, first_choice=0, other_choice=0.05)
    assert size.num_nodes == 63


def test_a_useless_tree_drafter_is_turned_off():
    _, size = simulate_trees(AdaptiveLength(5, 32, free_rows=64), 1, 1e-3, 0, 0)
    assert size == DraftSize.chain(0)
