"""The response to a generation request. It watches for the client leaving at every stage."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing
from typing import Any
from urllib.parse import quote

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from splitserve.gateway.errors import ApiError
from splitserve.gateway.openai.prompts import generate_all
from splitserve.gateway.openai.replies import Writer
from splitserve.gateway.openai.requests import GenerationBody
from splitserve.gateway.upstream import Routers
from splitserve.rpc.idle_timeout import idle_timeout
from splitserve.v1.router_pb2 import GenerateReply

_as_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class GenerationResponse(Response):
    def __init__(self, routers: Routers, body: GenerationBody, writer: Writer) -> None:
        super().__init__()
        self._routers = routers
        self._requests = body.to_grpc()
        for number, request in enumerate(self._requests):
            request.request_id = writer.id + (f"-{number}" if len(self._requests) > 1 else "")
        self._id_header = b"x-request-id", quote(writer.id).encode()
        self._streamed = body.stream
        self._writer = writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # the body is read, so only a disconnect is left
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with aclosing(generate_all(self._routers, self._requests)) as replies:
                if self._streamed:
                    # Headers wait for the first reply, so that a refusal gets its own status.
                    await self._stream(await anext(replies), replies, send)
                    return
                response = JSONResponse(self._writer.whole([reply async for reply in replies]))
        except ApiError as error:
            response = error.response()
        except TimeoutError:
            return  # the server closes a response that was left unfinished
        response.raw_headers.append(self._id_header)
        await response(scope, receive, send)

    async def _stream(
        self, first: GenerateReply, rest: AsyncIterator[GenerateReply], send: Send
    ) -> None:
        async def write(events: Iterable[Any]) -> None:
            data = "".join([f"data: {_as_json(event)}\n\n" for event in events])
            unread.renew()
            await send({"type": "http.response.body", "body": data.encode(), "more_body": True})
            unread.pause()

        headers = [*_STREAM_HEADERS, self._id_header]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async with idle_timeout(self._routers.timeouts.unread_stream) as unread:
            await write(self._writer.chunks(first))
            try:
                async for reply in rest:
                    await write(self._writer.chunks(reply))
            except ApiError as error:
                await write([error.body])
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
