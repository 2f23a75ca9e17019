"""The steps that run before any request, to compile kernels and to capture graphs.

All their rows belong to the padding slot, so they change no request's state and no request's page.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from specframe.core.math_utils import cdiv
from specframe.executor.input_batch import InputBatch
from specframe.executor.prefill_inputs import PrefillPacker, padding_chunk
from specframe.executor.sampling_variants import with_all_features, with_sampling
from specframe.executor.step_shapes import StepShape, StepShapes
from specframe.scheduler.output import PrefillChunk
from specframe.spec_decode.cascade import SpecComponents
from specframe.spec_decode.draft_length import graph_lengths
from specframe.spec_decode.trees import DraftSize, tree_sizes

# In a larger batch, the CPU drafters seldom serve every request and so spare the device's.
_MAX_BATCH_FOR_CPU_DRAFTS_ALONE = 4
# From one size of an eager step to the next. A kernel's tiling serves a wider range than that.
_ROWS_GROWTH = 1.25
_MAX_SCORED_ROWS = 128  # enough to reach each of the LM head's tilings for a few rows


class PaddingStep(NamedTuple):
    shape: StepShape
    chunks: Sequence[PrefillChunk] = ()

    @property
    def num_rows(self) -> int:
        if self.shape.prefill_size:
            return self.shape.prefill_size.num_rows
        num_prefill_rows = sum(len(chunk.token_ids) for chunk in self.chunks)
        return self.shape.batch_size * self.shape.query_len + num_prefill_rows


@dataclass(frozen=True, kw_only=True)
class StepLimits:
    """What the scheduler may ask for. The sizes are by the number of decoding requests."""

    cascade_sizes: Mapping[int, Sequence[DraftSize]]
    request_draft_sizes: Mapping[int, Sequence[DraftSize]]  # for predictions and forced text
    token_budget: int


@dataclass(frozen=True, kw_only=True)
class PaddingSteps:
    spec: SpecComponents
    batch: InputBatch
    shapes: StepShapes
    prefill_packer: PrefillPacker
    can_defer_update: bool
    limits: StepLimits

    def greedy(self) -> list[PaddingStep]:
        """A small prefill, and a decode step of every size that the cascade may have."""
        steps = [
            PaddingStep(StepShape(batch_size=0, num_drafts=0, prefill_size=size))
            for size in self.prefill_packer.sizes_for_one_chunk
        ]
        chains = list(map(DraftSize.chain, graph_lengths(self.spec.max_drafts)))
        trees = tree_sizes(self.spec.largest_tree)
        for batch_size in self.shapes.batch_sizes.sizes:
            sizes = self.limits.cascade_sizes[batch_size]
            if self.spec.cpu_drafters:  # their drafts can be smaller than was asked for
                sizes = [*sizes, *(size for size in chains + trees if size < max(sizes))]
            steps += [PaddingStep(self._decode(batch_size, size)) for size in sizes]
        return list(dict.fromkeys(steps))

    def common_shapes(self) -> list[StepShape]:
        """The greedy shapes that are common enough for graphs that do no more than they must."""
        shapes = [step.shape for step in self.greedy()]
        if self.spec.cpu_drafters:
            shapes += [
                shape._replace(drafts_on_device=False)
                for shape in shapes
                if shape.batch_size <= _MAX_BATCH_FOR_CPU_DRAFTS_ALONE and not shape.num_nodes
            ]
        return list(dict.fromkeys(shapes))

    def for_serving(self, max_logprobs: int) -> list[PaddingStep]:
        """Every graph of `ServingVariants`, and eager steps that load the remaining kernels."""
        common = self.common_shapes()
        decodes = dict.fromkeys(self._all_decodes())
        steps = [PaddingStep(shape) for shape in (*common, *map(with_sampling, common))]
        steps += [PaddingStep(with_all_features(shape, max_logprobs)) for shape in decodes]
        steps += [
            PaddingStep(with_all_features(shape, max_logprobs), chunks)
            for shape, chunks in self._small_prefills()
        ]
        # The variants take turns, since a kernel depends on the rows or the options, seldom both.
        for index, (shape, chunks) in enumerate(self._eager_prefills()):
            variants = (shape, with_sampling(shape), with_all_features(shape, max_logprobs))
            steps.append(PaddingStep(variants[index % len(variants)], chunks))
        for shape, chunks in self._decodes_beside_prefill():
            variants = (shape, with_sampling(shape), with_all_features(shape, max_logprobs))
            steps += [PaddingStep(variant, chunks) for variant in variants]
        return steps

    def _decode(self, batch_size: int, size: DraftSize) -> StepShape:
        return StepShape(
            batch_size=batch_size,
            num_drafts=size.depth,
            num_nodes=size.num_nodes,
            drafts_on_device=bool(size.depth and self.spec.device_drafters.entries),
            defers_update=not size.depth and self.can_defer_update,
        )

    def _all_decodes(self) -> Iterator[StepShape]:
        for num_requests, cascade_sizes in self.limits.cascade_sizes.items():
            batch_size = self.shapes.batch_sizes.round_up(num_requests)
            for scheduled in cascade_sizes:
                for size in self.shapes.sizes_within(scheduled):
                    # A step shrinks to the CPU's drafts, or to what a grammar leaves of a tree.
                    if size == scheduled or size.num_nodes or self.spec.cpu_drafters:
                        yield self._decode(batch_size, size)
            for scheduled in self.limits.request_draft_sizes[num_requests]:
                yield self._decode(batch_size, scheduled)._replace(has_request_drafts=True)
                # These also serve any other chain that is verified from the draft buffers.
                for size in self.shapes.sizes_within(scheduled):
                    yield StepShape(batch_size, size.depth, has_request_drafts=size.depth > 0)

    def _small_prefills(self) -> Iterator[PaddingStep]:
        for size in self.prefill_packer.sizes:
            chunks = self._chunks(size.num_rows - 1, size.num_chunks - 1)
            if self.prefill_packer.graph_size(chunks) == size:  # or the context is too short
                yield PaddingStep(StepShape(batch_size=0, num_drafts=0, prefill_size=size), chunks)

    def _eager_prefills(self) -> Iterator[PaddingStep]:
        """A ladder of sizes up to the budget, each as few long prompts and as many short ones."""
        max_chunks = self.batch.max_num_running
        for num_rows in _ladder(self.limits.token_budget):
            min_chunks = min(cdiv(num_rows, self.batch.max_model_len), max_chunks)
            first, *others = self._chunks(num_rows, min_chunks)
            # With prompt logprobs all rows reach the last MLP, which may have kernels of its own.
            scored = range(min(len(first.token_ids), _MAX_SCORED_ROWS))
            long_prompts = [replace(first, scored=scored), *others]
            short_prompts = self._chunks(num_rows, max(min(num_rows // 8, max_chunks), min_chunks))
            for chunks in (long_prompts, short_prompts):
                yield PaddingStep(StepShape(batch_size=0, num_drafts=0), chunks)

    def _decodes_beside_prefill(self) -> Iterator[PaddingStep]:
        """Chains of each length beside a prefill, which is scored for its prompt logprobs."""
        max_len = self.batch.max_model_len
        chunk = replace(padding_chunk(self.batch, min(16, max_len)), is_first=True, is_last=True)
        # It scores 16 rows or 5, since Triton specialises on whether 16 divides the logits' stride.
        starts = itertools.cycle((0, min(11, max_len - 1)))
        sizes = (*self.limits.cascade_sizes[1], *self.limits.request_draft_sizes[1])
        longest = max(size.depth for size in sizes)
        for length in sorted({*graph_lengths(longest), *range(self.spec.max_drafts + 1)}):
            shape = StepShape(
                batch_size=1,
                num_drafts=length,
                drafts_on_device=bool(length and self.spec.device_drafters.entries),
                has_request_drafts=length > 0,
            )
            scored = range(next(starts), len(chunk.token_ids))
            yield PaddingStep(shape, [replace(chunk, scored=scored, num_top_logprobs=1)])

    def _chunks(self, num_rows: int, num_chunks: int) -> list[PrefillChunk]:
        """Whole prompts with `num_rows` in all, as far as the context's length allows."""
        lengths = ((num_rows + index) // num_chunks for index in range(num_chunks))
        chunks = (padding_chunk(self.batch, min(x, self.batch.max_model_len)) for x in lengths)
        return [replace(chunk, is_first=True, is_last=True) for chunk in chunks]


def _ladder(largest: int) -> list[int]:
    """With a multiple of 16 beside each size, since Triton specialises on those."""
    sizes = {largest}
    size = 1
    while size < largest:
        sizes |= {size, max(size // 16 * 16, 1)}
        size = max(int(size * _ROWS_GROWTH) | 1, size + 1)
    return sorted(sizes)
