"""What a request's grammar is compiled from."""

from dataclasses import dataclass, field
from typing import Any, Self

from specframe.errors import SpecframeError

ANSWER = "answer"  # the name by which a reply's grammar refers to the answer's
# With free whitespace a small model can pad until it runs out of tokens.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True, kw_only=True)
class GrammarSource:
    answer: dict[str, Any] = field(default_factory=dict)  # json_schema, regex or grammar, if any
    # Lark for the whole reply, if it has reasoning or tool calls beside the answer.
    reply: str | None = None
    has_tools: bool = False
    # Tokens such as `</think>`, which llguidance would match by id alone. As text they match the
    # same rule as their spelling in several tokens, which is how the parsers read them.
    text_token_ids: frozenset[int] = frozenset()

    @property
    def options(self) -> list[str]:
        """The request's options that it comes from."""
        return [*self.answer, *(["tools"] if self.has_tools else [])]


class GrammarError(SpecframeError):
    """llguidance refused a grammar. `problem` is its reason."""

    problem = ""

    @classmethod
    def of(cls, source: GrammarSource, problem: str) -> Self:
        error = cls(f"invalid {' or '.join(source.options)}: {problem}", param=source.options[0])
        error.problem = problem
        return error
