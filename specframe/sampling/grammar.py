"""Structured output: a request's place in its grammar, and the token bitmask for each draft."""

from collections.abc import Iterable, Sequence

import numpy as np
from llguidance import LLMatcher

from specframe.sampling.grammar_compiler import MAX_FORCED_BYTES, CompiledGrammar, find_error
from specframe.sampling.token_filter import Bitmask, allows, clear_bits


class Grammar:
    """Only emitted tokens advance it. Drafts are tried on copies of its matcher."""

    def __init__(
        self, compiled: CompiledGrammar, *, min_tokens: int, stop_ids: Iterable[int]
    ) -> None:
        self._compiled = compiled
        self._matcher = compiled.start.deep_copy()
        self._last_rebuilt: LLMatcher | None = None  # if it failed too, which is then final
        self._token_ids: list[int] = []
        self._min_tokens = min_tokens
        self._not_stop = np.full(compiled.num_words, -1, dtype=np.int32)
        clear_bits(self._not_stop, stop_ids)

    def can_end(self) -> bool:
        """Whether the text so far is valid as it stands."""
        self._matcher, _ = self._next_tokens(self._matcher, [])
        return self._matcher.is_accepting()

    def find_error(self) -> str | None:
        """Why no token can follow, if the matcher met a dead end or one of its limits."""
        self._matcher, _ = self._next_tokens(self._matcher, [])
        return find_error(self._matcher)

    def advance(self, token: int) -> None:
        self._token_ids.append(token)
        self._matcher.consume_token(token)

    def forced_tokens(self, max_tokens: int) -> tuple[list[int], list[int]]:
        """The tokens that must come next, and then a spelling of the rest of the forced text.

        That rest, such as a string's opening quote, could also start a longer token.
        """
        num_bytes = len(self._matcher.compute_ff_bytes())
        if not num_bytes:
            return [], []
        # Each draft's mask costs time for all the forced bytes, and the whole batch waits for it.
        max_tokens = min(max_tokens, MAX_FORCED_BYTES // num_bytes)
        matcher = self._matcher.deep_copy()
        certain = matcher.compute_ff_tokens()[:max_tokens]
        if len(certain) == max_tokens or not matcher.consume_tokens(certain):
            return certain, []
        likely = self._compiled.tokenizer.tokenize_bytes(matcher.compute_ff_bytes())
        return certain, likely[: max_tokens - len(certain)]

    def masks(self, drafts: Sequence[int], parents: Sequence[int]) -> Bitmask:
        """[1 + drafts, words]: row 0 has the ids allowed next, and row 1 + i those after draft i.

        The rows of an illegal draft and of its descendants allow all: it is rejected, so they never
        count.
        """
        masks = np.full((1 + len(drafts), self._compiled.num_words), -1, dtype=np.int32)
        self._matcher, masks[0] = self._next_tokens(self._matcher, [])
        last_children = {parent: node for node, parent in enumerate(parents)}
        reached: dict[int, tuple[LLMatcher, list[int]]] = {-1: (self._matcher, [])}
        for node, (draft, parent) in enumerate(zip(drafts, parents, strict=True)):
            is_legal = parent in reached and allows(masks[1 + parent], draft)
            if not is_legal or draft in self._compiled.eos_ids:
                continue
            matcher, path = reached[parent]
            # Not `rollback`: it keeps the last mask cached, which then serves the wrong branch.
            if parent == -1 or node != last_children[parent]:
                matcher = matcher.deep_copy()
            matcher.consume_token(draft)
            path = [*path, draft]
            matcher, masks[1 + node] = self._next_tokens(matcher, path)
            reached[node] = (matcher, path)
        return masks

    def _next_tokens(self, matcher: LLMatcher, drafts: Sequence[int]) -> tuple[LLMatcher, Bitmask]:
        """The mask of a matcher that has read `drafts`, and the matcher to go on with."""
        allowed = matcher.compute_bitmask()
        if matcher.is_error() and matcher is not self._last_rebuilt:
            # Copies share a lexer, so another request or a rejected draft may have exhausted it.
            # Only a matcher that has read nothing but these tokens can say that they fail.
            self._compiled.is_spoiled = True
            matcher = self._compiled.new_matcher()
            matcher.consume_tokens([*self._token_ids, *drafts])
            allowed = matcher.compute_bitmask()
            self._last_rebuilt = matcher if matcher.is_error() else None
        mask = np.frombuffer(allowed, np.int32, self._compiled.num_words)
        if find_error(matcher):  # it then allows EOS, which would pass the answer off as complete
            return matcher, np.zeros_like(mask)
        if len(self._token_ids) + len(drafts) < self._min_tokens:
            without_stops = mask & self._not_stop
            mask = without_stops if without_stops.any() else mask  # a complete grammar must end
        return matcher, mask
