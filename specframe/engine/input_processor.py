"""From a caller's prompt and sampling parameters to a request."""

import functools
import itertools
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from specframe.core.chat_options import ChatOptions
from specframe.core.sampling_params import SamplingParams, choice_seed, constraints, kernel_request
from specframe.engine.chat_renderer import ChatRenderer
from specframe.engine.detokenizer import Detokenizer
from specframe.engine.output_processor import OutputProcessor
from specframe.engine.parsers.reply import ReplyFormat, ReplyParser
from specframe.engine.request import EngineRequest
from specframe.engine.request_grammars import RequestGrammars
from specframe.engine.stop_rules import StopRules
from specframe.engine.tokenization import Tokenization
from specframe.errors import ContextLengthError, PromptError, SpecframeError
from specframe.model_loader.checkpoint import Checkpoint
from specframe.sampling.token_filter import TokenFilter
from specframe.spec_decode.prediction import PredictedText, Prediction

Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class EncodedPrompt:
    token_ids: list[int]
    text: str | None = None
    is_chat: bool = False
    is_new_message: bool = False  # the output is a text of its own, and continues none
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)


class InputProcessor:
    def __init__(
        self,
        checkpoint: Checkpoint,
        max_model_len: int,
        *,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        seed: int | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.max_model_len = max_model_len
        self.tokenization = Tokenization(checkpoint)
        self.renderer = ChatRenderer(
            checkpoint=checkpoint,
            tool_call_parser=tool_call_parser,
            reasoning_parser=reasoning_parser,
        )
        self._grammars = RequestGrammars(checkpoint, self.tokenization)
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)
        self._request_ids = itertools.count()
        # A batch's prompts often share their sampling parameters.
        self._predicted_text = functools.lru_cache(maxsize=1)(self._encode_prediction)

    def process(self, prompt: object, params: SamplingParams, *, is_chat: bool) -> EngineRequest:
        """The request of a prompt with one choice and no chat options."""
        (request,) = self.process_choices(prompt, params, ChatOptions() if is_chat else None)
        return request

    def process_choices(
        self, prompt: object, params: SamplingParams, chat: ChatOptions | None
    ) -> list[EngineRequest]:
        """A request for each of the `n` choices. Raises a PromptError if the prompt cannot run."""
        encoded = self.encode_prompt(prompt, chat)
        self._validate_prompt(encoded.token_ids)
        return self._build_requests(encoded, params)

    def failed_choices(self, params: SamplingParams, error: PromptError) -> list[EngineRequest]:
        """Requests that have already ended with `error`."""
        requests = self._build_requests(EncodedPrompt(token_ids=[]), params)
        for request in requests:
            request.output.finish("error", str(error))
        return requests

    def encode(self, prompt: object, *, is_chat: bool) -> list[int]:
        return self.encode_prompt(prompt, ChatOptions() if is_chat else None).token_ids

    def encode_prompt(self, prompt: object, chat: ChatOptions | None) -> EncodedPrompt:
        """Raises a PromptError for a malformed prompt. Its length and its ids are not checked."""
        if chat is None:
            text, token_ids = self.tokenization.read_prompt(prompt)
            return EncodedPrompt(text=text, token_ids=token_ids)
        text, reply_format = self.renderer.render(prompt, chat)
        return EncodedPrompt(
            text=text,
            token_ids=self.tokenization.encode(text, add_special_tokens=False),
            is_chat=True,
            is_new_message=not chat.continue_final_message,
            reply_format=reply_format,
        )

    def detokenizer(
        self, prompt: Sequence[int], params: SamplingParams, *, is_chat: bool
    ) -> Detokenizer:
        """For the text of a request before any parser has read it."""
        encoded = EncodedPrompt(token_ids=list(prompt), is_new_message=is_chat)
        return self._detokenizer(encoded, params)

    def _build_requests(self, prompt: EncodedPrompt, params: SamplingParams) -> list[EngineRequest]:
        self._validate_params(params)
        prompt_len = len(prompt.token_ids)
        compiled = self._grammars.compile(prompt.reply_format, params)
        token_filter = self._token_filter(params)
        predicted_text = self._predicted_text(params.prediction)
        rules = StopRules.from_params(
            params,
            self.checkpoint,
            room=self.max_model_len - prompt_len,
            has_grammar=compiled is not None,
            hidden_ids=self._hidden_ids(prompt, params),
        )
        sampling = replace(
            kernel_request(params),
            stop_token_ids=tuple(rules.token_ids),
            constrained=compiled is not None or token_filter is not None,
            # A grammar applies it itself, so that a complete one can still end.
            min_tokens=params.min_tokens if compiled is None else 0,
        )
        seed = self._seeds.getrandbits(63) if params.seed is None else params.seed
        scores_prompt = params.prompt_logprobs is not None and prompt_len > 0
        requests = []
        for index in range(params.n):
            grammar = None
            if compiled is not None:
                from specframe.sampling.grammar import Grammar
                from specframe.sampling.grammar_compiler import TextValidator

                grammar = Grammar(compiled, min_tokens=params.min_tokens, stop_ids=rules.token_ids)
                if rules.strings:
                    rules = replace(rules, is_valid_text=TextValidator(compiled).accepts)
            output = OutputProcessor(
                rules,
                self._detokenizer(prompt, params),
                with_logprobs=params.logprobs is not None,
                with_prompt_logprobs=scores_prompt,
                parser=ReplyParser(prompt.reply_format, id_key=f"{index} {prompt.text}"),
                prompt=prompt.text,
                prompt_token_ids=prompt.token_ids,
            )
            request = EngineRequest(
                id=next(self._request_ids),
                token_ids=list(prompt.token_ids),
                prompt_len=prompt_len,
                max_len=prompt_len + rules.max_tokens,
                unscored=range(prompt_len - 1 if scores_prompt else 0),
                num_prompt_logprobs=params.prompt_logprobs or 0,
                sampling=replace(sampling, seed=choice_seed(seed, index)),
                is_chat=prompt.is_chat,
                num_logprobs=params.logprobs,
                grammar=grammar,
                token_filter=token_filter,
                prediction=None if predicted_text is None else Prediction(predicted_text),
                output=output,
            )
            requests.append(request)
        return requests

    def _hidden_ids(self, prompt: EncodedPrompt, params: SamplingParams) -> frozenset[int]:
        if not params.skip_special_tokens:
            return frozenset()
        marker_ids = self.tokenization.marker_ids(prompt.reply_format.markers)
        return self.tokenization.hidden_ids(marker_ids)

    def _detokenizer(self, prompt: EncodedPrompt, params: SamplingParams) -> Detokenizer:
        """SentencePiece drops the space before a new message, as before any text of its own.

        Under a grammar the text must keep every byte that the grammar matched.
        """
        hidden_ids = self._hidden_ids(prompt, params)
        decode = functools.partial(self.tokenization.decode, hidden_ids=hidden_ids)
        drops_space = prompt.is_new_message and not constraints(params)
        return Detokenizer(decode, [] if drops_space else prompt.token_ids)

    def _token_filter(self, params: SamplingParams) -> TokenFilter | None:
        if params.allowed_token_ids is None and not params.bad_words:
            return None
        spellings = map(self.tokenization.spellings, params.bad_words or ())
        return TokenFilter(
            vocab_size=self.checkpoint.vocab_size,
            allowed_ids=params.allowed_token_ids,
            bad_sequences=itertools.chain.from_iterable(spellings),
        )

    def _encode_prediction(self, prediction: str | None) -> PredictedText | None:
        if prediction is None:
            return None
        token_ids = self.tokenization.encode_option("prediction", prediction)
        # A tokenizer may have ids that the model cannot emit.
        return PredictedText([token for token in token_ids if token < self.checkpoint.vocab_size])

    def _validate_params(self, params: SamplingParams) -> None:
        vocab_size = self.checkpoint.vocab_size
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            for token in getattr(params, name) or ():
                if not 0 <= token < vocab_size:
                    raise SpecframeError(
                        f"{name} holds id {token}; the model has ids 0..{vocab_size - 1}",
                        param=name,
                    )
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name) or 0) > vocab_size:
                raise SpecframeError(
                    f"{name} is {count}; the model has only {vocab_size} ids", param=name
                )
        if params.stop:
            self.checkpoint.require_tokenizer("a stop string")

    def _validate_prompt(self, token_ids: list[int]) -> None:
        vocab_size = self.checkpoint.vocab_size
        if not token_ids:
            raise PromptError("the prompt is empty")
        if len(token_ids) >= self.max_model_len:
            raise ContextLengthError.of(self.max_model_len, f"has {len(token_ids)} tokens")
        for token in (min(token_ids), max(token_ids)):
            if not 0 <= token < vocab_size:
                raise PromptError(
                    f"the prompt holds id {token}; the model has ids 0..{vocab_size - 1}"
                )
