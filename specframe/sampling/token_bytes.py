"""A checkpoint's tokenizer as llguidance reads it: each id is a string of bytes."""

from collections.abc import Set

import llguidance.hf
from llguidance import LLTokenizer, TokenizerWrapper

from specframe.model_loader.checkpoint import Checkpoint

# A mask takes a slice's tokens all at once if the grammar allows any text of its pattern next, and
# otherwise tries them one by one. llguidance's own slices suit JSON strings. These suit a regex
# over words, since most of a vocabulary is lower-case letters and spaces.
_WORD_SLICES = ["[a-z ]{1,10}", "[a-z ]{1,30}"]


def byte_view(checkpoint: Checkpoint) -> LLTokenizer:
    """Raises ValueError unless the tokenizer is byte-level or falls back to bytes."""
    width = max(checkpoint.vocab_size, len(checkpoint.tokenizer))  # Gemma 3 has ids with no logit
    eos_ids = sorted(checkpoint.eos_token_ids) or None
    return llguidance.hf.from_tokenizer(checkpoint.tokenizer, width, eos_ids)


def with_literal_text(view: LLTokenizer, text_ids: Set[int]) -> LLTokenizer:
    """The same ids, but text that spells a special token is not encoded as that token.

    llguidance encodes the text that a grammar forces, allows the first id alone, and then refuses
    that id if it is special. The tokens of `text_ids` stop being special.
    """
    encoder = _LiteralEncoder(view, text_ids)
    slices = [*LLTokenizer.general_slices(), *_WORD_SLICES]
    return LLTokenizer(TokenizerWrapper(encoder), eos_token=view.eos_tokens, slices=slices)


class _LiteralEncoder:
    bos_token_id = None

    def __init__(self, view: LLTokenizer, text_ids: Set[int]) -> None:
        self._view = view
        self._text_ids = text_ids - set(view.eos_tokens)
        self.eos_token_id = view.eos_token
        ids = range(view.vocab_size)
        self.special_token_ids = [token for token in ids if self._is_special(token)]
        self.tokens = [view.decode_bytes([token]) for token in ids]

    def __call__(self, text: bytes) -> list[int]:
        view = self._view
        ids = []
        for token in view.tokenize_bytes(text):
            is_special = self._is_special(token)
            ids += view.greedy_tokenize(view.decode_str([token])) if is_special else [token]
        return ids

    def _is_special(self, token: int) -> bool:
        return self._view.is_special_token(token) and token not in self._text_ids
