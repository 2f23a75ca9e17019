"""Compiling a JSON schema, a regex or a Lark grammar with llguidance."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from specframe.core.math_utils import cdiv
from specframe.errors import SpecframeError
from specframe.model_loader.checkpoint import Checkpoint
from specframe.sampling.grammar_source import ANSWER, JSON_STYLE, GrammarError, GrammarSource
from specframe.sampling.token_bytes import byte_view, with_literal_text

# Every mask costs time for each byte that the grammar forces next, and all requests wait for it.
MAX_FORCED_BYTES = 2**15
# llguidance spends its lexer's fuel on finding those bytes. A fifth of its default is enough to
# pass the limit, and keeps a refusal quick.
_QUICK_LIMITS = LLParserLimits(initial_lexer_fuel=200_000)
_STACK_BYTES = 2**28
_STACK_SIZE_LOCK = threading.Lock()  # the setting is the whole process's


def find_error(matcher: LLMatcher) -> str | None:
    if matcher.is_error():
        return matcher.get_error().splitlines()[0]
    if len(matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
        return f"it forces more than {MAX_FORCED_BYTES:,} bytes of text in a row"
    return None


class CompiledGrammar:
    """What the requests with one grammar share. Each takes a copy of `start`."""

    def __init__(
        self, source: GrammarSource, tokenizer: LLTokenizer, checkpoint: Checkpoint
    ) -> None:
        self.key = repr(source)  # not the source itself, whose schema the caller may change
        self.eos_ids = checkpoint.eos_token_ids
        self.num_words = cdiv(checkpoint.vocab_size, 32)
        self.is_spoiled = False  # a copy has failed, and may have taken the shared lexer with it
        self._source = source
        self.tokenizer = tokenizer
        problem: str | None
        try:
            self.start = self.new_matcher()
            if not (problem := self.start.get_error()):
                # Here and not in a step, which it would hold up. It runs without the GIL.
                probe = self.start.deep_copy()
                probe.compute_bitmask()
                problem = None if probe.is_error() else find_error(probe)
        except ValueError as error:
            problem = str(error)
        if problem:
            raise GrammarError.of(source, problem.strip())

    def new_matcher(self) -> LLMatcher:
        """One with a lexer of its own."""
        with ThreadPoolExecutor(1) as thread:
            # llguidance recurses on a chain of rules, and would overflow an ordinary stack.
            with _STACK_SIZE_LOCK:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    compiling = thread.submit(self._compile)
                finally:
                    threading.stack_size(usual)
            return compiling.result()

    def _compile(self) -> LLMatcher:
        source = _definition(self._source)
        matcher = LLMatcher(self.tokenizer, source, log_level=0, limits=_QUICK_LIMITS)
        if matcher.is_error():  # a large grammar needs the default fuel
            matcher = LLMatcher(self.tokenizer, source, log_level=0)
        return matcher


def _definition(source: GrammarSource) -> str:
    """In llguidance's own form: Lark, or a JSON list whose first grammar is the root."""
    answer = None
    match source.answer:
        case {"json_schema": schema}:
            answer = LLMatcher.grammar_from_json_schema(schema, defaults=JSON_STYLE)
        case {"regex": regex}:
            answer = LLMatcher.grammar_from_regex(regex)
        case {"grammar": lark}:
            answer = LLMatcher.grammar_from_lark(lark)
    if source.reply is None or answer is None:
        return source.reply or answer or ""
    inner = {"lark_grammar": answer}
    if "grammar" not in source.answer:
        (inner,) = json.loads(answer)["grammars"]
    return json.dumps({"grammars": [{"lark_grammar": source.reply}, inner | {"name": ANSWER}]})


class TextValidator:
    """Says whether a grammar accepts a text, for the places where a stop string would cut it."""

    def __init__(self, compiled: CompiledGrammar) -> None:
        self._tokenizer = compiled.tokenizer
        self._start = compiled.new_matcher()  # no other request can exhaust its lexer
        self._matcher = self._start.deep_copy()
        self._text = ""  # what the matcher has read; the next text mostly continues it

    def accepts(self, text: str) -> bool:
        if not text.startswith(self._text):
            self._matcher = self._start.deep_copy()
            self._text = ""
        self._matcher.consume_tokens(self._tokenizer.tokenize_str(text[len(self._text) :]))
        self._text = text
        return not self._matcher.is_error() and self._matcher.is_accepting()


class GrammarCompiler:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._last: CompiledGrammar | None = None
        self._tokenizers: dict[frozenset[int], LLTokenizer] = {}  # by `text_token_ids`
        checkpoint.require_tokenizer("structured output")
        if not checkpoint.eos_token_ids:
            raise SpecframeError(
                f"structured output needs an EOS token; {checkpoint.name} has none"
            )
        try:
            self._byte_view = byte_view(checkpoint)
        except ValueError as error:
            raise SpecframeError(
                f"structured output cannot use the tokenizer of {checkpoint.name}: {error}"
            ) from None

    def compile(self, source: GrammarSource) -> CompiledGrammar:
        """Requests in a row often share a grammar, so the last one is kept."""
        compiled = self._last
        if compiled is None or compiled.is_spoiled or compiled.key != repr(source):
            text_ids = source.text_token_ids
            if text_ids not in self._tokenizers:
                self._tokenizers[text_ids] = with_literal_text(self._byte_view, text_ids)
            compiled = CompiledGrammar(source, self._tokenizers[text_ids], self._checkpoint)
            self._last = compiled
        return compiled
