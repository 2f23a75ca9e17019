"""The conditions that end a request's output."""

import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Self

from specframe.core.sampling_params import SamplingParams
from specframe.model_loader.checkpoint import Checkpoint

_FIRST_SURROGATE = 0xD800  # decoded text never holds a surrogate


@dataclass(frozen=True, kw_only=True)
class StopRules:
    max_tokens: int
    min_tokens: int
    token_ids: frozenset[int]
    strings: Sequence[str]
    # Special tokens are left out of the text. For those that a stop string spells, a placeholder
    # character stands both in `strings` and in the text while it is searched.
    placeholders: Mapping[int, str] = field(default_factory=dict)
    # Under a grammar, a stop string counts only if this accepts the text before it.
    is_valid_text: Callable[[str], bool] | None = None
    # The caller's stop string or stop id, for each of `strings` and `token_ids`. An EOS has none.
    reasons: Mapping[str | int, str | int] = field(default_factory=dict)
    includes_stop: bool = False  # in the text

    @classmethod
    def from_params(
        cls,
        params: SamplingParams,
        checkpoint: Checkpoint,
        *,
        room: int,
        has_grammar: bool,
        hidden_ids: Set[int],
    ) -> Self:
        """The context has `room` tokens left, and the text leaves out those of `hidden_ids`."""
        # A JSON document ends by itself, and a stop string inside it could only break it.
        strings = [] if params.json_schema is not None else params.stop_strings
        stops, placeholders = _stops_for(strings, checkpoint, hidden_ids)
        reasons = stops | {token: token for token in params.stop_token_ids or ()}
        eos_ids = checkpoint.eos_token_ids
        if params.ignore_eos and not has_grammar:  # nothing can follow a grammar's EOS
            eos_ids = frozenset()
        return cls(
            max_tokens=min(params.max_tokens or room, room),
            min_tokens=params.min_tokens,
            token_ids=eos_ids | {stop for stop in reasons if isinstance(stop, int)},
            strings=[stop for stop in reasons if isinstance(stop, str)],
            placeholders=placeholders,
            reasons=reasons,
            includes_stop=params.include_stop_str_in_output,
        )


def _stops_for(
    strings: Sequence[str], checkpoint: Checkpoint, hidden_ids: Set[int]
) -> tuple[dict[str | int, str | int], dict[int, str]]:
    """What to look for, each with the stop string that it stands for, and the placeholders.

    A string that is a hidden special token is also looked for as that id. One that holds such
    tokens is also looked for with their placeholders.
    """
    special_ids = {
        text: token
        for token, text in (checkpoint.special_tokens.items() if strings else ())
        if token in hidden_ids and any(text in string for string in strings)
    }
    stops: dict[str | int, str | int] = {string: string for string in strings}
    if not special_ids:
        return stops, {}
    placeholders = {text: chr(_FIRST_SURROGATE + n) for n, text in enumerate(special_ids)}
    special = re.compile("|".join(map(re.escape, sorted(placeholders, key=len)[::-1])))
    for string in strings:
        if string in special_ids:
            stops[special_ids[string]] = string
        else:
            stops[special.sub(lambda match: placeholders[match[0]], string)] = string
    return stops, {special_ids[text]: char for text, char in placeholders.items()}
