"""Gives each generation request a span, under the caller's `traceparent` header."""

import time
from collections.abc import Awaitable, Collection

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from splitserve.telemetry.spans import TRACEPARENT_KEY, Attributes, TraceParent
from splitserve.telemetry.traces import Tracer

_SCOPE_KEY = "splitserve.trace_parent"
_FIRST_SERVER_ERROR = 500


def trace_parent_of(scope: Scope) -> TraceParent | None:
    """A gateway that sends no traces still passes its caller's on."""
    if _SCOPE_KEY not in scope:
        header = dict(scope["headers"]).get(TRACEPARENT_KEY.encode(), b"")
        scope[_SCOPE_KEY] = TraceParent.parse(header.decode("latin-1"))
    parent: TraceParent | None = scope[_SCOPE_KEY]
    return parent


class TraceRequests:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, tracer: Tracer, paths: Collection[str]) -> None:
        self._app = app
        self._tracer = tracer
        self._paths = paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path not in self._paths:
            await self._app(scope, receive, send)
            return
        began_at = time.monotonic()
        parent = trace_parent_of(scope)
        own = self._tracer.name_span(parent)
        scope[_SCOPE_KEY] = own
        status = 0

        # This is no coroutine, as every event of a stream passes through it.
        def note_status(message: Message) -> Awaitable[None]:
            nonlocal status
            status = status or message["status"]
            return send(message)

        try:
            await self._app(scope, receive, note_status)
        finally:
            facts: Attributes = {"route": path, "status": status}
            error = f"HTTP {status}" if status >= _FIRST_SERVER_ERROR else ""
            self._tracer.record("gateway", parent, began_at, facts, error=error, own=own)
