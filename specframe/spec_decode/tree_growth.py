"""Growing one drafter's trees in one step."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from specframe.contract.step_data import Advance, Drafts, LogitsOf
from specframe.spec_decode.draft_backend import DraftBackend
from specframe.spec_decode.trees import DraftSize
from specframe_kernels.decoder.indexing import take_rows
from specframe_kernels.tree.expansion import Frontier, expand
from specframe_kernels.tree.selection import select
from specframe_kernels.tree.state import TreeState


@dataclass(kw_only=True)
class TreeGrowth:
    chains: DraftBackend
    size: DraftSize
    width: int
    # Whether a chain from `sample` gets each draft's runners-up as leaves. They need no pass of
    # the drafter, so this also serves one that cannot attend over a tree.
    adds_siblings: bool
    has_grown: bool = False
    _siblings: TreeState | None = None
    # A drafter that is written for chains hands back the tokens that it was given. They are known
    # by identity, since comparing their values would wait for the device.
    _chain: torch.Tensor | None = None
    _tree: Drafts | None = None  # what that chain stands for

    def sample(
        self, logits: torch.Tensor, earlier: Drafts | None, target_ids: torch.Tensor | None
    ) -> Drafts:
        drafts = self.chains.sample(logits, earlier, target_ids)
        level = drafts.tokens.shape[1] - 1
        if earlier is None and self.adds_siblings:
            self._siblings = TreeState(len(logits), self.size.depth, 1, logits.device)
        elif earlier is None or earlier.tokens is not self._chain or level >= self.size.depth:
            self._siblings = None
        self._chain = drafts.tokens
        self._tree = None
        if self._siblings is not None:
            self._expand(self._siblings, logits, level, target_ids)
            if level == self.size.depth - 1:
                self._tree = self._select(self._siblings)
        return drafts

    def grow(
        self,
        states: torch.Tensor,
        advance: Advance,
        logits: LogitsOf,
        target_ids: torch.Tensor | None,
    ) -> Drafts:
        self.has_grown = True
        tree = TreeState(len(states), self.size.depth, self.width, states.device)
        for level in range(self.size.depth):
            frontier = self._expand(tree, logits(states), level, target_ids)
            if frontier is not None:
                parent_states = take_rows(states, frontier.parent_rows)
                rows = self.chains.tree_rows(frontier, self.width)
                states = advance(frontier.tokens, parent_states, rows)
        return self._select(tree)

    def chain_for(self, drafts: Drafts) -> Drafts:
        """The path of first children, which `select` puts first."""
        self._tree = drafts
        self._chain = drafts.tokens[:, : self.size.depth]
        return Drafts(self._chain)

    def tree_grown_for(self, drafts: Drafts) -> Drafts | None:
        """The tree that a returned chain stands for, with that chain as its first children."""
        tree = self._tree
        if tree is None or drafts.parents is not None:
            return None
        if drafts.tokens is self._chain:
            return tree
        depth = min(self.size.depth, self.size.num_nodes)
        chain = F.pad(drafts.tokens, (0, depth - drafts.tokens.shape[1]), value=-1)
        return Drafts(torch.cat([chain, tree.tokens[:, depth:]], dim=1), parents=tree.parents)

    def _expand(
        self, tree: TreeState, logits: torch.Tensor, level: int, target_ids: torch.Tensor | None
    ) -> Frontier | None:
        by_request = logits.unflatten(0, (len(tree.tokens), -1))
        return expand(tree, by_request, self.chains.sampling, level, target_ids)

    def _select(self, tree: TreeState) -> Drafts:
        tokens, parents = select(tree, self.size.num_nodes)
        return Drafts(tokens, parents=parents)
