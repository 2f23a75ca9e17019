"""Choosing the size of the drafts: the chain or tree that gives the most tokens a second."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from specframe.core.math_utils import cdiv
from specframe.spec_decode.step_costs import StepCosts
from specframe.spec_decode.tree_gains import TreeGains
from specframe.spec_decode.trees import DraftSize, VerifiedTree, tree_sizes

# Acceptance is averaged over about this many steps, or over fewer if those hold this many drafts.
# A batch's acceptance falls as its easy requests finish, and a large batch shows that at once.
_WINDOW_STEPS = 50
_WINDOW_DRAFTS = 400
# A position's acceptance rate has the previous position's as a prior, worth this many drafts.
# Otherwise one bad stretch would keep the length short, and so keep away the evidence against it.
_PRIOR_WEIGHT = 4
_MIN_RELATIVE_COST = 1.02  # of a step with drafts, in plain steps: a lower timing is noise
# A trial is a step at another length than the best, to measure it again.
_STEPS_BETWEEN_FIRST_TRIALS = 4
_MIN_STEPS_BETWEEN_TRIALS = 16
_TRIAL_TIME_SHARE = 0.003
# New requests bring new text, so a drafter that is off gets this many drafts to show its worth.
_NUM_PROBE_DRAFTS = 4
_PROBE_TIME_SHARE = 0.02
_MAX_PROBE_BACKOFF = 4  # after n probes in vain, the next waits n times as long
_NOTICEABLE_SECONDS = 1e-3
# A large tree is slow to try, so it is tried only if the one below is this close to the best size.
_PROMISING_SPEED = 0.97
_MAX_TREE_ROWS = 1024  # of a whole batch; beyond it even a small model is bound by arithmetic

_NO_DRAFTS = DraftSize.chain(0)


def graph_lengths(max_drafts: int) -> list[int]:
    """The lengths that get CUDA graphs: 0, the powers of two, and the maximum."""
    return sorted({0, max_drafts} | {1 << power for power in range(max_drafts.bit_length())})


def length_for_cpu_drafts(
    *, scheduled: int, verified: int, cpu_seconds: float, stalls_overlap: bool
) -> int:
    """The length that a step is timed as, when only CPU drafters ran.

    That is the length of their longest draft. If they had none it is still 1 where asking them had
    a cost, so that a slow drafter is turned off even if it never proposes anything.
    """
    has_cost = stalls_overlap or cpu_seconds > _NOTICEABLE_SECONDS
    return verified or min(scheduled, has_cost)


class SizeChoice(NamedTuple):
    size: DraftSize
    # The step must be timed, so prefills should wait: under load, no step is ever free of them.
    decodes_only: bool = False


class DraftLengthPolicy(ABC):
    @abstractmethod
    def sizes(self, batch_size: int) -> list[DraftSize]:
        """All that it may choose for such a batch."""

    @abstractmethod
    def choose(self, batch_size: int) -> SizeChoice: ...

    def add_requests(self, count: int) -> None:  # noqa: B027 (optional)
        """Learn that `count` requests were admitted."""

    def record(  # noqa: B027 (optional)
        self, batch_size: int, k: int, seconds: float, accepted: Sequence[int]
    ) -> None:
        """Learn from a step that verified a chain of `k` drafts for each of its requests."""

    def record_trees(  # noqa: B027 (optional)
        self, batch_size: int, size: DraftSize, seconds: float, trees: Sequence[VerifiedTree]
    ) -> None:
        """Learn from a step that verified trees of at most `size`."""


class FixedLength(DraftLengthPolicy):
    def __init__(self, max_drafts: int, max_nodes: int = 0) -> None:
        self._size = DraftSize(num_nodes=max_nodes, depth=max_drafts)

    def sizes(self, batch_size: int) -> list[DraftSize]:
        return [self._size]

    def choose(self, batch_size: int) -> SizeChoice:
        return SizeChoice(self._size)


class AdaptiveLength(DraftLengthPolicy):
    """Starts at the full length, and tries the other sizes now and then to see them change."""

    def __init__(
        self, max_drafts: int, max_nodes: int = 0, *, free_rows: int = 0, max_rows: int = 2**30
    ) -> None:
        """A step's first `free_rows` rows cost almost nothing, and it can have `max_rows`."""
        self._chains = [DraftSize.chain(k) for k in graph_lengths(max_drafts)]
        self._trees = tree_sizes(DraftSize(num_nodes=max_nodes, depth=max_drafts))
        self._tree_gains = TreeGains(self._trees)
        self._free_rows = free_rows
        self._max_tree_rows = min(max_rows, _MAX_TREE_ROWS)
        self._costs: dict[int, StepCosts] = {}
        # Decaying counts for each draft position. The first position starts out as accepted.
        self._num_reached = [1.0] + [0.0] * (max_drafts - 1)
        self._num_accepted = list(self._num_reached)
        self._num_new_requests = 0  # since the last probe
        self._probe_steps_left = 0
        self._steps_since_probe = math.inf
        self._num_probes_in_vain = 0

    def sizes(self, batch_size: int) -> list[DraftSize]:
        max_nodes = self._max_tree_rows // batch_size - 1
        return self._chains + [size for size in self._trees if size.num_nodes <= max_nodes]

    def add_requests(self, count: int) -> None:
        self._num_new_requests += count

    def choose(self, batch_size: int) -> SizeChoice:
        if not batch_size:
            return SizeChoice(self._chains[-1])
        costs = self._costs_at(batch_size)
        speeds = self._speeds(batch_size, costs)
        best = self._best_size(batch_size, speeds)
        if self._should_probe(batch_size, costs, is_off=best == _NO_DRAFTS):
            return SizeChoice(self._chains[1], decodes_only=True)
        costs.steps_to_trial -= 1
        if costs.steps_to_trial > 0:
            return SizeChoice(best, decodes_only=costs.steps_to_trial <= 2)
        others = [size for size in self._sizes_worth_trying(batch_size, speeds) if size != best]
        return SizeChoice(_start_trial(others, costs, speeds), decodes_only=True)

    def record(self, batch_size: int, k: int, seconds: float, accepted: Sequence[int]) -> None:
        self._costs_at(batch_size).record(batch_size, DraftSize.chain(k), seconds)
        self._record_acceptance(k, accepted)

    def record_trees(
        self, batch_size: int, size: DraftSize, seconds: float, trees: Sequence[VerifiedTree]
    ) -> None:
        timed_as = next(each for each in self._trees if each.num_nodes >= size.num_nodes)
        self._costs_at(batch_size).record(batch_size, timed_as, seconds)
        chain_lengths = [tree.num_first_children_accepted() for tree in trees]
        self._record_acceptance(size.depth, chain_lengths)
        self._tree_gains.record(timed_as, trees, chain_lengths)

    def _speeds(self, batch_size: int, costs: StepCosts) -> dict[DraftSize, float]:
        """Relative tokens a second, for the sizes that have been timed."""
        min_cost = _MIN_RELATIVE_COST * costs.ratios.get(_NO_DRAFTS, 0)
        speeds = {}
        for size, cost in costs.ratios.items():
            if not size.num_nodes:
                tokens = self._expected_tokens(size.depth)
            elif batch_size * (size.num_nodes + 1) <= self._max_tree_rows:
                chain_tokens = self._expected_tokens(self._trees[0].depth)
                tokens = self._tree_gains.expected_tokens(size, chain_tokens)
            else:
                continue
            speeds[size] = tokens / (max(cost, min_cost) if size.depth else cost)
        return speeds

    def _best_size(self, batch_size: int, speeds: dict[DraftSize, float]) -> DraftSize:
        if not speeds:
            return max(size for size in self.sizes(batch_size) if self._is_safe(batch_size, size))
        fastest = max(speeds, key=speeds.__getitem__)
        return self._chains[-1] if fastest == _longest_chain(speeds) else fastest

    def _sizes_worth_trying(
        self, batch_size: int, speeds: dict[DraftSize, float]
    ) -> list[DraftSize]:
        """All chains and the smallest tree, and then trees for as long as they show promise."""
        sizes = self.sizes(batch_size)
        promising = _PROMISING_SPEED * max(speeds.values(), default=math.inf)
        for index in range(len(self._chains) + 1, len(sizes)):
            size = sizes[index]
            is_promising = size in speeds or speeds.get(sizes[index - 1], 0) >= promising
            if not (is_promising or self._is_safe(batch_size, size)):
                return sizes[:index]
        return sizes

    def _is_safe(self, batch_size: int, size: DraftSize) -> bool:
        """Whether it is a chain, or a tree whose rows are known to cost almost nothing."""
        return not size.num_nodes or batch_size * (size.num_nodes + 1) <= self._free_rows

    def _record_acceptance(self, k: int, accepted: Sequence[int]) -> None:
        self._tree_gains.decay(len(accepted))
        num_ending_at = Counter(accepted)
        num_surviving = len(accepted)
        decay = min(max(1 / _WINDOW_STEPS, len(accepted) / _WINDOW_DRAFTS), 0.5)
        for position in range(len(self._num_accepted)):
            num_reached = num_surviving if position < k else 0
            num_surviving -= num_ending_at[position]
            # Positions that were not tried decay too, so that one trial can overturn old counts.
            kept = 1 - decay if position or self._num_reached[0] > 1 else 1.0
            self._num_reached[position] = self._num_reached[position] * kept + num_reached
            self._num_accepted[position] = self._num_accepted[position] * kept + num_surviving

    def _should_probe(self, batch_size: int, costs: StepCosts, *, is_off: bool) -> bool:
        """While speculation is off, draft for a few steps whenever the batch has turned over."""
        self._steps_since_probe += 1
        if not is_off:
            self._probe_steps_left = 0
            self._num_probes_in_vain = 0
        elif self._num_new_requests >= batch_size:
            num_steps = cdiv(_NUM_PROBE_DRAFTS, batch_size)
            cheapest = min(ratio for size, ratio in costs.ratios.items() if size.depth)
            wasted_steps = num_steps * (cheapest / costs.ratios[_NO_DRAFTS] - 1)
            backoff = min(max(self._num_probes_in_vain, 1), _MAX_PROBE_BACKOFF)
            if self._steps_since_probe >= backoff * wasted_steps / _PROBE_TIME_SHARE:
                self._start_probe(num_steps)
        self._probe_steps_left -= 1
        return self._probe_steps_left >= 0

    def _start_probe(self, num_steps: int) -> None:
        self._probe_steps_left = num_steps
        self._steps_since_probe = 0
        self._num_probes_in_vain += 1  # until it turns the drafter on
        self._num_new_requests = 0
        # The old counts are of other text, so they weigh no more than one draft now.
        scale = 1 / max(self._num_reached[0], 1)
        self._num_reached = [count * scale for count in self._num_reached]
        self._num_accepted = [count * scale for count in self._num_accepted]

    def _costs_at(self, batch_size: int) -> StepCosts:
        """A new bucket starts from a neighbour's ratios, or a draining batch would keep probing."""
        bucket = max(batch_size - 1, 0).bit_length()
        if bucket not in self._costs:
            ratios = {}
            if larger := self._costs.get(bucket + 1):
                ratios = dict(larger.ratios)
            elif smaller := self._costs.get(bucket - 1):  # where a tree looks far too cheap
                ratios = {size: cost for size, cost in smaller.ratios.items() if not size.num_nodes}
            pause = _MIN_STEPS_BETWEEN_TRIALS if ratios else _STEPS_BETWEEN_FIRST_TRIALS
            self._costs[bucket] = StepCosts(ratios, steps_to_trial=pause)
        return self._costs[bucket]

    def _expected_tokens(self, k: int) -> float:
        """The expected acceptance length with `k` drafts, the bonus token included."""
        tokens = 1.0
        survival = 1.0
        rate = 1.0
        for position in range(k):
            prior = _PRIOR_WEIGHT if position else 0
            num_accepted = self._num_accepted[position] + prior * rate
            rate = num_accepted / (self._num_reached[position] + prior)
            survival *= rate
            tokens += survival
        return tokens


def _longest_chain(speeds: dict[DraftSize, float]) -> DraftSize | None:
    """The longest that was timed, which stands for all above it.

    Short drafts and the token budget cut steps short, and steps are timed as they ran.
    """
    return max((size for size in speeds if not size.num_nodes), default=None)


def _start_trial(
    sizes: Sequence[DraftSize], costs: StepCosts, speeds: dict[DraftSize, float]
) -> DraftSize:
    """Pick one of `sizes`, and put off the next trial for as long as this one's cost demands."""
    untried = [size for size in sizes if size not in speeds and size not in costs.tried]
    trial = untried[0] if untried else sizes[costs.num_trials % len(sizes)]
    costs.num_trials += 1
    costs.tried.add(trial)
    costs.steps_to_trial = _MIN_STEPS_BETWEEN_TRIALS
    timed = trial if trial.num_nodes else min(trial, _longest_chain(speeds) or trial)
    if len(untried) > 1 or (untried and trial.num_nodes):  # a good tree brings in the next
        costs.steps_to_trial = _STEPS_BETWEEN_FIRST_TRIALS
    elif timed in speeds:
        fastest = max(speeds, key=speeds.__getitem__)
        relative_cost = costs.ratios[timed] / costs.ratios[fastest]
        wasted_steps = (1 - speeds[timed] / speeds[fastest]) * relative_cost
        pause = math.ceil(wasted_steps / _TRIAL_TIME_SHARE)
        costs.steps_to_trial = max(costs.steps_to_trial, pause)
    return trial
