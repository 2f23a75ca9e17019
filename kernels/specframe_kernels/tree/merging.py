"""Merging the proposals of a cascade's drafters into one well-formed tree for each request.

The drafters take turns, each in its own order, until the tree is full. A path that another drafter
has already put there is joined to it, and is credited to whichever is earlier in the cascade. A
node that is malformed or too deep is dropped with its descendants.
"""

import itertools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from specframe_kernels.decoder.draft_selection import BAD_ID, BAD_PARENT
from specframe_kernels.decoder.token_table import TokenTable
from specframe_kernels.launch import Pointer, Scalar, await_inputs, launch, uses_triton


class MergedTrees(NamedTuple):
    """Views of one int32 tensor, so that one copy brings all of it to the CPU."""

    packed: torch.Tensor  # [B, 3N + drafters]
    tokens: torch.Tensor  # [B, N]; the nodes come first, and then -1, here and in the next two
    parents: torch.Tensor  # [B, N]
    drafters: torch.Tensor  # [B, N]: the cascade entry that each node is credited to
    faults: torch.Tensor  # [B, drafters]: 0, BAD_ID or BAD_PARENT

    @classmethod
    def view(cls, packed: torch.Tensor, num_nodes: int) -> "MergedTrees":
        return cls(packed, *packed.tensor_split([num_nodes, 2 * num_nodes, 3 * num_nodes], dim=1))

    @staticmethod
    def width(num_nodes: int, num_drafters: int) -> int:
        return 3 * num_nodes + num_drafters

    @staticmethod
    def pack_row(
        num_nodes: int,
        *,
        tokens: list[int],
        parents: list[int],
        drafters: list[int],
        faults: list[int],
    ) -> list[int]:
        """One request's row of `packed`."""
        padding = [-1] * (num_nodes - len(tokens))
        return [*tokens, *padding, *parents, *padding, *drafters, *padding, *faults]


def merge_proposals(
    out: MergedTrees,
    proposals: torch.Tensor,
    *,
    table: TokenTable,
    slots: torch.Tensor,
    vocab_size: int,
    kv_capacity: int,
) -> None:
    """Fill `out` from contiguous `proposals` [drafters, B, 2N + 1].

    No path reaches past its request's last token, and no node's KV index reaches `kv_capacity`.
    """
    num_drafters, batch_size, _ = proposals.shape
    num_nodes = out.tokens.shape[1]
    if not uses_triton(proposals):
        lengths = table.lengths[slots].tolist()
        max_lengths = table.max_lengths[slots].tolist()
        rows = [
            _merge_reference(
                own,
                max_depth=max_length - length - 1,
                max_nodes=min(num_nodes, kv_capacity - length),
                vocab_size=vocab_size,
            )
            for own, length, max_length in zip(
                proposals.transpose(0, 1).tolist(), lengths, max_lengths, strict=True
            )
        ]
        out.packed.copy_(torch.tensor(rows, dtype=torch.int32))
        return
    candidates = triton.next_power_of_2(num_drafters * num_nodes)
    launch(
        _merge_trees_kernel,
        (batch_size,),
        out=out.packed,
        proposals=proposals,
        batch_size=batch_size,
        num_nodes=num_nodes,
        slots=slots,
        lengths=table.lengths,
        max_lengths=table.max_lengths,
        vocab_size=vocab_size,
        kv_capacity=kv_capacity,
        DRAFTERS=num_drafters,
        CANDIDATES=max(candidates, 2),
        num_warps=1 if num_drafters == 1 else min(max(candidates // 16, 1), 8),
    )


def _merge_reference(
    proposals: list[list[int]], *, max_depth: int, max_nodes: int, vocab_size: int
) -> list[int]:
    """One request's row of `MergedTrees.packed`."""
    num_nodes = len(proposals[0]) // 2
    faults = [0] * len(proposals)
    # For each drafter, by its own index of a node: the node's path, and its index in the tree.
    placed: list[dict[int, tuple[tuple[int, ...], int]]] = [{-1: ((), -1)} for _ in proposals]
    first_with_path: dict[tuple[int, ...], tuple[int, int]] = {}  # its drafter, and its index
    credits: dict[tuple[int, ...], int] = {}
    nodes: list[tuple[tuple[int, ...], int]] = []  # path and parent
    for index, drafter in itertools.product(range(num_nodes), range(len(proposals))):
        row = proposals[drafter]
        token = row[index]
        parent = row[num_nodes + index]
        if token == -1:
            continue
        if not -1 <= parent < index:
            faults[drafter] = BAD_PARENT.value
        elif not 0 <= token < vocab_size:
            faults[drafter] = max(faults[drafter], BAD_ID.value)
        elif parent in placed[drafter]:
            parent_path, parent_node = placed[drafter][parent]
            path = (*parent_path, token)
            if len(path) > min(row[-1], max_depth):
                continue
            credits[path] = min(credits.get(path, drafter), drafter)
            first_drafter, node = first_with_path.setdefault(path, (drafter, len(nodes)))
            if first_drafter == drafter:
                node = len(nodes)
                nodes.append((path, parent_node))
            placed[drafter][index] = (path, node)

    del nodes[max(max_nodes, 0) :]
    return MergedTrees.pack_row(
        num_nodes,
        tokens=[path[-1] for path, _ in nodes],
        parents=[parent for _, parent in nodes],
        drafters=[credits[path] for path, _ in nodes],
        faults=faults,
    )


@triton.jit(
    do_not_specialize=["batch_size", "num_nodes", "kv_capacity"],
    do_not_specialize_on_alignment=["out", "proposals", "slots"],
)
def _merge_trees_kernel(
    out: Pointer,
    proposals: Pointer,
    batch_size: Scalar,
    num_nodes: Scalar,
    slots: Pointer,
    lengths: Pointer,
    max_lengths: Pointer,
    vocab_size: Scalar,
    kv_capacity: Scalar,
    DRAFTERS: tl.constexpr,
    CANDIDATES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program: one request, with a lane for each proposed node, in the order of their turns."""
    await_inputs(PDL)
    request = tl.program_id(0)
    slot = tl.load(slots + request)
    length = tl.load(lengths + slot)
    lanes = tl.arange(0, CANDIDATES)
    drafters = lanes % DRAFTERS
    indices = lanes // DRAFTERS
    rows = proposals + (drafters * batch_size + request) * (2 * num_nodes + 1)
    tokens = tl.load(rows + indices, mask=indices < num_nodes, other=-1)
    parents = tl.load(rows + num_nodes + indices, mask=tokens != -1, other=-1)
    faults = tl.where((tokens < -1) | (tokens >= vocab_size), BAD_ID, 0)
    faults = tl.where((parents < -1) | (parents >= indices), BAD_PARENT, faults)

    # Walk up to the root. A walk ends at the first node that is absent or malformed.
    is_valid = tokens != -1
    depths = tl.zeros([CANDIDATES], tl.int32)
    hashes = tl.zeros([CANDIDATES], tl.uint32)
    at = tl.where(is_valid, indices, -1)
    while tl.max(at) >= 0:
        is_walking = at >= 0
        token = tl.load(rows + at, mask=is_walking, other=0)
        above = tl.load(rows + num_nodes + at, mask=is_walking, other=-1)
        is_valid &= (token >= 0) & (token < vocab_size)
        is_valid &= (above >= -1) & (above < tl.maximum(at, 0))
        depths += is_walking.to(tl.int32)
        hashes = tl.where(is_walking, (hashes + token.to(tl.uint32) + 1) * 0x2545F491, hashes)
        at = tl.where(is_valid, above, -1)
    is_valid &= depths <= tl.load(rows + 2 * num_nodes)
    is_valid &= depths < tl.load(max_lengths + slot) - length

    joined = lanes
    credits = drafters
    if DRAFTERS > 1:
        # Two paths of one depth may collide. That costs a draft, and still leaves a valid tree.
        is_same = (hashes[:, None] == hashes[None, :]) & (depths[:, None] == depths[None, :])
        is_same &= is_valid[None, :]
        first = tl.min(tl.where(is_same, lanes[None, :], lanes[:, None]), axis=1)
        joined = tl.where(first % DRAFTERS == drafters, lanes, first)
        credits = tl.min(tl.where(is_same, drafters[None, :], DRAFTERS), axis=1)
    is_new = is_valid & (joined == lanes)
    nodes = tl.cumsum(is_new.to(tl.int32), 0) - 1
    parent_lanes = tl.where(is_valid & (parents >= 0), parents * DRAFTERS + drafters, 0)
    parent_nodes = tl.gather(tl.gather(nodes, joined, 0), parent_lanes, 0)
    count = tl.minimum(tl.sum(is_new.to(tl.int32)), tl.minimum(num_nodes, kv_capacity - length))

    out += request * (3 * num_nodes + DRAFTERS)
    is_kept = is_new & (nodes < count)
    tl.store(out + nodes, tokens, mask=is_kept)
    tl.store(out + num_nodes + nodes, tl.where(parents >= 0, parent_nodes, -1), mask=is_kept)
    tl.store(out + 2 * num_nodes + nodes, credits, mask=is_kept)
    for part in tl.static_range(3):
        tl.store(out + part * num_nodes + lanes, -1, mask=(lanes >= count) & (lanes < num_nodes))
    for drafter in tl.static_range(DRAFTERS):
        tl.store(out + 3 * num_nodes + drafter, tl.max(tl.where(drafters == drafter, faults, 0)))
