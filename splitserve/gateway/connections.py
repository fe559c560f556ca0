"""Closes connections that send no request, or only part of one, so that they starve no others."""

import asyncio
import logging
import math
import resource
import time
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from splitserve.rpc import limits

log = logging.getLogger(__name__)

# A request that arrives more slowly than this uses up its time, though it never pauses.
_MIN_BYTES_PER_SECOND = 1024
# These file descriptors are left for gRPC, the log and connections that are just being accepted.
_RESERVED_FILES = 64
_WARNING_INTERVAL_SECONDS = 10


class Connections:
    """What one server's connections have in common."""

    def __init__(self, request_silence: float) -> None:
        self.request_silence = request_silence
        # These wait for a request or the rest of one. The one that was silent longest is first.
        self.waiting: dict[Connection, None] = {}
        self._file_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._warned_at: dict[str, float] = {}

    def make_room(self, open_connections: int) -> None:
        """With no file descriptor left, the system would reset every new connection."""
        is_unlimited = self._file_limit == resource.RLIM_INFINITY
        if is_unlimited or open_connections <= self._file_limit - _RESERVED_FILES:
            return
        self.warn(
            f"The connections are near the limit of {self._file_limit} open files, so silent ones "
            "are closed early and new ones may be reset. Raise it with `ulimit -n`."
        )
        if self.waiting:
            next(iter(self.waiting)).time_out()

    def warn(self, message: str) -> None:
        """Leaves out a message that was logged a moment ago."""
        now = time.monotonic()
        if now - self._warned_at.get(message, -math.inf) >= _WARNING_INTERVAL_SECONDS:
            self._warned_at[message] = now
            log.warning("%s", message)


class Connection(HttpToolsProtocol):
    """Uvicorn itself times a connection only from a response to the next request's first byte."""

    def __init__(self, siblings: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._siblings = siblings
        # This counts the requests that have come in full, less the responses that have ended.
        self._unanswered = 0
        self._is_mid_request = False
        # This is None while a request's body is arriving.
        self._head_bytes: int | None = 0
        self._request_due = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._siblings.make_room(len(self.connections))
        self._begin_waiting(self._siblings.request_silence)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._timer:
            earned = self._request_due + len(data) / _MIN_BYTES_PER_SECOND
            self._request_due = min(earned, self.loop.time() + self._siblings.request_silence)
            # This connection is now the last to be closed for want of room.
            self._siblings.waiting[self] = self._siblings.waiting.pop(self)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes is not None and self._head_bytes > limits.HEAD_BYTES.most:
            self._refuse_head()

    def on_message_begin(self) -> None:
        self._is_mid_request = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        size = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        if size > limits.HEAD_BYTES.most:
            self._refuse_head()
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if not self.transport.is_closing():
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_mid_request = False
        self._head_bytes = 0
        self._unanswered += 1
        if self._unanswered > 0:
            self._end_waiting()
        if not self.transport.is_closing():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered -= 1
        if self._unanswered <= 0 and not self.transport.is_closing():
            # If nothing at all comes, it is uvicorn that closes the connection, with no warning.
            self._begin_waiting(self.timeout_keep_alive + self._siblings.request_silence)
        super().on_response_complete()

    def time_out(self) -> None:
        self._close("408 Request Timeout", "The request did not arrive in time.")

    def _refuse_head(self) -> None:
        self._close("431 Request Header Fields Too Large", limits.HEAD_BYTES.refusal)

    def _begin_waiting(self, seconds: float) -> None:
        self._end_waiting()
        self._siblings.waiting[self] = None
        self._request_due = self.loop.time() + seconds
        self._timer = self.loop.call_at(self._request_due, self._check_time)

    def _end_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            del self._siblings.waiting[self]

    def _check_time(self) -> None:
        if self.loop.time() < self._request_due:
            self._timer = self.loop.call_at(self._request_due, self._check_time)
            return
        self._siblings.warn(
            f"Closing connections that send no whole request, and have been silent or slow for "
            f"{self._siblings.request_silence:g} s."
        )
        self.time_out()

    def _close(self, status: str, reason: str) -> None:
        """The client is told why if it has begun a request, and no response is under way."""
        self._end_waiting()
        if self._is_mid_request and self._unanswered == 0 and not self.transport.is_closing():
            head = f"HTTP/1.1 {status}\r\ncontent-length: {len(reason)}\r\nconnection: close"
            self.transport.write(f"{head}\r\ncontent-type: text/plain\r\n\r\n{reason}".encode())
        self.transport.close()
