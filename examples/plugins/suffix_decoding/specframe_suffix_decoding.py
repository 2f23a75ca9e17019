"""Suffix decoding: follow the most frequent continuation, in this request or in past answers."""

from collections import deque
from collections.abc import Iterator, Sequence

from pydantic import Field

from specframe import (
    DraftContext,
    RequestInfo,
    ResourceManager,
    SpecMode,
    SpeculativeConfig,
    TokenDrafter,
    hookimpl,
)


class SuffixConfig(SpeculativeConfig):
    max_tree_depth: int = Field(default=24, ge=2)
    max_cached_requests: int = Field(default=256, ge=0)
    max_spec_factor: float = Field(default=1.0, gt=0)  # drafts for each matched token
    min_token_prob: float = Field(default=0.1, ge=0, le=1)


class Node:
    """A sequence of tokens: how often it occurs, and what has followed it."""

    __slots__ = ("children", "count")

    def __init__(self) -> None:
        self.count = 0
        self.children: dict[int, Node] = {}


class Writer:
    """Counts every window of one text into a tree, a token at a time; or with -1, out of it."""

    def __init__(self, root: Node, depth: int, weight: int = 1) -> None:
        self.length, self._root, self._depth, self._weight = 0, root, depth, weight
        self._open: list[Node] = []  # the windows that end at the last token, shortest first

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            parents, self._open = [self._root, *self._open[: self._depth - 1]], []
            for parent in parents:
                child = parent.children.get(token) or parent.children.setdefault(token, Node())
                child.count += self._weight
                self._open.append(child)
                if not child.count:
                    del parent.children[token]
        self.length += len(tokens)


class PastAnswers(ResourceManager):
    def __init__(self, config: SuffixConfig) -> None:
        self.root, self._config = Node(), config
        self._answers: deque[Sequence[int]] = deque()

    def on_finish(self, request: RequestInfo) -> None:
        self._answers.append(request.tokens[request.prompt_length :])
        Writer(self.root, self._config.max_tree_depth).extend(self._answers[-1])
        if len(self._answers) > self._config.max_cached_requests:
            Writer(self.root, self._config.max_tree_depth, -1).extend(self._answers.popleft())


class SuffixDrafter(TokenDrafter):
    def __init__(self, config: SuffixConfig, past: Node) -> None:
        self._config, self._past, self._own = config, past, Node()
        self._writer = Writer(self._own, config.max_tree_depth)

    def for_request(self, request: RequestInfo) -> "SuffixDrafter":
        return SuffixDrafter(self._config, self._past)

    def propose(self, tokens: list[int], k: int) -> list[int]:
        self._writer.extend(tokens[self._writer.length :])
        candidates = (
            self._continue(node, min(k, int(self._config.max_spec_factor * length)))
            for root in (self._own, self._past)
            for length, node in self._matches(root, tokens)
        )
        return max(candidates, default=(0.0, []))[1]

    def _matches(self, root: Node, tokens: list[int]) -> Iterator[tuple[int, Node]]:
        for length in range(1, min(self._config.max_tree_depth, len(tokens) + 1)):
            node: Node | None = root
            for token in tokens[-length:]:
                node = node and node.children.get(token)
            if node is None or not node.children:
                return  # then no longer suffix has a continuation either
            yield length, node

    def _continue(self, node: Node, most: int) -> tuple[float, list[int]]:
        """The number of drafts expected to pass, and the drafts."""
        expected, chance, drafts = 0.0, 1.0, list[int]()
        while node.children and len(drafts) < most:
            total = sum(child.count for child in node.children.values())
            token, node = max(node.children.items(), key=lambda entry: entry[1].count)
            chance *= node.count / total
            if chance < self._config.min_token_prob:
                break
            expected += chance
            drafts.append(token)
        return expected, drafts


@hookimpl
def get_spec_mode() -> SpecMode:
    return SpecMode(
        name="suffix_decoding",
        summary="Follows the most frequent continuation in the prompt and in past answers",
        config_class=SuffixConfig,
        shared_state=lambda config: config.max_cached_requests > 0,
    )


@hookimpl
def get_spec_resource_manager(config: SuffixConfig) -> PastAnswers:
    return PastAnswers(config)


@hookimpl
def get_spec_drafter(config: SuffixConfig, context: DraftContext) -> SuffixDrafter:
    assert isinstance(context.resource_manager, PastAnswers)
    return SuffixDrafter(config, context.resource_manager.root)
