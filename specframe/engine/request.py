"""A request as the engine sees it: the scheduler's record, with its options and its output."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from specframe.contract.drafter import DraftTree
from specframe.contract.resources import RequestInfo
from specframe.engine.output_processor import OutputProcessor
from specframe.executor.async_output import SampledTokens
from specframe.sampling.token_filter import Bitmask, TokenFilter
from specframe.scheduler.request import Request
from specframe.spec_decode.trees import VerifiedTree
from specframe_kernels import SamplingRequest

if TYPE_CHECKING:
    from specframe.sampling.grammar import Grammar


@dataclass(eq=False, kw_only=True)
class EngineRequest(Request):
    sampling: SamplingRequest  # with its seed drawn, so that preemption does not change it
    is_chat: bool
    num_logprobs: int | None
    grammar: Grammar | None
    token_filter: TokenFilter | None
    output: OutputProcessor
    last_tree: VerifiedTree | None = None  # of its latest step

    @property
    def is_finished(self) -> bool:
        return self.output.result is not None

    def info(self, slot: int) -> RequestInfo:
        tokens = tuple(self.token_ids)
        return RequestInfo(id=self.id, slot=slot, tokens=tokens, prompt_length=self.prompt_len)

    def masks(self, drafts: DraftTree, num_rows: int) -> Bitmask:
        """[num_rows, words]: the ids that are allowed next, and those after each draft."""
        masks = []
        if self.grammar is not None:
            masks.append(self.grammar.masks(drafts.tokens, drafts.parents, num_rows))
        if self.token_filter is not None:
            start = max(len(self.token_ids) - self.token_filter.lookback, self.prompt_len)
            recent = self.token_ids[start:]
            masks.append(self.token_filter.masks(recent, drafts.tokens, drafts.parents, num_rows))
        return functools.reduce(operator.and_, masks)

    def append(self, sampled: SampledTokens) -> int:
        """Add a step's tokens, up to a stop. Returns how many of those were accepted drafts."""
        output = self.output
        self.last_tree = sampled.tree
        output.stats.steps += bool(sampled.token_ids)
        output.stats.drafted += sampled.num_drafted
        for index, token in enumerate(sampled.token_ids):
            self.token_ids.append(token)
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
