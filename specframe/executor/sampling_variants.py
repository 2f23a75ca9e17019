"""Which sampling options a step's graph provides for.

A variant serves any batch that needs the same or less, and gives each request the same tokens.
"""

from collections.abc import Iterable

import triton

from specframe.executor.step_shapes import StepShape
from specframe_kernels import Features

_SAMPLED = Features.RANDOM | Features.FILTERED
_ALL_FEATURES = _SAMPLED | Features.ADJUSTED | Features.CONSTRAINED


def with_sampling(shape: StepShape) -> StepShape:
    return shape._replace(features=_SAMPLED)


def with_all_features(shape: StepShape, num_logprobs: int) -> StepShape:
    return shape._replace(features=_ALL_FEATURES, num_logprobs=num_logprobs)


class ExactVariants:
    """A graph for each mix of options, which is captured when it turns up."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def covering(self, shape: StepShape, *, is_eager: bool) -> StepShape:
        if not shape.num_logprobs:
            return shape
        rounded = triton.next_power_of_2(shape.num_logprobs)  # so that there are few graphs
        return shape._replace(num_logprobs=min(rounded, self._vocab_size))


class ServingVariants:
    """Few enough graphs to capture them all.

    Every shape has one with all features. The common shapes also have a greedy and a sampled one.
    """

    def __init__(self, common: Iterable[StepShape], max_logprobs: int) -> None:
        self._common = frozenset(common)
        self._max_logprobs = max_logprobs

    def covering(self, shape: StepShape, *, is_eager: bool) -> StepShape:
        """The cheapest variant that does all that `shape` needs."""
        has_choice = is_eager or shape._replace(features=Features.GREEDY) in self._common
        if has_choice and shape.num_logprobs is None and shape.features in _SAMPLED:
            return shape if shape.features == Features.GREEDY else with_sampling(shape)
        return with_all_features(shape, max(self._max_logprobs, shape.num_logprobs or 0))
