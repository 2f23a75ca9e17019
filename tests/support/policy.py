"""Scripting an engine's draft lengths."""

from specframe.spec_decode.draft_length import SizeChoice
from specframe.spec_decode.trees import DraftSize


def choose_lengths(engine, next_length):
    """Each step drafts chains of `next_length()`."""
    engine.draft_length.choose = lambda batch_size: SizeChoice(DraftSize.chain(next_length()))
