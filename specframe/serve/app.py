"""The HTTP routes."""

import asyncio
import hashlib
import hmac
import json
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from specframe.serve.engine_client import EngineClient
from specframe.serve.errors import ApiError
from specframe.serve.options import MAX_BODY_BYTES, ServeOptions
from specframe.serve.protocol import ChatBody, CompletionBody, RequestBody, StreamOptions
from specframe.serve.responses import (
    ChatResponseBuilder,
    CompletionResponseBuilder,
    ResponseBuilder,
)
from specframe.serve.strict_body import parse_json_object
from specframe.serve.tokenizer_protocol import DetokenizeBody, TokenizeBody, parse_tokenize_body

T = TypeVar("T")

_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache"}
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def create_app(engine: EngineClient, options: ServeOptions) -> FastAPI:
    """`engine` must have started."""
    name = options.served_model_name or engine.ready.model
    model_card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "specframe",
        "max_model_len": engine.ready.max_model_len,
    }

    async def require_api_key(request: Request) -> None:
        if options.api_key is not None and not _has_key(request, options.api_key):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    def check_model(requested: str | None) -> None:
        # A folder beside the config file has its full path here, and not the name written there.
        is_folder = name.startswith("/") and name.endswith(f"/{requested}".replace("/./", "/"))
        if requested not in (None, name) and not is_folder:
            raise ApiError(
                404, f"this server has the model {name!r} only", "model", "model_not_found"
            )

    async def read_json(request: Request) -> dict[str, Any]:
        return parse_json_object(await _first_of(_read_body(request), engine.raise_at_shutdown()))

    async def generate(
        request: Request, body_type: type[RequestBody], builder_type: type[ResponseBuilder]
    ) -> Response:
        body = body_type.parse(await read_json(request))
        check_model(body.model)
        engine_request = body.to_engine_request(engine.ready.max_model_len)

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            with engine.submit(engine_request) as stream:
                await stream.admitted()
                builder = builder_type(stream, name)
                if body.stream:
                    events = builder.events(body.stream_options or StreamOptions())
                    await StreamingResponse(events, headers=_STREAM_HEADERS).stream_response(send)
                else:
                    await _json(await builder.whole())(scope, receive, send)

        return _WhileConnected(respond)

    async def ask_tokenizer(body: TokenizeBody | DetokenizeBody) -> Response:
        check_model(body.model)
        return _json(await engine.ask_tokenizer(body.to_engine_request(engine.ready.max_model_len)))

    api = APIRouter(dependencies=[Depends(require_api_key)])

    @api.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(request, ChatBody, ChatResponseBuilder)

    @api.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await generate(request, CompletionBody, CompletionResponseBuilder)

    @api.get("/v1/models")
    async def list_models() -> Response:
        return _json({"object": "list", "data": [model_card]})

    @api.get("/v1/models/{model:path}")
    async def describe_model(model: str) -> Response:
        check_model(model)
        return _json(model_card)

    @api.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await ask_tokenizer(parse_tokenize_body(await read_json(request)))

    @api.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await ask_tokenizer(DetokenizeBody.parse(await read_json(request)))

    app = FastAPI(openapi_url=None, exception_handlers={ApiError: _refuse, HTTPException: _refuse})
    app.routes.extend(api.routes)
    if options.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
        )

    @app.get("/health")
    async def health() -> Response:
        if engine.cause_of_death is not None:
            raise ApiError(503, "the engine has stopped")
        return _json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


class _WhileConnected(Response):
    """Cancels the work when the client disconnects, even if nothing has been sent to it yet."""

    def __init__(self, respond: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            try:
                await self._respond(scope, receive, send)
            except ApiError as error:
                await _json(error.body, error.status)(scope, receive, send)

        async def disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await _first_of(respond(), disconnect())


async def _first_of(*coroutines: Coroutine[Any, Any, T]) -> T:
    """The result of whichever ends first. The others are cancelled."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        for task in tasks:
            task.cancel()


def _has_key(request: Request, api_key: str) -> bool:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    # Digests, so that not even the key's length shows in the time taken.
    given = hashlib.sha256(token.encode("latin-1")).digest()
    expected = hashlib.sha256(api_key.encode()).digest()
    return hmac.compare_digest(given, expected) and scheme.lower() == "bearer"


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"the body exceeds {MAX_BODY_BYTES} bytes")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "the body was cut short") from None
    return bytes(body)


async def _refuse(request: Request, error: ApiError | HTTPException) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    return _json(error.body, error.status)


def _json(body: object, status: int = 200) -> Response:
    return Response(json.dumps(body), status, _ERROR_HEADERS.get(status), "application/json")
