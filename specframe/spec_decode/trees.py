"""Draft trees on the CPU: the sizes that a step can have, and what it reports of each tree."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specframe.contract.drafter import DraftTree

_SMALLER_TREES = (7, 15, 31)  # with the root, each fills a GEMM's tile of rows


class DraftSize(NamedTuple):
    """Sizes sort by their cost, chains first."""

    num_nodes: int  # of a tree, or 0 for a chain
    depth: int

    @classmethod
    def chain(cls, length: int) -> "DraftSize":
        return cls(num_nodes=0, depth=length)

    def within(self, limit: "DraftSize") -> "DraftSize":
        return DraftSize(min(self.num_nodes, limit.num_nodes), min(self.depth, limit.depth))


def tree_sizes(largest: DraftSize) -> list[DraftSize]:
    """The trees that get CUDA graphs: the configured one, and some that are clearly smaller."""
    if not largest.num_nodes:
        return []
    smaller = [
        DraftSize(num_nodes=num_nodes, depth=min(largest.depth, (num_nodes + 1) // 2))
        for num_nodes in _SMALLER_TREES
        if num_nodes <= 0.75 * largest.num_nodes
    ]
    return [*smaller, largest]


class PrunedTree(NamedTuple):
    """What is left of a tree, or of a chain."""

    nodes: list[int]  # by their indices before
    tokens: list[int]
    parents: list[int]
    depth: int


def prune_tree(tree: DraftTree, is_allowed: Sequence[bool]) -> PrunedTree:
    """Drop the nodes that are not allowed, with their descendants."""
    nodes: list[int] = []
    new_indices = {-1: -1}
    depths = {-1: 0}
    for node, parent in enumerate(tree.parents):
        if is_allowed[node] and parent in new_indices:
            new_indices[node] = len(nodes)
            depths[node] = depths[parent] + 1
            nodes.append(node)
    return PrunedTree(
        nodes=nodes,
        tokens=[tree.tokens[node] for node in nodes],
        parents=[new_indices[tree.parents[node]] for node in nodes],
        depth=max(depths.values()),
    )


@dataclass(slots=True, kw_only=True)
class VerifiedTree:
    """One request's tree in one step."""

    parents: list[int]  # by node
    drafters: list[int]  # by node: the cascade entry that it is credited to
    accepted: list[int]  # the nodes of the accepted path
    faults: list[int]  # by cascade entry

    def num_accepted_within(self, size: DraftSize) -> int:
        """Nodes are listed best first, so a smaller tree would have been a prefix of this one."""
        return min(bisect.bisect_left(self.accepted, size.num_nodes), size.depth)

    def num_first_children_accepted(self) -> int:
        """What a chain would have had accepted."""
        for depth, node in enumerate(self.accepted):
            if self.parents.index(self.parents[node]) != node:
                return depth
        return len(self.accepted)

    def ends_at_a_leaf(self) -> bool:
        return (self.accepted[-1] if self.accepted else -1) not in self.parents
