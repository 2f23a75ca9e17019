"""Errors in OpenAI's shape."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from specframe.config.validation import describe
from specframe.core.sampling_params import invalid_param
from specframe.errors import ContextLengthError, SpecframeError, describe_fault
from specframe.logs import log

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_MAX_MESSAGE_CHARACTERS = 2000  # a grammar's error can quote all of it


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message)  # which pickle passes to this again
        self.status = status
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }


def api_error_for(error: Exception, field_names: Mapping[str, str]) -> ApiError:
    """A 400 for what the engine refuses, and a 500 for any other exception.

    `field_names` are the body's for the engine's names.
    """
    if isinstance(error, ValidationError):
        message = describe(error)
        param = invalid_param(error)
    elif isinstance(error, SpecframeError):
        message = str(error)
        param = error.param
    else:
        log.error("a request failed", exc_info=error)
        return ApiError(500, describe_fault(error))
    return ApiError(
        400,
        message[:_MAX_MESSAGE_CHARACTERS],
        param=param and field_names.get(param, param),
        code="context_length_exceeded" if isinstance(error, ContextLengthError) else None,
    )
