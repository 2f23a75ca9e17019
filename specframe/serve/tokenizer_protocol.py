"""The bodies of `/tokenize` and `/detokenize`, as vLLM has them."""

from abc import abstractmethod
from typing import Any

from specframe.errors import SpecframeError
from specframe.serve import options as limits
from specframe.serve.chat_fields import ChatFields
from specframe.serve.errors import ApiError, api_error_for
from specframe.serve.messages import DetokenizeRequest, TokenizeRequest
from specframe.serve.strict_body import Body, check_count, check_prompt_length, is_token_ids


class TokenizeBody(Body):
    return_token_strs: bool = False

    @abstractmethod
    def to_engine_request(self, max_model_len: int) -> TokenizeRequest: ...


class _TokenizeTextBody(TokenizeBody):
    prompt: str
    add_special_tokens: bool = True

    def to_engine_request(self, max_model_len: int) -> TokenizeRequest:
        try:
            check_prompt_length(len(self.prompt), max_model_len)
        except SpecframeError as error:
            raise api_error_for(error, {}) from None
        return TokenizeRequest(
            prompt=self.prompt,
            chat=None,
            add_special_tokens=self.add_special_tokens,
            with_token_strs=self.return_token_strs,
        )


class _TokenizeChatBody(TokenizeBody, ChatFields):
    add_special_tokens: bool = False  # the template writes its own

    def to_engine_request(self, max_model_len: int) -> TokenizeRequest:
        try:
            return TokenizeRequest(
                prompt=self.conversation(max_model_len),
                chat=self.chat_options(),
                add_special_tokens=self.add_special_tokens,
                with_token_strs=self.return_token_strs,
            )
        except SpecframeError as error:
            raise api_error_for(error, {"prompt": "messages"}) from None


def parse_tokenize_body(values: dict[str, Any]) -> TokenizeBody:
    is_chat = values.get("messages") is not None
    return (_TokenizeChatBody if is_chat else _TokenizeTextBody).parse(values)


class DetokenizeBody(Body):
    tokens: Any

    def to_engine_request(self, max_model_len: int) -> DetokenizeRequest:
        check_count("tokens", self.tokens, limits.MAX_CHARACTERS_PER_TOKEN * max_model_len)
        if not is_token_ids(self.tokens):
            raise ApiError(400, "tokens must be a list of token ids", "tokens")
        return DetokenizeRequest(token_ids=self.tokens)
