"""The server's own settings, and the limits on a request."""

import json
import os
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator

MAX_BODY_BYTES = 4 * 2**20
MAX_CHARACTERS_PER_TOKEN = 32  # a prompt longer than this times the context is not tokenised
MAX_MESSAGES = 1024
MAX_PARTS = 64  # of one message
MAX_N = 16
MAX_CHOICES = 128  # prompts times n
MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256  # also of a bad word
MAX_LIST_ITEMS = 1024  # of a sampling option, such as logit_bias or stop_token_ids
MAX_TOP_LOGPROBS = 20
MAX_PROMPT_LOGPROB_VALUES = 2**20  # of a request: its choices' prompt tokens times (1 + top n)
MAX_SCHEMA_CHARACTERS = 2**16  # also of a regex or a grammar
MAX_SCHEMA_DEPTH = 32  # also of tools, a call's arguments and chat_template_kwargs
MAX_TOOLS = 128  # also the calls in one message
MAX_TOOLS_CHARACTERS = 2**18  # of all tools together, as JSON

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+")


class ServeOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    config: Path | None = None
    arguments: dict[str, Any] = {}  # engine settings that override the file's
    api_key: str | None = Field(default=None, validate_default=True)
    served_model_name: str | None = Field(default=None, min_length=1)
    max_queue: int = Field(default=1024, ge=0)
    allowed_origins: list[str] = []  # for CORS

    @field_validator("allowed_origins", mode="before")
    @classmethod
    def _read_list(cls, origins: object) -> object:
        """A JSON list, as in vLLM, or origins with commas between them."""
        if not isinstance(origins, str):
            return origins
        if origins.lstrip().startswith("["):
            return json.loads(origins)
        return [origin.strip() for origin in origins.split(",")]

    @field_validator("allowed_origins")
    @classmethod
    def _check_origins(cls, origins: list[str]) -> list[str]:
        for origin in origins:
            if not _ORIGIN.fullmatch(origin):  # or it would never match a request's
                raise ValueError("an origin is * or scheme://host[:port], with no path")
        return origins

    @field_validator("api_key")
    @classmethod
    def _from_the_environment(cls, key: str | None) -> str | None:
        key = os.environ.get("SPECFRAME_API_KEY") if key is None else key
        if key is not None and not key.strip():
            raise ValueError("an empty key would let everyone in; leave it unset for that")
        return key and key.strip()
