"""The HTTP server, as one task of an event loop that it may share with other services."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from splitserve.config import GatewayConfig
from splitserve.gateway.connections import Connection, Connections
from splitserve.rpc.lifecycle import cancel_and_wait, is_this_task_cancelled

_DISCONNECT_SECONDS = 1


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, config: GatewayConfig) -> None:
        settings = uvicorn.Config(
            partial(_end_quietly_if_cancelled, app),
            interface="asgi3",
            http=partial(Connection, Connections(config.timeouts.request_silence)),  # type: ignore[arg-type]
            ssl_certfile=config.security.ssl_certfile,
            ssl_keyfile=config.security.ssl_keyfile,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            # Uvicorn declares whole seconds, and works with any number.
            timeout_graceful_shutdown=config.timeouts.drain_timeout,  # type: ignore[arg-type]
            timeout_keep_alive=config.timeouts.idle_connection,  # type: ignore[arg-type]
        )
        super().__init__(settings)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to the supervisor, which handles them the same way for every service."""
        yield

    def drain(self) -> None:
        """Takes no more connections, and ends `serve_on` when the open requests have finished."""
        self.should_exit = True

    async def serve_on(self, listener: socket.socket) -> None:
        """However this ends, no connection or request of the server's outlives it."""
        try:
            await self.serve([listener])
        finally:
            for server in getattr(self, "servers", ()):
                server.close()
            for connection in list(self.server_state.connections):
                connection.transport.abort()
            await cancel_and_wait(self.server_state.tasks)


async def _end_quietly_if_cancelled(
    app: ASGIApp, scope: Scope, receive: Receive, send: Send
) -> None:
    """Uvicorn logs a traceback for any request that ends unanswered before its connection does."""
    try:
        await app(scope, receive, send)
    except asyncio.CancelledError:
        if not is_this_task_cancelled():
            raise
        # Uvicorn tells only a connection's newest request of its end, so the wait is bounded.
        with suppress(TimeoutError):
            async with asyncio.timeout(_DISCONNECT_SECONDS):
                while (await receive())["type"] != "http.disconnect":
                    pass
