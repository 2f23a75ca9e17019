"""One server: the engine's process, and uvicorn in front of it."""

import asyncio
import ipaddress
import os
import signal
import socket
import time

import uvicorn

from specframe.core.garbage import freeze_gc
from specframe.errors import SpecframeError
from specframe.logs import log
from specframe.serve.app import create_app
from specframe.serve.engine_client import EngineClient
from specframe.serve.options import ServeOptions

_SECONDS_TO_SEND_ERRORS = 1


class _DrainingServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: EngineClient, drain_seconds: int) -> None:
        super().__init__(config)
        self._engine = engine
        self._drain_seconds = drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = asyncio.create_task(self._end_open_requests())
        await super().shutdown(sockets)
        if self.server_state.tasks:  # a second Ctrl-C stops uvicorn from waiting for them
            await deadline
        deadline.cancel()

    async def _end_open_requests(self) -> None:
        """Once the time to drain is up. Left to uvicorn, each would end in a traceback."""
        deadline = time.monotonic() + self._drain_seconds
        while time.monotonic() < deadline and not self.force_exit:
            await asyncio.sleep(0.1)
        self._engine.shut_down()
        await asyncio.sleep(_SECONDS_TO_SEND_ERRORS)
        for connection in list(self.server_state.connections):  # their clients have stopped reading
            connection.transport.abort()
        await asyncio.gather(*self.server_state.tasks)


def run_server(options: ServeOptions, host: str, port: int, drain_seconds: int) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        _follow_unless_rank_zero(options)
    with _bind(host, port) as listener:  # before the weights load, so that a taken port fails fast
        address = listener.getsockname()[0]
        if options.api_key is None and not ipaddress.ip_address(address).is_loopback:
            log.warning("anyone who can reach this address can use the model; set --api-key")
        # A script's background job starts with SIGINT ignored. uvicorn stops at it all the same,
        # and the exit status must say so.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        asyncio.run(_serve(options, listener, drain_seconds))


def _follow_unless_rank_zero(options: ServeOptions) -> None:
    """Of the ranks that `torchrun` has started, only the first serves HTTP."""
    from specframe.config.settings import load_settings
    from specframe.engine.follower import follow_if_launched

    follow_if_launched(load_settings(options.config, options.arguments).engine.tensor_parallel_size)


async def _serve(options: ServeOptions, listener: socket.socket, drain_seconds: int) -> None:
    engine = EngineClient(options)
    try:
        await engine.start()
        config = uvicorn.Config(
            create_app(engine, options),
            log_level="warning",
            lifespan="off",
            timeout_graceful_shutdown=drain_seconds + 10,  # a last resort
        )
        config.load()  # its imports, which would otherwise come after the server is announced
        server = _DrainingServer(config, engine, drain_seconds)
        # uvicorn raises the signal again once it has drained, and a drain is no failure.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        freeze_gc()
        listener.listen(config.backlog)
        address, port = listener.getsockname()[:2]
        log.info("serving", url=f"http://{f'[{address}]' if ':' in address else address}:{port}")
        await server.serve([listener])
    finally:
        engine.stop()


def _bind(host: str, port: int) -> socket.socket:
    try:
        *kind, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(*kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise SpecframeError(f"cannot listen on {host}:{port}: {error}") from None
    return listener
