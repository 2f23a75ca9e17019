"""What a `Drafter` receives and returns in a step. B counts requests, T rows and V target ids."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch

from specframe_kernels.decoder.paged_rows import PagedRows as PagedRows


@dataclass(frozen=True)
class Drafts:
    tokens: torch.Tensor  # [B, at most k] target ids; a request's drafts end at a -1
    counts: torch.Tensor | None = None  # [B]: how many of each request's are meant; by default all
    # [B, drafts, V] float32: what each was drawn from, for the `rejection` rule. None says that
    # they were not sampled.
    probs: torch.Tensor | None = None
    # [B, nodes] makes `tokens` a tree, in which -1 marks an absent node. A parent is the index of
    # an earlier node, or -1 for a child of the last token.
    parents: torch.Tensor | None = None


# From target ids [T], their parents' states [T, width] and their rows, to their own states.
Advance = Callable[[torch.Tensor, torch.Tensor, PagedRows], torch.Tensor]
LogitsOf = Callable[[torch.Tensor], torch.Tensor]  # from states [T, width]


@dataclass(frozen=True, kw_only=True)
class DraftBatch(ABC):
    """The requests that want drafts. Each has a last token that the target has not yet read."""

    slots: torch.Tensor  # [B] int32
    k: int  # the most drafts wanted in this step, or the depth of a tree; at least 1
    max_nodes: int | None = None  # if this step verifies a tree

    @property
    @abstractmethod
    def last_tokens(self) -> torch.Tensor:
        """[B] int32: the token that the drafts follow."""

    @abstractmethod
    def rows(
        self,
        offset: int,
        width: int = 1,
        *,
        bidirectional: bool = False,
        window_from_start: bool = False,
    ) -> PagedRows:
        """`width` rows for each request, from `offset` positions after its last token.

        Attention over them is causal. If `bidirectional`, each also sees its request's later rows.
        With `window_from_start`, they all share the first one's sliding window. To roll back, write
        the same rows again.
        """

    @abstractmethod
    def sample(
        self,
        logits: torch.Tensor,
        earlier: Drafts | None = None,
        *,
        target_ids: torch.Tensor | None = None,
    ) -> Drafts:
        """`earlier` with one more draft for each request, drawn from `logits` [B, any width].

        It draws as the target will at that position: with the request's options, bar a grammar,
        and with the same noise. `target_ids` [width] int64 gives the target id of each column of a
        reduced vocabulary; pass the same tensor every time, and never change it. To give each
        request ids of its own, pass [B, width], which may change. No row may repeat an id.
        """

    @abstractmethod
    def sample_block(
        self,
        logits: torch.Tensor,
        *,
        bias: Callable[[torch.Tensor], torch.Tensor] | None = None,
        target_ids: torch.Tensor | None = None,
    ) -> Drafts:
        """A chain or a tree from one pass's `logits` [B, at least k, any width], a row a position.

        Each position is drawn as `sample` draws it. `bias` gives, from the target ids [T] of the
        tokens before, what to add to their position's logits: [T, any width].
        """

    @abstractmethod
    def grow(
        self,
        states: torch.Tensor,
        advance: Advance,
        logits: LogitsOf,
        *,
        target_ids: torch.Tensor | None = None,
        min_confidence: float = 0.0,
    ) -> Drafts:
        """Draft a level at a time from the roots' `states` [B, any width]: a chain, or a tree.

        `logits(states)` scores each node's children, and `advance(tokens, states, rows)` gives the
        chosen children's states from their parents'. Its `rows` hide all but a node's ancestors.

        On the CPU a chain ends once its confidence, the product of each position's highest
        probability, is below `min_confidence` on average over the batch.
        """

    @abstractmethod
    def _as_chain(self, grown: Drafts) -> Drafts:
        """What `grow` gave, as a chain. If it was a tree, the engine adds its other nodes again."""


@dataclass(frozen=True, kw_only=True)
class StepOutcome(ABC):
    """One pass of the target. Verifying requests come first, k + 1 rows each, then prefill chunks.

    Rows after a request's `last_rows` entry belong to rejected drafts. Computing on them is
    harmless: whatever they write lies past the request's length. Of a tree, these rows are the
    accepted path, so they always form a chain.
    """

    slots: torch.Tensor  # [B] int32
    rows: PagedRows  # with `slots` and `positions`, each [T]
    tokens: torch.Tensor  # [T] int32: what each row read
    hidden: torch.Tensor  # [T, H], after the final norm
    taps: torch.Tensor | None  # [T, taps * H], for `SpecMetadata.tapped_layers`
    logits: torch.Tensor  # [verifying requests, k + 1, V], raw; V is 0 in a deferred update
    num_accepted: torch.Tensor  # [verifying requests] int32
    # A row for the first token of each prefill that starts in this step. It is at position 0, or
    # just after a cached prefix, so no earlier row of this request has it as its next token.
    opening_rows: PagedRows | None
    # After a tree, all that the target read: [B, 1 + nodes] and [B, 1 + nodes, V], root first.
    tree_tokens: torch.Tensor | None = None
    tree_logits: torch.Tensor | None = None

    @property
    @abstractmethod
    def next_tokens(self) -> torch.Tensor:
        """[T]: the token that truly follows each row, be it from the prompt or just emitted."""

    @property
    @abstractmethod
    def last_rows(self) -> torch.Tensor:
        """[B]: the row of each request's last accepted token, or the end of its prefill chunk."""
