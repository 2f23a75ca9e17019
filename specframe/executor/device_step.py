"""The device's work in one step: draft, target forward, verify, commit, drafter update.

Nothing here waits for the device, so all of it can be captured in one CUDA graph. Under tensor
parallelism every rank drafts and verifies, and then takes rank 0's drafts and verdict: a plugin
that draws its own random numbers would otherwise give each rank another text.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from specframe.contract.step_data import Drafts, StepOutcome
from specframe.contract.worker import Phase
from specframe.core.mapping import Mapping
from specframe.executor.async_output import SamplerOutput
from specframe.executor.deferred_update import DeferredUpdate
from specframe.executor.input_batch import InputBatch
from specframe.executor.prefill_inputs import PrefillInputs
from specframe.executor.prompt_logprobs import ScoredChunk, score_chunk
from specframe.executor.step_shapes import StepShape
from specframe.layers.collectives import broadcast, from_rank_zero
from specframe.models.base import CausalModel, ModelOutput
from specframe.spec_decode.cascade import SpecComponents
from specframe.spec_decode.draft_backend import DraftBackend
from specframe.spec_decode.draft_buffers import DraftBuffers
from specframe.spec_decode.step_outcome import EngineStepOutcome
from specframe_kernels import Features, SamplingBatchInfo, Verdict, count_tokens, token_logprobs
from specframe_kernels.decoder.indexing import take_rows
from specframe_kernels.decoder.paged_rows import PagedRows
from specframe_kernels.decoder.token_table import (
    NUM_EMITTED,
    Candidates,
    commit_tokens,
    gather_candidates,
)


@dataclass(frozen=True, kw_only=True)
class StepState:
    """What one phase leaves for the next."""

    drafts: Drafts | None = None
    outcome: StepOutcome | None = None
    outputs: tuple[SamplerOutput, ...] = ()  # of the decodes, then of the prefills that end
    scored_chunks: tuple[ScoredChunk, ...] = ()


@dataclass(kw_only=True)
class DeviceStep:
    """A step with chains, or with no drafts. `TreeStep` drafts and verifies trees instead."""

    mapping: Mapping
    model: CausalModel
    kv_layers: list[torch.Tensor]
    spec: SpecComponents
    batch: InputBatch
    draft_buffers: DraftBuffers
    deferred_update: DeferredUpdate | None
    shape: StepShape
    decode_slots: torch.Tensor  # [B]
    drafter_slots: torch.Tensor  # a copy, so that no write by a drafter can reach the target
    prefill: PrefillInputs | None
    uses_graphs: bool

    def run(self, phases: Sequence[Phase], state: StepState) -> StepState:
        """Run consecutive phases: all three at once, unless the worker splits the step."""
        if "draft" in phases:
            with self._timing("draft"):
                state = StepState(drafts=self._draft())
        if "verify" in phases:
            drafts = state.drafts or self.draft_buffers.empty(self.shape.batch_size)
            state = self._forward_and_verify(drafts)
        if "update" in phases:
            assert state.outcome is not None
            with self._timing("update"):
                self._update_drafters(state.outcome)
            state = replace(state, outcome=None)
        if state.outcome is not None and self.uses_graphs:
            # Otherwise every graph would keep logits of its own for the launch after it.
            state = replace(state, outcome=self.draft_buffers.stage_logits(state.outcome))
        return state

    def _draft(self) -> Drafts:
        with_probs = self.spec.sampler.needs_draft_probs and Features.RANDOM in self.shape.features
        drafts = self.spec.device_drafters.draft(
            self._draft_backend(with_probs=with_probs),
            self.shape.num_drafts,
            self.draft_buffers,
            has_request_drafts=self.shape.has_request_drafts,
        )
        broadcast(drafts.tokens, self.mapping)
        can_shrink = drafts.tokens.is_cpu and not self.uses_graphs and self.prefill is None
        return self._without_padding(drafts) if can_shrink else drafts

    def _without_padding(self, drafts: Drafts) -> Drafts:
        """Shrink this step to its longest chain: on the CPU, every row takes time."""
        length = max(int((drafts.tokens >= 0).sum(1).max()), 1)
        self.shape = self.shape._replace(num_drafts=length)
        probs = None if drafts.probs is None else drafts.probs[:, :length].contiguous()
        return Drafts(drafts.tokens[:, :length].contiguous(), probs=probs)

    def _forward_and_verify(self, drafts: Drafts) -> StepState:
        """Run the target on the drafts, accept those that pass, and append the new tokens."""
        with self._timing("target"):
            candidates = gather_candidates(
                self.batch.token_table, self.decode_slots, drafts.tokens, self.batch.vocab_size
            )
            tokens, rows = self._model_inputs(candidates)
            model_output, sampled_hidden = self._forward_for_sampling(tokens, rows)
            logits = self.model.logits(sampled_hidden)
        with self._timing("verify"):
            outputs = self._verify_and_commit(logits, candidates, drafts.probs)
        outcome = None
        if self.spec.device_drafters.with_update:
            outcome = self._outcome(tokens, rows, model_output, logits, outputs)
        scored_chunks = self._score_prompts(model_output.hidden)
        return StepState(outcome=outcome, outputs=outputs, scored_chunks=scored_chunks)

    def _score_prompts(self, hidden: torch.Tensor) -> tuple[ScoredChunk, ...]:
        if self.prefill is None:
            return ()
        return tuple(
            score_chunk(
                chunk,
                hidden[first_row:],
                model=self.model,
                token_table=self.batch.token_table.tokens,
                vocab_size=self.batch.vocab_size,
            )
            for first_row, chunk in self.prefill.scored_chunks.items()
        )

    def _draft_backend(self, *, with_probs: bool) -> DraftBackend:
        # A grammar's masks depend on the drafts, so they cannot shape them.
        features = self.shape.features & ~Features.CONSTRAINED
        return DraftBackend(
            sampling=SamplingBatchInfo(self.batch.sampling_pools, self.decode_slots, features),
            slots=self.drafter_slots,
            with_probs=with_probs,
            token_table=self.batch.token_table,
            draft_rows=self.batch.draft_rows,
            tree_rows=self.batch.tree_rows,
        )

    def _forward(
        self, tokens: torch.Tensor, rows: PagedRows, output_rows: torch.Tensor | None = None
    ) -> ModelOutput:
        aux_layers = self.spec.device_drafters.aux_layers
        return self.model.forward(tokens, rows, self.kv_layers, aux_layers, output_rows)

    def _forward_for_sampling(
        self, tokens: torch.Tensor, rows: PagedRows
    ) -> tuple[ModelOutput, torch.Tensor]:
        """The target's output, and the hidden states of the rows that get logits.

        The output has the other rows only if prompt logprobs or a drafter's update can read them.
        """
        prefill = self.prefill
        if prefill is not None and (prefill.scored_chunks or self.spec.device_drafters.with_update):
            output = self._forward(tokens, rows)
            return output, take_rows(output.hidden, prefill.sampled_rows)
        output = self._forward(tokens, rows, None if prefill is None else prefill.sampled_rows)
        return output, output.hidden

    def _model_inputs(self, candidates: Candidates) -> tuple[torch.Tensor, PagedRows]:
        """The flat batch: each decoding request's last token and drafts, then prefill chunks."""
        batch_size, query_len = candidates.tokens.shape
        tokens = candidates.tokens.flatten()
        positions = candidates.positions.flatten()
        slots = candidates.slots.flatten()
        groups = [self.batch.uniform_group(batch_size, query_len)] if batch_size else []
        if self.prefill is not None:
            tokens = torch.cat([tokens, self.prefill.tokens])
            positions = torch.cat([positions, self.prefill.positions])
            slots = torch.cat([slots, self.prefill.row_slots])
            groups.append(self.prefill.group)
        return tokens, self.batch.rows(slots, positions, *groups)

    def _verify_and_commit(
        self, logits: torch.Tensor, candidates: Candidates, draft_probs: torch.Tensor | None
    ) -> tuple[SamplerOutput, ...]:
        outputs = []
        if self.shape.batch_size:
            drafts = Drafts(candidates.tokens[:, 1:], candidates.num_drafts, draft_probs)
            outputs.append(self._sample(self._decode_logits(logits), drafts, self.decode_slots))
        if self.prefill is not None and (count := len(self.prefill.sampled_slots)):
            no_drafts = self.draft_buffers.empty(count)
            last_logits = logits[-count:, None]
            outputs.append(self._sample(last_logits, no_drafts, self.prefill.sampled_slots))
        return tuple(outputs)

    def _sample(self, logits: torch.Tensor, drafts: Drafts, slots: torch.Tensor) -> SamplerOutput:
        """Verify `drafts` against `logits` [B, k + 1, V], and append the tokens that result."""
        sampling = SamplingBatchInfo(self.batch.sampling_pools, slots, self.shape.features)
        has_drafts = drafts.tokens.shape[1] > 0
        verdict = self.spec.verify(logits, drafts, sampling)
        return self._commit(
            Verdict(*from_rank_zero(verdict, self.mapping)),
            logits=logits,
            sampling=sampling,
            num_drafts=drafts.counts,
            drafted_by=self.draft_buffers.drafted_by(len(slots)) if has_drafts else None,
        )

    def _commit(
        self,
        verdict: Verdict,
        *,
        logits: torch.Tensor,
        sampling: SamplingBatchInfo,
        num_drafts: torch.Tensor | None,
        drafted_by: torch.Tensor | None = None,
    ) -> SamplerOutput:
        results = commit_tokens(
            self.batch.token_table,
            slots=sampling.slots,
            verdict=verdict,
            num_drafts=num_drafts,
            drafted_by=drafted_by,
        )
        if Features.ADJUSTED in sampling.features:
            count_tokens(sampling, verdict.tokens, results[:, NUM_EMITTED.value].contiguous())
        logprobs = None
        if self.shape.num_logprobs is not None:
            logprobs = token_logprobs(logits, verdict.tokens, self.shape.num_logprobs)
        return SamplerOutput(results=results, logprobs=logprobs, num_accepted=verdict.num_accepted)

    def _outcome(
        self,
        tokens: torch.Tensor,
        rows: PagedRows,
        model_output: ModelOutput,
        logits: torch.Tensor,
        outputs: Sequence[SamplerOutput],
    ) -> StepOutcome:
        prefill = self.prefill
        slots = self.drafter_slots
        has_decodes = self.shape.batch_size > 0
        return EngineStepOutcome(
            slots=slots if prefill is None else torch.cat([slots, prefill.slots]),
            rows=rows,
            tokens=tokens,
            hidden=model_output.hidden,
            taps=model_output.taps,
            logits=self._decode_logits(logits),
            num_accepted=outputs[0].num_accepted if has_decodes else tokens[:0],
            opening_rows=None if prefill is None else prefill.opening_rows,
            _token_table=self.batch.token_table.tokens,
            _chunk_ends=None if prefill is None else prefill.group.starts[1:],
        )

    def _update_drafters(self, outcome: StepOutcome) -> None:
        drafters = self.spec.device_drafters
        if self.deferred_update is not None and self.shape.defers_update:
            self.deferred_update.store(outcome)
            drafters.update(drafters.not_deferrable, outcome)
        else:
            drafters.update(drafters.with_update, outcome)

    def _decode_logits(self, logits: torch.Tensor) -> torch.Tensor:
        """[B, k + 1, V]."""
        batch_size = self.shape.batch_size
        query_len = self.shape.num_drafts + 1
        return logits[: batch_size * query_len].unflatten(0, (batch_size, query_len))

    def _timing(self, phase: str) -> contextlib.AbstractContextManager[None]:
        timer = self.shape.timer
        return contextlib.nullcontext() if timer is None else timer.timing(phase)
