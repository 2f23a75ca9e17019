"""Structured output: llguidance matchers, and their token masks for each draft position."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import llguidance.hf
import llguidance.numpy
import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from specframe.errors import SpecframeError
from specframe.models.checkpoint import Checkpoint
from specframe.sampling.params import SamplingParams

_STACK_BYTES = 2**28


class Grammar:
    """One request's place in its grammar. Only emitted tokens move it for good."""

    def __init__(self, start: LLMatcher, eos_ids: frozenset[int]) -> None:
        self._start, self._eos_ids = start, eos_ids
        self._matcher = start.deep_copy()
        self._emitted: list[int] = []
        self._can_roll_back = True

    @property
    def error(self) -> str | None:
        return self._matcher.get_error().splitlines()[0] if self._matcher.is_error() else None

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def advance(self, token: int) -> None:
        self._emitted.append(token)
        self._matcher.consume_token(token)

    def fill_masks(self, drafts: Sequence[int], masks: NDArray[np.int32]) -> None:
        """Row j of `masks` [rows, words] receives the ids allowed after j drafts.

        Rows after an illegal draft are left alone: that draft is rejected, so they never count.
        """
        llguidance.numpy.fill_next_token_bitmask(self._matcher, masks, 0)
        ahead = self._matcher if self._can_roll_back else self._matcher.deep_copy()
        consumed = 0
        for draft in drafts:
            in_range = 0 <= draft < 32 * masks.shape[1]
            is_legal = in_range and (masks[consumed, draft // 32] >> (draft % 32)) & 1
            if not is_legal or draft in self._eos_ids:
                break
            ahead.consume_token(draft)
            consumed += 1
            llguidance.numpy.fill_next_token_bitmask(ahead, masks, consumed)
        if consumed and ahead is self._matcher and not ahead.rollback(consumed):
            # Lexemes with `stop=` or `max_tokens=` cannot be rolled back, nor can a matcher that a
            # draft drove past its limits. Start again, and look ahead on copies from now on.
            self._can_roll_back = False
            self._matcher = self._start.deep_copy()
            self._matcher.consume_tokens(self._emitted)


class GrammarCompiler:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._eos_ids = checkpoint.eos_token_ids
        self._last: tuple[str, LLMatcher] | None = None
        tokenizer = checkpoint.require_tokenizer("structured output")
        if not self._eos_ids:
            raise SpecframeError(
                f"structured output needs an EOS token; {checkpoint.name} has none"
            )
        try:
            self._tokenizer = llguidance.hf.from_tokenizer(
                tokenizer, checkpoint.vocab_size, sorted(self._eos_ids)
            )
        except ValueError as error:
            raise SpecframeError(
                f"structured output cannot use the tokenizer of {checkpoint.name}: {error}"
            ) from None

    def compile(self, params: SamplingParams) -> Grammar:
        """Requests in a row often share a grammar, so the last one is kept."""
        key = repr((params.json_schema, params.regex, params.grammar))
        if self._last is None or self._last[0] != key:
            # llguidance recurses on a chain of rules, and would overflow an ordinary stack.
            usual = threading.stack_size(_STACK_BYTES)
            with ThreadPoolExecutor(1) as thread:
                try:
                    compiling = thread.submit(self._compile, params)
                finally:
                    threading.stack_size(usual)
            self._last = (key, compiling.result())
        return Grammar(self._last[1], self._eos_ids)

    def _compile(self, params: SamplingParams) -> LLMatcher:
        try:
            if params.json_schema is not None:
                # With free whitespace a small model can pad until it runs out of tokens.
                source = LLMatcher.grammar_from_json_schema(
                    params.json_schema,
                    defaults={
                        "whitespace_flexible": False,
                        "item_separator": ", ",
                        "key_separator": ": ",
                    },
                )
            elif params.regex is not None:
                source = LLMatcher.grammar_from_regex(params.regex)
            else:
                source = LLMatcher.grammar_from_lark(params.grammar or "")
            matcher = LLMatcher(self._tokenizer, source, log_level=0)
            problem = matcher.get_error()
        except ValueError as error:
            problem = str(error)
        if problem:
            options = ("json_schema", "regex", "grammar")
            option = next(name for name in options if getattr(params, name) is not None)
            raise SpecframeError(f"invalid {option}: {problem.strip()}")
        return matcher
