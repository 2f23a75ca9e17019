"""Running the cascade's `TokenDrafter`s, which draft in Python for one request at a time."""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from specframe.contract.drafter import DraftTree, TokenDrafter
from specframe.contract.resources import RequestInfo
from specframe.scheduler.request import Request
from specframe.spec_decode.cascade_entry import CascadeEntry
from specframe.spec_decode.faults import MALFORMED_TREE, OUTSIDE_VOCABULARY
from specframe.spec_decode.trees import DraftSize


class CpuDraft(NamedTuple):
    """A well-formed chain or tree that fits its step."""

    token_ids: list[int]
    parents: Sequence[int]
    depth: int
    drafter_index: int  # in the cascade, or negative for a draft that came with the request

    @property
    def is_from_request(self) -> bool:
        return self.drafter_index < 0


CpuDrafts = Sequence[Sequence[CpuDraft]]  # for each decoding request, or empty


class CpuDrafter:
    """Keeps a `TokenDrafter`'s per-request instances, and validates what they propose."""

    def __init__(self, entry: CascadeEntry, drafter: TokenDrafter) -> None:
        self.entry = entry
        self._drafter = drafter
        self._vocab_size = entry.context.target.checkpoint.vocab_size
        # By request id: its drafter, and a copy of its tokens that the drafter is free to modify.
        self._running: dict[int, tuple[TokenDrafter, list[int]]] = {}

    def add_request(self, request: RequestInfo) -> None:
        with self.entry.faults.contained(self._drafter, "for_request"):
            self._running[request.id] = (self._drafter.for_request(request), list(request.tokens))

    def remove_request(self, request: RequestInfo) -> None:
        if request.id in self._running:
            drafter, _ = self._running.pop(request.id)
            with self.entry.faults.contained(self._drafter, "on_request_end"):
                drafter.on_request_end(request)

    def propose(self, request: Request, size: DraftSize) -> CpuDraft | None:
        k = min(size.depth, self.entry.max_drafts, request.max_len - len(request.token_ids) - 1)
        if k < 1 or request.id not in self._running:
            return None
        drafter, token_ids = self._running[request.id]
        token_ids += request.token_ids[len(token_ids) :]
        draft = None
        with self.entry.faults.contained(self._drafter, "propose"):
            answer = drafter.propose(token_ids, k)
            if isinstance(answer, DraftTree):
                draft = self._fit_tree(answer, k, min(size.num_nodes, self.entry.max_nodes))
            else:
                draft = self._fit_chain(answer, k)
        if len(token_ids) != len(request.token_ids):
            token_ids[:] = request.token_ids
        return draft if draft and draft.token_ids else None

    def _fit_chain(self, answer: Sequence[int], k: int) -> CpuDraft:
        proposed = [operator.index(token) for token in itertools.islice(answer, k + 1)]
        if len(proposed) > k:
            self._report("it returned more than k ids")
        valid = list(itertools.takewhile(lambda token: 0 <= token < self._vocab_size, proposed))
        if len(valid) < len(proposed):
            self._report(OUTSIDE_VOCABULARY)
        del valid[k:]
        return CpuDraft(
            token_ids=valid,
            parents=range(-1, len(valid) - 1),
            depth=len(valid),
            drafter_index=self.entry.index,
        )

    def _fit_tree(self, tree: DraftTree, max_depth: int, max_nodes: int) -> CpuDraft:
        """Its first `max_nodes` nodes within the depth, or with 0 its path of first children."""
        if len(tree.tokens) != len(tree.parents):
            raise ValueError(f"its tree has {len(tree.tokens)} ids and {len(tree.parents)} parents")
        token_ids: list[int] = []
        parents: list[int] = []
        new_indices = {-1: -1}  # of the nodes that are kept
        depths = {-1: 0}
        for node in range(len(tree.tokens)):
            token = operator.index(tree.tokens[node])
            parent = operator.index(tree.parents[node])
            if not -1 <= parent < node:
                self._report(MALFORMED_TREE)
            elif not 0 <= token < self._vocab_size:
                self._report(OUTSIDE_VOCABULARY)
            elif depths.get(parent, max_depth) < max_depth:
                extends_chain = new_indices[parent] == len(token_ids) - 1
                if len(token_ids) < max_nodes or (extends_chain and not max_nodes):
                    new_indices[node] = len(token_ids)
                    depths[node] = depths[parent] + 1
                    token_ids.append(token)
                    parents.append(new_indices[parent])
        return CpuDraft(
            token_ids=token_ids,
            parents=parents,
            depth=max(depths.values()),
            drafter_index=self.entry.index,
        )

    def _report(self, kind: str) -> None:
        self.entry.faults.report(self._drafter, "propose", kind)


def propose_on_cpu(
    drafters: Sequence[CpuDrafter], request: Request, size: DraftSize
) -> list[CpuDraft]:
    """For a tree, every drafter's drafts. For a chain, those of the first that has any."""
    drafts = []
    for drafter in drafters:
        if draft := drafter.propose(request, size):
            drafts.append(draft)
            if not size.num_nodes:
                break
    return drafts
