"""Where each token of a stream came from: a draft, or the target itself."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from specframe.engine.detokenizer import Detokenizer
from specframe.engine.outputs import Output, Piece, Stats
from specframe.engine.request import EngineRequest
from specframe.spec_decode.trees import VerifiedTree

# An accepted branch is a draft of a tree that a chain would have missed.
Origin = Literal["accepted draft", "accepted branch", "correction", "bonus", "not drafted"]


class TracedPiece(NamedTuple):
    texts: list[tuple[Origin, str]]  # of each token, before any parser has read it
    # Only the last piece has these.
    unfinished_text: str  # of a character whose other bytes never came
    output: Output | None


def trace_origins(
    pieces: Iterable[Piece], request: EngineRequest, detokenizer: Detokenizer
) -> Iterator[TracedPiece]:
    """`pieces` are the stream of `request`."""
    seen = Stats()
    for piece in pieces:
        stats = request.output.stats
        num_accepted = stats.accepted - seen.accepted
        num_drafted = stats.drafted - seen.drafted
        seen = replace(stats)
        origins = _origins_in_step(num_accepted, num_drafted, request.last_tree)
        # A piece can begin with the token of an earlier step, which ran ahead without drafts.
        origins[:0] = ["not drafted"] * (len(piece.token_ids) - len(origins))
        tokens = piece.token_ids
        if piece.output is not None and piece.output.finish_reason == "stop":
            tokens = tokens[:-1]
        pairs = zip(origins, tokens, strict=False)
        texts = [(origin, detokenizer.add([token])) for origin, token in pairs]
        unfinished_text = "" if piece.output is None else detokenizer.flush()
        yield TracedPiece(texts=texts, unfinished_text=unfinished_text, output=piece.output)


def _origins_in_step(
    num_accepted: int, num_drafted: int, tree: VerifiedTree | None
) -> list[Origin]:
    """Of the accepted drafts, and of the token after them."""
    num_on_chain = num_accepted
    was_corrected = num_accepted < num_drafted
    if tree is not None:
        num_on_chain = min(tree.num_first_children_accepted(), num_accepted)
        was_corrected = not tree.ends_at_a_leaf()
    origins: list[Origin] = ["accepted draft"] * num_on_chain
    origins += ["accepted branch"] * (num_accepted - num_on_chain)
    origins.append("correction" if was_corrected else "bonus" if num_drafted else "not drafted")
    return origins
