"""Carries many server-streaming calls on one gRPC stream. See multiplex.proto.

A gRPC message costs more than all other work on a token, so whatever is ready leaves in one. Each
call has a window of its own, so a slow reader holds up no other, and costs bounded memory.
"""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from itertools import count
from typing import Any, Generic, NoReturn, Self, TypeVar

import grpc
from google.protobuf.message import Message

from splitserve.rpc.lifecycle import cancel_and_wait
from splitserve.v1.multiplex_pb2 import Frame, Frames
from splitserve.v1.multiplex_pb2_grpc import MultiplexServicer, MultiplexStub

log = logging.getLogger(__name__)

WINDOW = 64  # replies of one call that may be unread

_MESSAGE_BYTES = 1 << 20  # with one more frame at most
_STALL_SECONDS = 30
_Code = grpc.StatusCode
_CLOSED = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError, TimeoutError)

Metadata = Sequence[tuple[str, str]]
Reply = TypeVar("Reply", bound=Message)


class _Outbox:
    def __init__(self) -> None:
        self._messages: deque[Frames] = deque()
        self._room = 0
        self._filled = asyncio.Event()

    def add(self, size: int = 0, **fields: Any) -> None:
        if self._room <= 0 or not self._messages:
            self._messages.append(Frames())
            self._room = _MESSAGE_BYTES
            self._filled.set()
        self._messages[-1].frames.add(**fields)
        self._room -= size

    async def empty_into(self, write: Callable[[Frames], Awaitable[None]]) -> None:
        """Returns when the stream takes no more."""
        with contextlib.suppress(*_CLOSED):
            while await self._filled.wait():
                while self._messages:
                    async with asyncio.timeout(_STALL_SECONDS):
                        await write(self._messages.popleft())
                self._filled.clear()


class Call(Generic[Reply]):
    """It fails and is cancelled as a call of grpc.aio is."""

    def __init__(self, number: int, stream: "_Stream", kind: type[Reply]) -> None:
        self._number, self._stream, self._kind = number, stream, kind
        self._frames: deque[Frame] = deque()
        self._arrival: asyncio.Future[None] | None = None
        self._taken = 0
        self._is_cancelled = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Reply:
        if not (self._frames or self._is_cancelled):
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        if self._is_cancelled:
            raise asyncio.CancelledError
        if self._frames[0].HasField("end"):
            end = self._frames[0].end
            if end.code == "OK":
                raise StopAsyncIteration
            trailing = grpc.aio.Metadata(*end.metadata.items())
            raise grpc.aio.AioRpcError(
                grpc.StatusCode[end.code], grpc.aio.Metadata(), trailing, end.details
            )
        self._taken += 1
        if self._taken % (WINDOW // 2) == 0:
            self._stream.outbox.add(call=self._number, credit=WINDOW // 2)
        return self._kind.FromString(self._frames.popleft().reply)

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._stream.calls.pop(self._number, None):
            self._stream.outbox.add(call=self._number, cancel=True)
        self._wake()

    def deliver(self, frame: Frame) -> None:
        self._frames.append(frame)
        self._wake()

    def _wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)


class _Stream:
    def __init__(self, channel: grpc.aio.Channel, metadata: Metadata) -> None:
        self.outbox = _Outbox()
        self.calls: dict[int, Call[Any]] = {}
        self.reading = asyncio.create_task(self._read(channel, metadata))

    async def _read(self, channel: grpc.aio.Channel, metadata: Metadata) -> None:
        rpc: Any = MultiplexStub(channel).Calls(metadata=tuple(metadata))
        writing = asyncio.create_task(self.outbox.empty_into(rpc.write))
        writing.add_done_callback(lambda _: rpc.cancel())
        end = Frame.End(code=_Code.UNAVAILABLE.name, details="The connection was lost.")
        try:
            async for message in rpc:
                for frame in message.frames:
                    if call := self.calls.get(frame.call):
                        call.deliver(frame)
                        if frame.HasField("end"):
                            del self.calls[frame.call]
        except grpc.aio.AioRpcError as error:
            # Only a refusal is the calls' own affair. Otherwise they may go on elsewhere.
            if error.code() in (_Code.UNAUTHENTICATED, _Code.UNIMPLEMENTED):
                end.code = error.code().name
            end.details = error.details() or end.details
        finally:
            writing.cancel()
            while self.calls:
                self.calls.popitem()[1].deliver(Frame(end=end))


class Caller(Generic[Reply]):
    """Opens a stream at the first call, and another when that has ended."""

    def __init__(self, channel: grpc.aio.Channel, metadata: Metadata, kind: type[Reply]) -> None:
        self._channel, self._metadata, self._kind = channel, metadata, kind
        self._stream: _Stream | None = None
        self._numbers = count()

    def call(self, request: Message) -> Call[Reply]:
        if self._stream is None or self._stream.reading.done():
            self._stream = _Stream(self._channel, self._metadata)
        number, data = next(self._numbers), request.SerializeToString()
        self._stream.outbox.add(len(data), call=number, request=data)
        call = self._stream.calls[number] = Call(number, self._stream, self._kind)
        return call

    async def close(self) -> None:
        if self._stream:
            await cancel_and_wait([self._stream.reading])


class _AbortError(Exception):
    pass


class _Context:
    """As much of gRPC's own as the handlers use."""

    def __init__(self, number: int, outbox: _Outbox, metadata: Any) -> None:
        self._number, self._outbox, self._metadata = number, outbox, metadata
        self.credit = asyncio.Semaphore(WINDOW)
        self.end = Frame.End(code=_Code.OK.name)

    def invocation_metadata(self) -> Any:
        return self._metadata

    async def write(self, reply: Message) -> None:
        await self.credit.acquire()
        data = reply.SerializeToString()
        self._outbox.add(len(data), call=self._number, reply=data)

    async def abort(self, code: grpc.StatusCode, details: str, metadata: Metadata = ()) -> NoReturn:
        self.end = Frame.End(code=code.name, details=details, metadata=dict(metadata))
        raise _AbortError


class MultiplexService(MultiplexServicer):
    def __init__(self, handle: Callable[[Any, Any], Awaitable[None]], kind: type[Message]) -> None:
        self._handle, self._kind = handle, kind

    async def Calls(self, request_iterator: AsyncIterator[Frames], context: Any) -> None:  # type: ignore[override]
        outbox, metadata = _Outbox(), context.invocation_metadata()
        calls: dict[int, tuple[asyncio.Task[None], _Context]] = {}

        async def answer(frame: Frame, own: _Context) -> None:
            try:
                await self._handle(self._kind.FromString(frame.request), own)
            except _AbortError:
                pass
            except Exception:
                log.exception("A call failed unexpectedly.")
                own.end = Frame.End(code=_Code.INTERNAL.name, details="Its log has the cause.")
            calls.pop(frame.call, None)
            outbox.add(call=frame.call, end=own.end)

        async def listen() -> None:
            async for message in request_iterator:
                for frame in message.frames:
                    if frame.call not in calls:
                        if frame.HasField("request"):
                            own = _Context(frame.call, outbox, metadata)
                            calls[frame.call] = asyncio.create_task(answer(frame, own)), own
                    elif frame.cancel:  # once it has begun, so that it can account for itself
                        asyncio.get_running_loop().call_soon(calls.pop(frame.call)[0].cancel)
                    else:
                        for _ in range(min(frame.credit, WINDOW)):
                            calls[frame.call][1].credit.release()

        sides = [asyncio.create_task(side) for side in (listen(), outbox.empty_into(context.write))]
        try:
            await asyncio.wait(sides, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in [*sides, *(task for task, _ in calls.values())]:
                task.cancel()
