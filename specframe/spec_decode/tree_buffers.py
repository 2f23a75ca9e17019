"""A tree step's proposals and merged trees, at fixed addresses for CUDA graphs."""

from collections.abc import Sequence

import numpy as np
import torch

from specframe.spec_decode.cpu_drafters import CpuDrafts
from specframe.spec_decode.trees import PrunedTree
from specframe_kernels.launch import upload
from specframe_kernels.tree.merging import MergedTrees
from specframe_kernels.tree.proposals import proposal_width

_NO_TREE = PrunedTree(nodes=[], tokens=[], parents=[], depth=0)  # of the requests that pad a batch


class TreeBuffers:
    def __init__(
        self, *, max_num_seqs: int, max_nodes: int, num_drafters: int, device: torch.device
    ) -> None:
        self._num_drafters = num_drafters
        size = num_drafters * max_num_seqs * proposal_width(max_nodes)
        self._proposals = torch.zeros(size, dtype=torch.int32, device=device)
        self._merged = self._proposals.new_zeros(
            max_num_seqs * MergedTrees.width(max_nodes, num_drafters)
        )

    def proposals(self, batch_size: int, num_nodes: int) -> torch.Tensor:
        """[drafters, B, 2N + 1]."""
        shape = torch.Size([self._num_drafters, batch_size, proposal_width(num_nodes)])
        return self._proposals[: shape.numel()].view(shape)

    def merged(self, batch_size: int, num_nodes: int) -> MergedTrees:
        width = MergedTrees.width(num_nodes, self._num_drafters)
        return MergedTrees.view(self._merged[: batch_size * width].view(-1, width), num_nodes)

    def prune(
        self, trees: Sequence[PrunedTree], *, batch_size: int, old_nodes: int, new_nodes: int
    ) -> None:
        """Replace the merged trees of `old_nodes` by what is left of them, in `new_nodes`."""
        old = MergedTrees.view(self.merged(batch_size, old_nodes).packed.cpu(), old_nodes)
        drafters = old.drafters.tolist()
        rows = []
        for index, faults in enumerate(old.faults.tolist()):
            tree = trees[index] if index < len(trees) else _NO_TREE
            row = MergedTrees.pack_row(
                new_nodes,
                tokens=tree.tokens,
                parents=tree.parents,
                drafters=[drafters[index][node] for node in tree.nodes],
                faults=faults,
            )
            rows.append(row)
        packed = self.merged(batch_size, new_nodes).packed
        packed.copy_(upload(rows, torch.int32, packed.device))

    def upload(self, cpu_drafts: CpuDrafts, *, batch_size: int, num_nodes: int) -> None:
        """Write the CPU drafters' proposals. The device drafters then write theirs."""
        proposals = self.proposals(batch_size, num_nodes)
        values = np.full(proposals.shape, -1, dtype=np.int32)
        for request, drafts in enumerate(cpu_drafts):
            for draft in drafts:
                row = values[draft.drafter_index, request]
                count = len(draft.token_ids)
                row[:count] = draft.token_ids
                row[num_nodes : num_nodes + count] = draft.parents
                row[-1] = draft.depth
        proposals.copy_(upload(values, torch.int32, proposals.device))
