"""A step's token masks, for grammars and token filters. Drafts that they forbid lose their rows."""

from collections.abc import Mapping

import numpy as np

from specframe.contract.drafter import DraftTree
from specframe.engine.request import EngineRequest
from specframe.executor.model_runner import ModelRunner, PreparedStep
from specframe.sampling.token_filter import Bitmask, allows
from specframe.spec_decode.trees import PrunedTree, prune_tree

_NO_DRAFTS = DraftTree([], [])


def apply_masks(
    runner: ModelRunner, step: PreparedStep, requests: Mapping[int, EngineRequest]
) -> None:
    """The one place where a launch waits for the device: the masks depend on the drafts."""
    batch = step.scheduled
    drafts = dict(zip(batch.decode_ids, runner.read_drafts(step), strict=True))
    slots = {
        request_id: slot
        for request_id, slot in zip(batch.sampled_ids, batch.sampled_slots, strict=True)
        if requests[request_id].sampling.constrained
    }
    masks = {key: requests[key].masks(drafts.get(key, _NO_DRAFTS)) for key in slots}

    is_allowed = {key: _allowed_nodes(drafts[key], masks[key]) for key in slots if key in drafts}
    if step.can_prune and not all(map(all, is_allowed.values())):
        pruned = {key: _pruned(tree, is_allowed.get(key)) for key, tree in drafts.items()}
        runner.prune(step, list(pruned.values()))
        for key in is_allowed:
            masks[key] = masks[key][[0, *(1 + node for node in pruned[key].nodes)]]

    num_words = next(iter(masks.values())).shape[1]
    padded = np.full((len(masks), step.query_len, num_words), -1, dtype=np.int32)
    for rows, own in zip(padded, masks.values(), strict=True):
        rows[: len(own)] = own
    runner.set_grammar_masks(list(slots.values()), padded)


def _allowed_nodes(tree: DraftTree, masks: Bitmask) -> list[bool]:
    pairs = zip(tree.tokens, tree.parents, strict=True)
    return [allows(masks[1 + parent], token) for token, parent in pairs]


def _pruned(tree: DraftTree, is_allowed: list[bool] | None) -> PrunedTree:
    return prune_tree(tree, [True] * len(tree.tokens) if is_allowed is None else is_allowed)
