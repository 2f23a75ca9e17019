"""`specframe generate --show-drafts`: the text, coloured by where each token came from."""

import sys

from rich.style import Style

from specframe.cli.terminal import defused
from specframe.engine.token_origins import Origin, TracedPiece

_STYLES: dict[Origin, Style] = {
    "accepted draft": Style(color="green"),
    "accepted branch": Style(color="yellow"),
    "correction": Style(color="red", underline=True),
    "bonus": Style(color="cyan", bold=True),
    "not drafted": Style(),
}


def print_legend(*, has_trees: bool) -> None:
    names = [name for name in _STYLES if has_trees or name != "accepted branch"]
    print(", ".join(_STYLES[name].render(name) for name in names), file=sys.stderr)


def coloured(piece: TracedPiece) -> str:
    texts = [_STYLES[origin].render(defused(text)) for origin, text in piece.texts]
    return "".join(texts) + defused(piece.unfinished_text)
