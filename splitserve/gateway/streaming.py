"""The response to a generation request in any dialect, whole or as server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Protocol
from urllib.parse import quote

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from splitserve.gateway.callers import tenant_of
from splitserve.gateway.errors import ApiError, Json
from splitserve.gateway.prompts import generate_all
from splitserve.gateway.tracing import trace_parent_of
from splitserve.gateway.upstream import Routers
from splitserve.gateway.whole import WholeAnswers, json_response
from splitserve.rpc.idle_timeout import IdleTimeout, idle_timeout
from splitserve.rpc.offload import offload
from splitserve.v1.router_pb2 import GenerateReply, GenerateRequest

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class ReplyWriter(Protocol):
    """Writes the router's replies to one request in a dialect's format."""

    # The client gets this id, and the logs have it too.
    id: str
    # A stream that is waiting sends this now and then, unless it is empty.
    keep_alive: bytes

    def whole(self, answers: WholeAnswers) -> Json:
        """The body of a response that is not streamed. Its long arrays should be iterators."""

    def error_body(self, error: ApiError) -> Json:
        """The body of a response that failed before anything was sent."""

    def events(self, reply: GenerateReply) -> bytes:
        """The part of a stream that carries one reply."""

    def error_event(self, error: ApiError) -> bytes:
        """The part of a stream that says why it stops short."""

    def stream_end(self) -> bytes:
        """The last bytes of every stream, whether it failed or not."""


class GenerationResponse(Response):
    """Runs one request for each prompt. It cancels them if the client leaves, at any stage."""

    def __init__(
        self,
        routers: Routers,
        requests: list[GenerateRequest],
        writer: ReplyWriter,
        is_streamed: bool,
    ) -> None:
        super().__init__()
        self._routers = routers
        self._requests = requests
        self._writer = writer
        self._is_streamed = is_streamed
        self._id_header = (b"x-request-id", quote(writer.id).encode())
        for prompt_index, request in enumerate(requests):
            request.request_id = f"{writer.id}-{prompt_index}" if len(requests) > 1 else writer.id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        # The body has been read, so the only message that can still come is a disconnect.
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            disconnect.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            generation = generate_all(
                self._routers, self._requests, tenant_of(scope), trace_parent_of(scope)
            )
            async with aclosing(generation) as replies:
                if self._is_streamed:
                    await self._stream(replies, send)
                    return
                response = await self._whole(replies)
        except ApiError as error:
            response = error.response(self._writer.error_body)
        except TimeoutError:
            # The client has stopped reading. The server closes a response that is left unfinished.
            return
        response.raw_headers.append(self._id_header)
        await response(scope, receive, send)

    async def _whole(self, replies: AsyncIterator[GenerateReply]) -> Response:
        answers = WholeAnswers()
        async for reply in replies:
            answers.add(reply)
        body = self._writer.whole(answers)
        return json_response(body, answers.size, self._routers.timeouts.unread_stream)

    async def _events(self, reply: GenerateReply) -> bytes:
        # Only an echo makes a reply long.
        if reply.HasField("echo"):
            return await offload(reply.ByteSize(), partial(self._writer.events, reply))
        return self._writer.events(reply)

    async def _stream(self, replies: AsyncIterator[GenerateReply], send: Send) -> None:
        """Headers wait for the first event, so that a refusal before it gets its own status."""
        timeouts = self._routers.timeouts
        async with idle_timeout(timeouts.unread_stream) as unread:
            stream = _EventStream(send, [*_STREAM_HEADERS, self._id_header], unread)
            try:
                with stream.kept_alive(self._writer.keep_alive, timeouts.keep_alive):
                    async for reply in replies:
                        await stream.write(await self._events(reply))
            except ApiError as error:
                if not stream.has_begun:
                    raise
                await stream.write(self._writer.error_event(error))
        await send({"type": "http.response.body", "body": self._writer.stream_end()})


class _EventStream:
    def __init__(self, send: Send, headers: list[tuple[bytes, bytes]], unread: IdleTimeout) -> None:
        self.has_begun = False
        self._send = send
        self._headers = headers
        self._unread = unread
        self._unread.pause()
        self._written_at = time.monotonic()
        self._writing = asyncio.Lock()

    async def write(self, data: bytes) -> None:
        if not data:
            return
        async with self._writing:
            # Only the wait for the client counts, and not the wait for the next token.
            self._unread.renew()
            if not self.has_begun:
                start = {"type": "http.response.start", "status": 200, "headers": self._headers}
                await self._send(start)
                self.has_begun = True
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
            self._unread.pause()
            self._written_at = time.monotonic()

    @contextmanager
    def kept_alive(self, data: bytes, seconds: float) -> Iterator[None]:
        """During the block, writes the data whenever nothing has been written for that long."""
        task = asyncio.create_task(self._keep_alive(data, seconds)) if data else None
        try:
            yield
        finally:
            if task:
                task.cancel()

    async def _keep_alive(self, data: bytes, seconds: float) -> None:
        while True:
            await asyncio.sleep(self._written_at + seconds - time.monotonic())
            if time.monotonic() >= self._written_at + seconds:
                await self.write(data)
