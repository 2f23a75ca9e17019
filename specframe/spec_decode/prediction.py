"""Predicted outputs: following a request's `prediction`, and finding the place again after an edit.

The evidence for a place in the prediction is the number of tokens before it that equal the
output's last ones, plus a bonus if it lies just after the place that was lost. Each request learns
how often each amount of evidence is right, from every token, drafted or not.
"""

import bisect
from collections import defaultdict
from collections.abc import Sequence

from specframe.spec_decode.request_drafts import PREDICTION, RequestDraft

# The chance that the next token is the predicted one, by evidence, before anything is learned.
_PRIOR_CHANCES = (0.0, 0.05, 0.15, 0.35, 0.6, 0.75, 0.9)
_FULL_EVIDENCE = len(_PRIOR_CHANCES) - 1
_START_EVIDENCE = 4
_PRIOR_WEIGHT = 6  # in tokens
_WINDOW_TOKENS = 64
# An edit mostly replaces a few tokens by a few others.
_NEAR_BONUS = 3
_MAX_EDIT_TOKENS = 16
_MAX_GUESSES = 3
_MAX_CANDIDATES = 12  # on each side of the place that was lost


class PredictedText:
    """A prediction's tokens, which a request's choices share."""

    def __init__(self, token_ids: Sequence[int]) -> None:
        self.token_ids = list(token_ids)
        self._places_after: dict[int, list[int]] = defaultdict(list)
        for place, token in enumerate(token_ids, 1):
            self._places_after[token].append(place)

    def places_after(self, token: int, *, around: int) -> list[int]:
        """Those nearest to `around` that follow `token`: later ones first, then earlier ones."""
        places = self._places_after.get(token, [])
        middle = bisect.bisect_right(places, around)
        earlier = places[max(middle - _MAX_CANDIDATES, 0) : middle]
        return places[middle : middle + _MAX_CANDIDATES] + earlier[::-1]

    def match_length(self, place: int, output: Sequence[int], limit: int) -> int:
        """How many of the output's last tokens equal those before `place`."""
        limit = min(limit, place, len(output))
        differing = (n for n in range(limit) if self.token_ids[place - 1 - n] != output[-1 - n])
        return next(differing, limit)


class Prediction:
    """One choice's place in the predicted text."""

    def __init__(self, text: PredictedText) -> None:
        # Of this text's drafts alone, for OpenAI's usage counts.
        self.drafted = 0
        self.accepted = 0
        self._text = text
        self._output: list[int] = []
        self._place = 0  # of the token that is expected next
        self._evidence = _START_EVIDENCE
        self._lost_place = 0  # where the output last left a place with full evidence
        self._num_tokens_since_lost = _MAX_EDIT_TOKENS
        self._chances = list(_PRIOR_CHANCES)
        self._weights = [_PRIOR_WEIGHT] * len(_PRIOR_CHANCES)

    def draft(self, max_tokens: int) -> RequestDraft | None:
        token_ids = self._text.token_ids[self._place : self._place + max_tokens]
        if not (self._evidence and token_ids):
            return None
        chances = self._chances[self._evidence :] + self._chances[-1:] * len(token_ids)
        return RequestDraft(
            token_ids=token_ids, chances=chances[: len(token_ids)], source=PREDICTION
        )

    def advance(self, token: int) -> None:
        """Take the output's next token."""
        self._output.append(token)
        self._num_tokens_since_lost += 1
        if self._evidence and self._place < len(self._text.token_ids):
            is_right = token == self._text.token_ids[self._place]
            self._learn(is_right)
            if is_right:
                self._place += 1
                self._evidence = min(self._evidence + 1, _FULL_EVIDENCE)
                return
            if self._evidence == _FULL_EVIDENCE:
                self._lost_place = self._place
                self._num_tokens_since_lost = 0
        self._find_place()

    def _learn(self, is_right: bool) -> None:
        evidence = self._evidence
        self._weights[evidence] = min(self._weights[evidence] + 1, _WINDOW_TOKENS)
        self._chances[evidence] += (is_right - self._chances[evidence]) / self._weights[evidence]

    def _find_place(self) -> None:
        places = self._text.places_after(self._output[-1], around=self._lost_place)
        self._place = max(places, key=self._evidence_for, default=0)
        self._evidence = min(self._evidence_for(self._place), _FULL_EVIDENCE) if places else 0
        if self._evidence < _NEAR_BONUS and self._num_tokens_since_lost < _MAX_GUESSES:
            self._place = self._lost_place + 1  # as if one token had been replaced
            self._evidence = _NEAR_BONUS

    def _evidence_for(self, place: int) -> int:
        is_recent = self._num_tokens_since_lost < _MAX_EDIT_TOKENS
        is_near = is_recent and 0 < place - self._lost_place <= _MAX_EDIT_TOKENS
        # Past full evidence, a longer match still tells repeated passages apart.
        match_length = self._text.match_length(place, self._output, _MAX_EDIT_TOKENS)
        return match_length + _NEAR_BONUS * is_near
