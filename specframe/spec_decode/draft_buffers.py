"""A step's drafts, at fixed addresses so that a captured CUDA graph can read them."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from specframe.contract.step_data import Drafts, StepOutcome
from specframe.spec_decode.cpu_drafters import CpuDrafts
from specframe.spec_decode.trees import PrunedTree
from specframe_kernels.decoder.draft_selection import DRAFTED_BY_WIDTH, NO_DRAFTER, select_drafts
from specframe_kernels.launch import upload


class DraftBuffers:
    def __init__(
        self,
        *,
        max_num_seqs: int,
        max_chain_rows: int,
        max_nodes: int,
        vocab_size: int,
        device: torch.device,
    ) -> None:
        self.vocab_size = vocab_size
        self._max_rows = {"logits": max_chain_rows, "tree_logits": max_num_seqs * (max_nodes + 1)}
        self._logits: dict[str, torch.Tensor] = {}
        # `drafted_by`, then the tokens, so that the CPU drafts arrive in one copy.
        size = max_num_seqs * DRAFTED_BY_WIDTH.value + max_chain_rows
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)
        self._zeros = self._buffer.new_zeros(max_num_seqs + 1)

    def empty(self, batch_size: int) -> Drafts:
        return Drafts(self._buffer[:0].view(batch_size, 0), counts=self._zeros[:batch_size])

    def drafted_by(self, batch_size: int) -> torch.Tensor:
        """[B, 2]: whose drafts each request got, and any fault in them."""
        return self._buffer[: batch_size * DRAFTED_BY_WIDTH.value].view(-1, DRAFTED_BY_WIDTH.value)

    def selected(self, batch_size: int, k: int, *, with_probs: bool = False) -> Drafts:
        """[B, k] tokens, padded with -1."""
        start = batch_size * DRAFTED_BY_WIDTH.value
        tokens = self._buffer[start : start + batch_size * k].view(batch_size, k)
        probs = self._probs[: batch_size * k].unflatten(0, (batch_size, k)) if with_probs else None
        return Drafts(tokens, probs=probs)

    def upload(self, cpu_drafts: CpuDrafts, batch_size: int, k: int) -> Drafts:
        drafted_by = [NO_DRAFTER.value, 0] * batch_size
        tokens = [-1] * (batch_size * k)
        for index, drafts in enumerate(cpu_drafts):
            for draft in drafts:  # one at most
                drafted_by[index * DRAFTED_BY_WIDTH.value] = draft.drafter_index
                tokens[index * k : index * k + len(draft.token_ids)] = draft.token_ids
        values = upload(drafted_by + tokens, torch.int32, self._buffer.device)
        self._buffer[: len(values)].copy_(values)
        return self.selected(batch_size, k)

    def prune(self, chains: Sequence[PrunedTree], batch_size: int, k: int) -> Drafts:
        """Replace the selected chains by what is left of them. Each keeps its drafter."""
        tokens = [chain.tokens + [-1] * (k - chain.depth) for chain in chains]
        tokens += [[-1] * k] * (batch_size - len(chains))
        selected = self.selected(batch_size, k)
        selected.tokens.copy_(upload(tokens, torch.int32, self._buffer.device))
        return selected

    def select(
        self, selected: Drafts, drafts: Drafts, *, drafter_index: int, is_first: bool
    ) -> None:
        """Put `drafts` into `selected` for the requests that no earlier drafter has served."""
        drafted_by = self.drafted_by(len(selected.tokens))
        select_drafts(
            selected=selected.tokens,
            drafted_by=drafted_by,
            tokens=drafts.tokens,
            counts=drafts.counts,
            drafter_index=drafter_index,
            vocab_size=self.vocab_size,
            is_first=is_first,
        )
        if selected.probs is not None and drafts.probs is not None:
            probs = selected.probs[:, : drafts.probs.shape[1]]
            has_won = drafted_by[:, 0, None, None] == drafter_index
            torch.where(has_won, drafts.probs, probs, out=probs)

    def stage_logits(self, outcome: StepOutcome) -> StepOutcome:
        """The same outcome, with its logits in buffers that all graphs share."""
        staged: dict[str, Any] = {}
        for field, max_rows in self._max_rows.items():
            if (logits := getattr(outcome, field)) is None:
                continue
            if field not in self._logits:
                self._logits[field] = logits.new_empty(max_rows * logits.shape[-1])
            staged[field] = self._logits[field][: logits.numel()].view(logits.shape).copy_(logits)
        return replace(outcome, **staged)

    @functools.cached_property
    def _probs(self) -> torch.Tensor:
        max_rows = self._max_rows["logits"]
        return self._buffer.new_empty(max_rows, self.vocab_size, dtype=torch.float32)
