"""The engine process's answers to `/tokenize` and `/detokenize`."""

from typing import Any

from specframe.engine.input_processor import InputProcessor
from specframe.errors import SpecframeError
from specframe.serve.errors import api_error_for
from specframe.serve.messages import (
    DetokenizeRequest,
    TokenizeRequest,
    TokenizerReply,
    TokenizerRequest,
)


def answer(processor: InputProcessor, request: TokenizerRequest) -> TokenizerReply:
    try:
        if isinstance(request, TokenizeRequest):
            body = _tokenize(processor, request)
        else:
            body = _detokenize(processor, request)
    except Exception as error:
        is_chat = isinstance(request, TokenizeRequest) and request.chat is not None
        refusal = api_error_for(error, {"prompt": "messages"} if is_chat else {})
        return TokenizerReply(request_id=request.request_id, result=refusal)
    return TokenizerReply(request_id=request.request_id, result=body)


def _tokenize(processor: InputProcessor, request: TokenizeRequest) -> dict[str, Any]:
    """A prompt may be longer than the context, since this is how a client finds that out."""
    text = request.prompt
    if request.chat is not None:
        text, _ = processor.renderer.render(request.prompt, request.chat)
    token_ids = processor.tokenization.encode(text, add_special_tokens=request.add_special_tokens)
    token_strs = None
    if request.with_token_strs:
        token_strs = processor.checkpoint.tokenizer.convert_ids_to_tokens(token_ids)
    return {
        "count": len(token_ids),
        "max_model_len": processor.max_model_len,
        "tokens": token_ids,
        "token_strs": token_strs,
    }


def _detokenize(processor: InputProcessor, request: DetokenizeRequest) -> dict[str, Any]:
    num_ids = max(processor.checkpoint.vocab_size, len(processor.checkpoint.tokenizer))
    for token in request.token_ids:
        if not 0 <= token < num_ids:
            message = f"tokens holds id {token}; the model has ids 0..{num_ids - 1}"
            raise SpecframeError(message, param="tokens")
    return {"prompt": processor.tokenization.decode(request.token_ids)}
