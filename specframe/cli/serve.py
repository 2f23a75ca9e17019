"""`specframe serve`: its flags."""

import importlib.util
from typing import Annotated

from typer import Option

from specframe.cli import flags
from specframe.errors import SpecframeError


def serve(
    model: flags.Model = None,
    config: flags.Config = None,
    method: flags.Method = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(help="Required of clients. Default: $SPECFRAME_API_KEY.")
    ] = None,
    served_model_name: Annotated[str | None, Option(help="Default: the model's own.")] = None,
    max_queue: Annotated[int, Option(help="Choices that may wait for a slot.")] = 1024,
    drain_seconds: Annotated[int, Option(min=0, help="For open requests, after SIGTERM.")] = 120,
    trust_remote_code: flags.TrustRemoteCode = False,
) -> None:
    """Serve an OpenAI-compatible API."""
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise SpecframeError(
            "serving needs the `serve` extra; run: pip install fastapi uvicorn prometheus-client"
        )
    from specframe.config.validation import validate
    from specframe.serve.options import ServeOptions
    from specframe.serve.server import run_server

    options = {
        "config": config,
        "arguments": flags.as_arguments(model, method, trust_remote_code),
        "api_key": api_key,
        "served_model_name": served_model_name,
        "max_queue": max_queue,
    }
    run_server(validate(ServeOptions, options), host, port, drain_seconds)
