"""Responses that are not streamed: holds their answers compactly, and sends them in pieces."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import NamedTuple, Self

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from splitserve.gateway.errors import ApiError, Json
from splitserve.gateway.json_pieces import JsonWriter
from splitserve.rpc import limits
from splitserve.rpc.messages import ReplyJoiner
from splitserve.rpc.offload import INLINE_BYTES, on_thread
from splitserve.v1.router_pb2 import GenerateReply, TokenLogprobs

_SEGMENT_BYTES = 64 << 10
_JSON = JsonWriter(ensure_ascii=False)


class AnswerPart(NamedTuple):
    """All of an answer, or what one reply adds to it."""

    reply: GenerateReply
    # These runs stand in for the reply's logprobs. Each can be read many times, and none is empty.
    logprob_runs: list[Iterable[TokenLogprobs]]

    @classmethod
    def of(cls, reply: GenerateReply) -> Self:
        return cls(reply, [reply.logprobs] if reply.logprobs else [])

    def logprobs(self) -> Iterator[TokenLogprobs]:
        return chain.from_iterable(self.logprob_runs)


class _PackedLogprobs:
    """Logprobs in protobuf's wire form, which takes a fraction of the memory of parsed ones."""

    def __init__(self) -> None:
        self._segments: list[bytearray] = []

    def __bool__(self) -> bool:
        return bool(self._segments)

    def __iter__(self) -> Iterator[TokenLogprobs]:
        for segment in self._segments:
            yield from GenerateReply.FromString(bytes(segment)).logprobs

    def extend(self, logprobs: Iterable[TokenLogprobs]) -> None:
        if not self._segments or len(self._segments[-1]) >= _SEGMENT_BYTES:
            self._segments.append(bytearray())
        self._segments[-1] += GenerateReply(logprobs=logprobs).SerializeToString()


class _HeldAnswer:
    def __init__(self) -> None:
        self._joiner = ReplyJoiner()
        self._logprobs = _PackedLogprobs()
        self._echo: bytes | None = None

    def add(self, reply: GenerateReply) -> None:
        """Takes the logprobs and the echo out of the reply."""
        if reply.logprobs:
            self._logprobs.extend(reply.logprobs)
            reply.ClearField("logprobs")
        if reply.HasField("echo"):
            self._echo = reply.echo.SerializeToString()
            reply.ClearField("echo")
        self._joiner.add(reply)

    def whole(self) -> AnswerPart:
        reply = self._joiner.joined()
        if self._echo is not None:
            reply.echo.SetInParent()
            reply.echo.MergeFromString(self._echo)
        return AnswerPart(reply, [self._logprobs] if self._logprobs else [])


class WholeAnswers:
    """Gathers the replies to one request."""

    def __init__(self) -> None:
        self.size = 0
        self.model = ""
        self.fingerprint = ""
        # In the end, this has the usage and the trace.
        self.last_reply = GenerateReply()
        self._answers: dict[int, _HeldAnswer] = defaultdict(_HeldAnswer)

    def add(self, reply: GenerateReply) -> None:
        self.size += reply.ByteSize()
        if self.size > limits.WHOLE_REPLY_BYTES.most:
            remedy = "Stream them, or ask for fewer tokens or logprobs."
            raise ApiError(400, f"{limits.WHOLE_REPLY_BYTES.refusal} {remedy}", "stream")
        self.model = self.model or reply.model
        self.fingerprint = self.fingerprint or reply.fingerprint
        self.last_reply = reply
        self._answers[reply.index].add(reply)

    def take(self) -> Iterator[AnswerPart]:
        """Gives up the answers one by one, in the order of their indexes."""
        for index in sorted(self._answers):
            yield self._answers.pop(index).whole()


def json_response(value: Json, size: int, unread_timeout: float) -> Response:
    """The value may hold iterators. `size` is that of the router's replies that it is made of."""
    if size < INLINE_BYTES:
        return Response(_JSON.at_once(value), media_type="application/json")
    return _ResponseInPieces(_JSON.in_pieces(value), unread_timeout)


class _ResponseInPieces(Response):
    """Makes each piece on a thread, once the client has taken the last."""

    def __init__(self, pieces: Iterator[bytes], unread_timeout: float) -> None:
        super().__init__()
        self.raw_headers = [(b"content-type", b"application/json")]
        self._pieces = pieces
        self._unread_timeout = unread_timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        # The server closes a response that is left unfinished, as its client has stopped reading.
        with suppress(TimeoutError):
            while piece := await on_thread(INLINE_BYTES, lambda: next(self._pieces, b"")):
                async with asyncio.timeout(self._unread_timeout):
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body"})
