"""Between text and token ids, with a checkpoint's tokenizer."""

import contextlib
import functools
import operator
from collections.abc import Iterable, Mapping, Set
from typing import Any

from specframe.errors import PromptError, SpecframeError, unknown_name
from specframe.model_loader.checkpoint import Checkpoint


class Tokenization:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.token_text = functools.cache(self._decode_token)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        tokenizer = self._checkpoint.require_tokenizer("a text prompt")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PromptError(
                f"the prompt is not valid Unicode at character {error.start}"
            ) from None
        return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def read_prompt(self, prompt: Any) -> tuple[str | None, list[int]]:
        """The text, if it is given, and the ids. Given both, the ids count."""
        text = None
        if isinstance(prompt, Mapping):
            text, prompt = _unwrap(prompt)
        if isinstance(prompt, str):
            return prompt, self.encode(prompt, add_special_tokens=True)
        if not isinstance(prompt, bytes | Mapping | Set):
            with contextlib.suppress(TypeError):
                return text, list(map(operator.index, prompt))
        raise PromptError("a prompt must be a string or a list of token ids")

    def decode(self, token_ids: list[int], *, hidden_ids: Set[int] = frozenset()) -> str:
        tokenizer = self._checkpoint.tokenizer
        if tokenizer is None:
            return ""
        # The backend skips transformers' clean-up of spaces, which would rewrite streamed text.
        decoder = getattr(tokenizer, "backend_tokenizer", tokenizer)
        shown = [token for token in token_ids if token not in hidden_ids]
        return decoder.decode(shown, skip_special_tokens=False)

    def _decode_token(self, token: int) -> str:
        return self.decode([token])

    def marker_ids(self, markers: Iterable[str]) -> frozenset[int]:
        """Of those markers that the tokenizer has as added tokens."""
        return frozenset(self._added_ids[text] for text in markers if text in self._added_ids)

    def hidden_ids(self, marker_ids: Set[int]) -> frozenset[int]:
        """The special tokens, without those that a parser must see."""
        return self._special_ids - marker_ids if marker_ids else self._special_ids

    def spellings(self, word: str) -> list[list[int]]:
        """A word's ids at the start of a text, and after a space."""
        texts = (word.lstrip(), f" {word.lstrip()}")
        spellings = [self.encode_option("bad_words", text) for text in texts]
        vocab_size = self._checkpoint.vocab_size
        return [ids for ids in spellings if ids and max(ids) < vocab_size]

    def encode_option(self, name: str, text: str) -> list[int]:
        """The ids of a text in the sampling option `name`."""
        self._checkpoint.require_tokenizer(name)
        try:
            return self.encode(text, add_special_tokens=False)
        except PromptError:
            raise SpecframeError(f"{name} is not valid Unicode", param=name) from None

    @functools.cached_property
    def _special_ids(self) -> frozenset[int]:
        return frozenset(self._checkpoint.special_tokens)

    @functools.cached_property
    def _added_ids(self) -> dict[str, int]:
        return self._checkpoint.tokenizer.get_added_vocab()


def _unwrap(prompt: Mapping[str, Any]) -> tuple[str | None, object]:
    """A prompt in vLLM's form: its text, and its ids or else that text again."""
    keys = ("prompt_token_ids", "prompt")
    given = {key: value for key, value in prompt.items() if value is not None}
    if unknown := [key for key in given if key not in keys]:
        raise PromptError(unknown_name("key of a prompt", str(unknown[0]), keys))
    text = given.get("prompt")
    return text if isinstance(text, str) else None, given.get("prompt_token_ids", text)
