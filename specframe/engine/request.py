"""A request as the engine sees it: the scheduler's record, with its options and its output."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from specframe.contract.drafter import DraftTree
from specframe.contract.resources import RequestInfo
from specframe.engine.output_processor import OutputProcessor
from specframe.engine.outputs import TokenLogprobs
from specframe.executor.async_output import SampledTokens
from specframe.sampling.token_filter import Bitmask, TokenFilter
from specframe.scheduler.request import Request
from specframe.spec_decode.prediction import Prediction
from specframe.spec_decode.request_drafts import FORCED_TEXT, PREDICTION, RequestDraft
from specframe.spec_decode.trees import VerifiedTree
from specframe_kernels import SamplingRequest

if TYPE_CHECKING:
    from specframe.sampling.grammar import Grammar

# That the model spells the end of a forced text as we do, and not as the start of a longer token.
_OPEN_END_CHANCE = 0.7


@dataclass(eq=False, kw_only=True)
class EngineRequest(Request):
    sampling: SamplingRequest  # with its seed drawn, so that preemption does not change it
    is_chat: bool
    num_logprobs: int | None
    grammar: Grammar | None
    token_filter: TokenFilter | None
    prediction: Prediction | None
    output: OutputProcessor
    last_tree: VerifiedTree | None = None  # of its latest step

    @property
    def is_finished(self) -> bool:
        return self.output.result is not None

    def info(self, slot: int) -> RequestInfo:
        tokens = tuple(self.token_ids)
        return RequestInfo(id=self.id, slot=slot, tokens=tokens, prompt_length=self.prompt_len)

    def own_draft(self, max_tokens: int) -> RequestDraft | None:
        """From its prediction or from the text that its grammar forces, whichever promises more."""
        max_tokens = min(max_tokens, self.max_len - len(self.token_ids) - 1)
        if max_tokens < 1:
            return None
        certain, likely = self.grammar.forced_tokens(max_tokens) if self.grammar else ([], [])
        sure = [1.0] * len(certain)
        drafts = []
        predicted = self.prediction.draft(max_tokens) if self.prediction else None
        if predicted is not None and predicted.token_ids[: len(certain)] == certain:
            drafts.append(replace(predicted, chances=sure + predicted.chances[len(certain) :]))
        if certain or likely:
            forced = RequestDraft(
                token_ids=certain + likely,
                chances=sure + [_OPEN_END_CHANCE] * len(likely),
                source=FORCED_TEXT,
            )
            drafts.append(forced)
        return max(drafts, key=lambda each: each.expected_accepted(max_tokens)[-1], default=None)

    def masks(self, drafts: DraftTree) -> Bitmask:
        """[1 + drafts, words]: the ids that are allowed next, and those after each draft."""
        masks = []
        if self.grammar is not None:
            masks.append(self.grammar.masks(drafts.tokens, drafts.parents))
        if self.token_filter is not None:
            start = max(len(self.token_ids) - self.token_filter.lookback, self.prompt_len)
            recent = self.token_ids[start:]
            masks.append(self.token_filter.masks(recent, drafts.tokens, drafts.parents))
        return functools.reduce(operator.and_, masks)

    def add_prompt_logprobs(self, positions: range, logprobs: list[TokenLogprobs]) -> None:
        """After preemption, some of `positions` may come for the second time."""
        assert self.output.prompt_logprobs is not None
        new = logprobs[self.unscored.start - positions.start :]
        self.output.prompt_logprobs += new
        self.unscored = self.unscored[len(new) :]

    def append(self, sampled: SampledTokens) -> int:
        """Add a step's tokens, up to a stop. Returns how many of those were accepted drafts."""
        num_accepted = self._append_until_stop(sampled)
        if self.prediction is not None and sampled.drafter_index == PREDICTION:
            self.prediction.drafted += sampled.num_drafted
            self.prediction.accepted += num_accepted
        return num_accepted

    def _append_until_stop(self, sampled: SampledTokens) -> int:
        output = self.output
        self.last_tree = sampled.tree
        output.stats.steps += bool(sampled.token_ids)
        output.stats.drafted += sampled.num_drafted
        for index, token in enumerate(sampled.token_ids):
            self.token_ids.append(token)
            if self.prediction is not None:
                self.prediction.advance(token)
            can_stop = True
            if self.grammar is not None:
                can_stop = token in output.rules.token_ids and self.grammar.can_end()
                self.grammar.advance(token)
            logprobs = None if sampled.logprobs is None else sampled.logprobs[index]
            output.add(token, logprobs, index < sampled.num_accepted, can_stop)
            if output.result is not None:
                return min(index + 1, sampled.num_accepted)
        if sampled.failed:
            output.finish("error", self._failure_cause())
        return sampled.num_accepted

    def _failure_cause(self) -> str:
        if self.grammar is not None and (error := self.grammar.find_error()):
            return f"the grammar failed: {error}"
        return (
            "no token could be chosen: the model's logits were NaN, or the options masked every id"
        )
