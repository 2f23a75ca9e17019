"""Running the cascade's `Drafter`s, which draft for the whole batch on the device."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from specframe.contract.drafter import Drafter
from specframe.contract.recurrent import RecurrentDrafter
from specframe.contract.step_data import DraftBatch, Drafts, StepOutcome
from specframe.errors import SpecframeError
from specframe.logs import log
from specframe.scheduler.lookahead import Lookahead
from specframe.spec_decode.cascade_entry import CascadeEntry
from specframe.spec_decode.draft_backend import DraftBackend
from specframe.spec_decode.draft_batch import ChainDraftBatch, TreeDraftBatch
from specframe.spec_decode.draft_buffers import DraftBuffers
from specframe.spec_decode.tree_growth import TreeGrowth
from specframe.spec_decode.trees import DraftSize
from specframe_kernels.checks import INTEGERS
from specframe_kernels.tree.proposals import first_children, write_proposals
from specframe_kernels.tree.state import MAX_EXPANDED


class DeviceDrafters:
    def __init__(self, cascade: Sequence[CascadeEntry]) -> None:
        self.entries = [entry for entry in cascade if isinstance(entry.drafter, Drafter)]
        self.capturable = all(entry.capturable for entry in self.entries)
        self.max_drafts = max((entry.max_drafts for entry in self.entries), default=0)
        # The entries whose `run` reads each step's outcome, split by whether that can be deferred.
        self.with_update = [entry for entry in self.entries if entry.has_update]
        self.deferrable = [entry for entry in self.with_update if entry.can_defer_update]
        self.not_deferrable = [entry for entry in self.with_update if not entry.can_defer_update]
        # The target layers whose auxiliary hidden states any of the drafters reads.
        layers = [layer for entry in cascade for layer in entry.context.metadata.tapped_layers]
        self.aux_layers = tuple(dict.fromkeys(layers))
        self._has_cpu_drafters = len(self.entries) < len(cascade)
        self.lookahead = Lookahead(
            drafter_rows=max((entry.num_lookahead_tokens - 1 for entry in self.entries), default=0),
            tree_growth_rows=max(map(_tree_lookahead, self.entries), default=0),
        )
        self._has_unused_width = any(entry.config.tree_width for entry in cascade)
        self._too_wide = [entry for entry in self.entries if _is_too_wide(entry)]
        if not self.entries:
            self._warn_of_unused_width()

    def draft(
        self,
        backend: DraftBackend,
        k: int,
        buffers: DraftBuffers,
        *,
        has_request_drafts: bool,
    ) -> Drafts:
        """Each request gets the chain of the first entry with any, those from the CPU included."""
        has_cpu_drafts = self._has_cpu_drafters or has_request_drafts
        batch_size = len(backend.slots)
        selected = buffers.selected(batch_size, k, with_probs=backend.with_probs)
        if selected.probs is not None:
            selected.probs.zero_()  # which stands for drafts that were not sampled
        for entry in self.entries:
            batch = ChainDraftBatch(
                slots=backend.slots,
                k=min(k, entry.max_drafts),
                _num_lookahead_tokens=entry.num_lookahead_tokens,
                _backend=backend,
            )
            drafts = _ask(entry, batch) or buffers.empty(batch_size)
            if drafts.parents is not None:
                chain = first_children(drafts.tokens, drafts.parents, drafts.counts, batch.k)
                drafts = Drafts(chain)
            is_first = not has_cpu_drafts and entry is self.entries[0]
            buffers.select(selected, drafts, drafter_index=entry.index, is_first=is_first)
        return selected

    def propose_trees(
        self, backend: DraftBackend, size: DraftSize, proposals: torch.Tensor
    ) -> None:
        """Write each entry's drafts into its part of `proposals` [drafters, B, 2N + 1]."""
        for entry in self.entries:
            depth = min(size.depth, entry.max_drafts)
            num_nodes = min(size.num_nodes, entry.max_nodes)
            trees = TreeGrowth(
                chains=backend,
                size=DraftSize(num_nodes=num_nodes, depth=depth),
                width=entry.tree_width,
                adds_siblings=isinstance(entry.drafter, RecurrentDrafter),
            )
            batch = TreeDraftBatch(
                slots=backend.slots,
                k=depth,
                max_nodes=num_nodes,
                _num_lookahead_tokens=entry.num_lookahead_tokens,
                _backend=backend,
                _trees=trees,
            )
            drafts = _ask(entry, batch) or Drafts(proposals[0, :, :0])
            depth_limits = None
            if (tree := trees.tree_grown_for(drafts)) is not None:
                depth_limits = drafts.counts
                drafts = tree
            write_proposals(
                proposals[entry.index],
                tokens=drafts.tokens[:, :num_nodes],
                parents=None if drafts.parents is None else drafts.parents[:, :num_nodes],
                counts=drafts.counts,
                max_depth=depth,
                depth_limits=depth_limits,
            )
            self._has_unused_width &= not trees.has_grown
            if trees.has_grown and entry in self._too_wide:
                self._too_wide.remove(entry)
                log.warning("tree_width is too large for the depth", lowered_to=entry.tree_width)
        self._warn_of_unused_width()

    def update(self, entries: Sequence[CascadeEntry], outcome: StepOutcome) -> None:
        for entry in entries:
            assert isinstance(entry.drafter, Drafter)
            own_outcome = replace(outcome, taps=self._aux_states_for(entry, outcome.taps))
            with entry.faults.contained(entry.drafter, "run"):
                entry.drafter.run(own_outcome)

    def _warn_of_unused_width(self) -> None:
        if self._has_unused_width:
            self._has_unused_width = False
            log.warning("tree_width has no effect: no drafter grows its tree a level at a time")

    def _aux_states_for(
        self, entry: CascadeEntry, aux_states: torch.Tensor | None
    ) -> torch.Tensor | None:
        layers = entry.context.metadata.tapped_layers
        if aux_states is None or not layers:
            return None
        if layers == self.aux_layers:
            return aux_states
        by_layer = aux_states.chunk(len(self.aux_layers), dim=1)
        return torch.cat([by_layer[self.aux_layers.index(layer)] for layer in layers], dim=1)


def _is_too_wide(entry: CascadeEntry) -> bool:
    return (entry.config.tree_width or 0) > entry.max_tree_width


def _tree_lookahead(entry: CascadeEntry) -> int:
    if not entry.max_nodes:
        return 0
    # Whether another drafter grows trees shows only once it drafts, too late to refuse.
    if isinstance(entry.drafter, RecurrentDrafter) and _is_too_wide(entry):
        raise SpecframeError(
            f"tree_width is {entry.config.tree_width}, and a tree of depth {entry.max_drafts} "
            f"allows {entry.max_tree_width}: at most {MAX_EXPANDED} nodes can be expanded in a step"
        )
    return entry.tree_width * (entry.max_drafts - 1)


def _ask(entry: CascadeEntry, batch: DraftBatch) -> Drafts | None:
    """The entry's drafts, or None if it failed."""
    assert isinstance(entry.drafter, Drafter)
    with entry.faults.contained(entry.drafter, "draft"):
        vocab_size = entry.context.target.checkpoint.vocab_size
        return _validate(entry.drafter.draft(batch), batch, vocab_size)
    return None


def _validate(drafts: object, batch: DraftBatch, vocab_size: int) -> Drafts:
    """Checks shapes and dtypes only: bad ids and parents are cut on the device."""
    if not isinstance(drafts, Drafts) or not isinstance(drafts.tokens, torch.Tensor):
        raise TypeError(f"it must return Drafts of tensors, not {type(drafts).__name__}")
    batch_size = len(batch.slots)
    device = batch.slots.device
    num_drafts = drafts.tokens.shape[-1] if drafts.tokens.ndim else 0
    if drafts.parents is None:
        num_drafts = min(num_drafts, batch.k)
    expected = {
        "tokens": ((batch_size, num_drafts), INTEGERS),
        "counts": ((batch_size,), INTEGERS),
        "probs": ((batch_size, num_drafts, vocab_size), (torch.float32,)),
        "parents": ((batch_size, num_drafts), INTEGERS),
    }
    for field, (shape, dtypes) in expected.items():
        tensor = getattr(drafts, field)
        if tensor is not None and (
            tensor.shape != shape or tensor.dtype not in dtypes or tensor.device != device
        ):
            raise TypeError(
                f"it returned {field} of shape {list(tensor.shape)}, {tensor.dtype}, on "
                f"{tensor.device}; wanted {list(shape)}, {dtypes[0]}, on {device}"
            )
    return drafts
