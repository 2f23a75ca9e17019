"""Copying a step's sampled tokens to the CPU without waiting for the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from specframe.executor.prompt_logprobs import ScoredChunk
from specframe.executor.timing import DeviceEvent
from specframe.scheduler.output import PrefillChunk
from specframe.spec_decode.trees import DraftSize, VerifiedTree
from specframe_kernels import Logprobs
from specframe_kernels.tree.merging import MergedTrees


class TreeOutput(NamedTuple):
    trees: torch.Tensor  # `MergedTrees.packed`
    path: torch.Tensor  # `TreeVerdict.path`


class SamplerOutput(NamedTuple):
    """The tensors for one group of requests: the decoding ones, or those that end a prefill."""

    results: torch.Tensor  # from `commit_tokens`, a row for each request
    logprobs: Logprobs | None
    num_accepted: torch.Tensor  # for the drafters, who must not get a view of `results`
    tree: TreeOutput | None = None

    def to_cpu(self) -> "SamplerOutput":
        logprobs = None if self.logprobs is None else Logprobs(*map(_to_cpu, self.logprobs))
        tree = None if self.tree is None else TreeOutput(*map(_to_cpu, self.tree))
        return self._replace(results=_to_cpu(self.results), logprobs=logprobs, tree=tree)


def scores_to_cpu(scored: ScoredChunk) -> ScoredChunk:
    return scored._replace(logprobs=Logprobs(*map(_to_cpu, scored.logprobs)))


def _to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", non_blocking=True, copy=True)


@dataclass(slots=True, kw_only=True)
class SampledTokens:
    """What one request got from one step."""

    token_ids: list[int]  # the accepted drafts, then the bonus token or the correction
    logprobs: list[dict[int, float]] | None
    num_accepted: int
    num_drafted: int
    failed: bool  # no token could be sampled after `token_ids`
    drafter_index: int  # of a chain
    draft_fault: int  # BAD_ID or BAD_PARENT if a chain was cut at one, else 0
    tree: VerifiedTree | None


@dataclass(frozen=True, kw_only=True)
class AsyncOutput:
    """A launched step. Its copies are queued at once, since the next step reuses their memory."""

    groups: Sequence[SamplerOutput]  # on the CPU, and valid once `end` has passed
    num_logprobs: Sequence[Sequence[int | None]]  # for each request of each group, less the padding
    scored_chunks: Sequence[ScoredChunk]  # on the CPU too
    size: DraftSize  # that each decoding request had rows for
    has_valid_timing: bool  # it had no prefill, compilation or capture
    start: DeviceEvent
    end: DeviceEvent

    def read(self) -> list[SampledTokens]:
        """In the order of `SchedulerOutput.sampled_ids`. Call `end.synchronize()` first."""
        sampled = []
        for group, num_logprobs in zip(self.groups, self.num_logprobs, strict=True):
            rows = group.results.tolist()
            for index, top_n in enumerate(num_logprobs):
                emitted, accepted, drafted, drafter, fault, failed, *token_ids = rows[index]
                logprobs = None
                if group.logprobs is not None and top_n is not None:
                    logprobs = _read_logprobs(group.logprobs, index, emitted, top_n)
                tokens = SampledTokens(
                    token_ids=token_ids[:emitted],
                    logprobs=logprobs,
                    num_accepted=accepted,
                    num_drafted=drafted,
                    failed=failed,
                    drafter_index=drafter,
                    draft_fault=fault,
                    tree=None,
                )
                sampled.append(tokens)
            if group.tree is not None:
                _read_trees(group.tree, self.size.num_nodes, sampled)
        return sampled

    def read_prompt_logprobs(self) -> Iterator[tuple[PrefillChunk, list[dict[int, float]]]]:
        """Each chunk that was scored, with a dict for each position of its `scored`."""
        for chunk, logprobs in self.scored_chunks:
            yield chunk, _read_logprobs(logprobs, 0, len(chunk.scored), chunk.num_top_logprobs)


def _read_trees(output: TreeOutput, num_nodes: int, sampled: Sequence[SampledTokens]) -> None:
    trees = MergedTrees.view(output.trees, num_nodes)
    columns = [each.tolist() for each in (trees.parents, trees.drafters, trees.faults, output.path)]
    for tokens, parents, drafters, faults, path in zip(sampled, *columns, strict=False):
        tokens.tree = VerifiedTree(
            parents=parents[: tokens.num_drafted],
            drafters=drafters[: tokens.num_drafted],
            accepted=[row - 1 for row in path[1 : 1 + tokens.num_accepted]],
            faults=faults,
        )


def _read_logprobs(
    logprobs: Logprobs, index: int, num_tokens: int, top_n: int
) -> list[dict[int, float]]:
    ids = logprobs.ids[index, :num_tokens, : 1 + top_n].tolist()
    values = logprobs.values[index, :num_tokens, : 1 + top_n].tolist()
    return [dict(zip(*row, strict=True)) for row in zip(ids, values, strict=True)]
