"""A Ray Serve application, with one engine for each replica.

serve run specframe.serve.ray_app:build config=FILE replicas=2
"""

from pathlib import Path
from typing import Any

from pydantic import Field
from ray import serve
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from specframe.config.settings import load_settings
from specframe.config.validation import validate
from specframe.core.garbage import freeze_gc
from specframe.errors import SpecframeError
from specframe.serve.app import create_app
from specframe.serve.engine_client import EngineClient
from specframe.serve.options import ServeOptions


class _RayOptions(ServeOptions):
    config: Path
    replicas: int = Field(default=1, ge=1)
    cpus: float = Field(default=1, ge=0)  # for each replica
    gpus: float = Field(default=0, ge=0)
    trust_remote_code: bool = False


class _Delegated(Response):
    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


class _Replica:
    async def __init__(self, options: ServeOptions) -> None:  # type: ignore[misc]  # Ray awaits it
        self._engine = EngineClient(options)
        await self._engine.start()
        self._app = create_app(self._engine, options)
        freeze_gc()

    async def __call__(self, request: Request) -> Response:
        return _Delegated(self._app)

    async def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        if self._engine.cause_of_death is not None:
            raise RuntimeError(f"the engine has stopped: {self._engine.cause_of_death}")


def build(args: dict[str, str]) -> Any:
    """The config file must be at the same absolute path on every node."""
    options = validate(_RayOptions, args)
    path = options.config.expanduser().resolve()
    arguments = {"trust_remote_code": options.trust_remote_code or None}
    settings = load_settings(path, arguments).engine
    size = settings.tensor_parallel_size
    if options.gpus and max(options.gpus, 1) != size:  # one rank may have a part of a GPU
        raise SpecframeError(
            f"gpus is {options.gpus:g} for each replica, and tensor_parallel_size is {size}"
        )
    deployment = serve.deployment(
        _Replica,
        name="specframe",
        num_replicas=options.replicas,
        # The rest wait in Ray's router, for whichever replica is free first.
        max_ongoing_requests=settings.max_num_seqs,
        max_queued_requests=max(options.max_queue, 1),
        graceful_shutdown_timeout_s=120,
        ray_actor_options={"num_cpus": options.cpus, "num_gpus": options.gpus},
    )
    return deployment.bind(options.model_copy(update={"config": path, "arguments": arguments}))
