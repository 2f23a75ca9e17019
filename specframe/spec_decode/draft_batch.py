"""The `DraftBatch` that a drafter is given, in a step with chains and in one with trees."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from specframe.contract.step_data import Advance, DraftBatch, Drafts, LogitsOf, PagedRows
from specframe.errors import SpecframeError
from specframe.spec_decode.draft_backend import DraftBackend
from specframe.spec_decode.tree_growth import TreeGrowth


@dataclass(frozen=True, kw_only=True)
class ChainDraftBatch(DraftBatch):
    _backend: DraftBackend
    _num_lookahead_tokens: int

    @property
    def last_tokens(self) -> torch.Tensor:
        return self._backend.last_tokens()

    def rows(
        self,
        offset: int,
        width: int = 1,
        *,
        bidirectional: bool = False,
        window_from_start: bool = False,
    ) -> PagedRows:
        if offset + width > self._num_lookahead_tokens:
            raise SpecframeError(
                f"rows({offset}, {width}) reach past the {self._num_lookahead_tokens} positions "
                f"that have pages; declare SpecMetadata(num_lookahead_tokens={offset + width})"
            )
        rows = self._backend.rows(offset, width)
        (group,) = rows.groups
        group = group._replace(is_bidirectional=bidirectional, window_from_start=window_from_start)
        return replace(rows, groups=(group,))

    def sample(
        self,
        logits: torch.Tensor,
        earlier: Drafts | None = None,
        *,
        target_ids: torch.Tensor | None = None,
    ) -> Drafts:
        return self._backend.sample(logits, earlier, target_ids)

    def sample_block(
        self,
        logits: torch.Tensor,
        *,
        bias: Callable[[torch.Tensor], torch.Tensor] | None = None,
        target_ids: torch.Tensor | None = None,
    ) -> Drafts:
        if logits.ndim != 3 or logits.shape[1] < self.k:
            raise SpecframeError(
                f"sample_block needs logits of shape [B, {self.k} or more, ids], got "
                f"{list(logits.shape)}; SpecMetadata.num_speculative_tokens caps the drafts"
            )
        by_position = iter(logits.unbind(1))

        def logits_after(previous: torch.Tensor) -> torch.Tensor:
            """`previous` is [T, 1], with the same number of nodes for each request."""
            own = next(by_position)[:, None].expand(-1, len(previous) // len(logits), -1)
            if bias is not None:
                own = own + bias(previous[:, 0]).view_as(own)
            return own.flatten(0, 1)

        return self._grow_from_tokens(logits_after, target_ids)

    def grow(
        self,
        states: torch.Tensor,
        advance: Advance,
        logits: LogitsOf,
        *,
        target_ids: torch.Tensor | None = None,
        min_confidence: float = 0.0,
    ) -> Drafts:
        scores = logits(states)
        drafts = self.sample(scores, target_ids=target_ids)
        confidence = torch.ones(len(scores))
        for offset in range(self.k - 1):
            if min_confidence and scores.is_cpu:  # a CUDA graph has a fixed length
                confidence *= scores.softmax(1).amax(1)
                if confidence.mean() < min_confidence:
                    break
            states = advance(drafts.tokens[:, -1], states, self.rows(offset))
            scores = logits(states)
            drafts = self.sample(scores, drafts, target_ids=target_ids)
        return drafts

    def _grow_from_tokens(self, logits_after: LogitsOf, target_ids: torch.Tensor | None) -> Drafts:
        drafts = self.sample(logits_after(self.last_tokens[:, None]), target_ids=target_ids)
        for _ in range(self.k - 1):
            drafts = self.sample(logits_after(drafts.tokens[:, -1:]), drafts, target_ids=target_ids)
        return drafts

    def _as_chain(self, grown: Drafts) -> Drafts:
        return grown


@dataclass(frozen=True, kw_only=True)
class TreeDraftBatch(ChainDraftBatch):
    _trees: TreeGrowth

    def sample(
        self,
        logits: torch.Tensor,
        earlier: Drafts | None = None,
        *,
        target_ids: torch.Tensor | None = None,
    ) -> Drafts:
        return self._trees.sample(logits, earlier, target_ids)

    def grow(
        self,
        states: torch.Tensor,
        advance: Advance,
        logits: LogitsOf,
        *,
        target_ids: torch.Tensor | None = None,
        min_confidence: float = 0.0,
    ) -> Drafts:
        return self._trees.grow(states, advance, logits, target_ids)

    def _grow_from_tokens(self, logits_after: LogitsOf, target_ids: torch.Tensor | None) -> Drafts:
        roots = self.last_tokens[:, None]
        return self.grow(roots, _token_as_state, logits_after, target_ids=target_ids)

    def _as_chain(self, grown: Drafts) -> Drafts:
        return self._trees.chain_for(grown)


def _token_as_state(tokens: torch.Tensor, states: torch.Tensor, rows: PagedRows) -> torch.Tensor:
    return tokens[:, None]
