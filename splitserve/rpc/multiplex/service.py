"""The serving end of a multiplexed stream."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import grpc
from google.protobuf.message import Message

from splitserve.errors import InvalidRequestError
from splitserve.rpc.multiplex.frames import MAX_UNREAD_REPLIES, Metadata, Outbox, deadline_exceeded
from splitserve.rpc.multiplex.sharing import Derived, ReceivedPart
from splitserve.rpc.offload import offload
from splitserve.rpc.wire import parse_request
from splitserve.v1.multiplex_pb2 import Frame, Frames
from splitserve.v1.multiplex_pb2_grpc import MultiplexServicer

log = logging.getLogger(__name__)

# A handler is a server-streaming method of a servicer. It takes a request and a context.
Handler = Callable[[Any, Any], Awaitable[None]]

# A burst of calls begins this many at a time, and the replies of open calls pass in between.
_CALLS_PER_TURN = 16


class _AbortError(Exception):
    """Unwinds a handler that has called `abort`."""


class CallContext:
    """As much of gRPC's ServicerContext as the handlers use."""

    def __init__(
        self,
        opening: Frame,
        outbox: Outbox,
        stream_metadata: Metadata,
        shared_part: ReceivedPart | None,
    ) -> None:
        self.shared_part = shared_part
        self.end = Frame.End(code=grpc.StatusCode.OK.name)
        # The deadline is a time on the event loop's clock.
        self.deadline: float | None = None
        if opening.HasField("timeout_ms"):
            self.deadline = asyncio.get_running_loop().time() + opening.timeout_ms / 1000
        self._opening = opening
        self._number = opening.call
        self._outbox = outbox
        self._stream_metadata = stream_metadata
        self._credit = asyncio.Semaphore(MAX_UNREAD_REPLIES)

    def invocation_metadata(self) -> Metadata:
        """The stream's entries, and then the call's.

        The server has checked only the stream's key, so a call cannot show the handler another.
        """
        call_metadata = [
            (key, value)
            for key, value in self._opening.metadata.items()
            if key.lower() != "authorization"
        ]
        return (*self._stream_metadata, *call_metadata)

    def time_remaining(self) -> float | None:
        """The seconds until the call's deadline, or None if it has none."""
        if self.deadline is None:
            return None
        return max(0.0, self.deadline - asyncio.get_running_loop().time())

    async def write(self, reply: Message) -> None:
        await self._credit.acquire()
        payload = reply.SerializeToString()
        self._outbox.add(len(payload), call=self._number, reply=payload)

    async def abort(
        self, code: grpc.StatusCode, details: str, trailing_metadata: Metadata = ()
    ) -> NoReturn:
        self.end = Frame.End(code=code.name, details=details, metadata=dict(trailing_metadata))
        raise _AbortError

    def add_credit(self, replies: int) -> None:
        for _ in range(min(replies, MAX_UNREAD_REPLIES)):
            self._credit.release()


async def derive_from_shared(
    request: Message, context: object, function: Callable[[Any], Derived]
) -> Derived:
    """Applies a function to a call's shared part, or to its request if that has all the fields."""
    if isinstance(context, CallContext) and context.shared_part:
        return await context.shared_part.derive(function)
    return await offload(request.ByteSize(), partial(function, request))


class _RunningCall(NamedTuple):
    task: asyncio.Task[None]
    context: CallContext


class _ServedStream:
    """One caller's stream. Each of its calls runs the handler in a task of its own."""

    def __init__(self, handler: Handler, request_type: type[Message], metadata: Metadata) -> None:
        self._handler = handler
        self._request_type = request_type
        self._metadata = metadata
        self._outbox = Outbox()
        self._calls: dict[int, _RunningCall] = {}
        self._parts: dict[int, ReceivedPart] = {}

    async def serve(
        self, messages: AsyncIterator[Frames], write: Callable[[Frames], Awaitable[None]]
    ) -> None:
        reading = asyncio.create_task(self._read(messages))
        writing = asyncio.create_task(self._outbox.keep_writing(write))
        try:
            await asyncio.wait([reading, writing], return_when=asyncio.FIRST_COMPLETED)
            if reading.done():
                reading.result()
        finally:
            reading.cancel()
            writing.cancel()
            for call in self._calls.values():
                call.task.cancel()

    async def _read(self, messages: AsyncIterator[Frames]) -> None:
        async for message in messages:
            opened = 0
            for frame in message.frames:
                match frame.WhichOneof("kind"):
                    case "request":
                        self._open(frame)
                        opened += 1
                        if opened % _CALLS_PER_TURN == 0:
                            await asyncio.sleep(0)
                    case "part":
                        self._parts[frame.part_number] = ReceivedPart(
                            self._request_type, frame.part
                        )
                    case "forget_part":
                        self._parts.pop(frame.part_number, None)
                    case _:
                        self._steer(frame)

    def _open(self, frame: Frame) -> None:
        if frame.call not in self._calls:
            part = self._parts.get(frame.part_number) if frame.HasField("part_number") else None
            context = CallContext(frame, self._outbox, self._metadata, part)
            task = asyncio.create_task(self._answer(frame, context))
            self._calls[frame.call] = _RunningCall(task, context)

    def _steer(self, frame: Frame) -> None:
        call = self._calls.get(frame.call)
        if call is None:
            # The call has just ended.
            return
        if frame.cancel:
            del self._calls[frame.call]
            # The handler is cancelled only once it has begun, so that it counts and logs the call.
            asyncio.get_running_loop().call_soon(call.task.cancel)
        else:
            call.context.add_credit(frame.credit)

    async def _answer(self, opening: Frame, context: CallContext) -> None:
        deadline = asyncio.timeout_at(context.deadline)
        try:
            async with deadline:
                request = await parse_request(self._request_type, opening.request)
                await self._handler(request, context)
        except _AbortError:
            pass
        except InvalidRequestError as error:
            context.end = Frame.End(code=grpc.StatusCode.INVALID_ARGUMENT.name, details=str(error))
        except Exception as error:
            if isinstance(error, TimeoutError) and deadline.expired():
                context.end = deadline_exceeded()
            else:
                log.exception("A call failed unexpectedly.")
                code = grpc.StatusCode.INTERNAL
                context.end = Frame.End(code=code.name, details="Its log has the cause.")
        self._calls.pop(opening.call, None)
        self._outbox.add(call=opening.call, end=context.end)


class MultiplexService(MultiplexServicer):
    """Serves one server-streaming method, unchanged, to multiplexed calls."""

    def __init__(self, handler: Handler, request_type: type[Message]) -> None:
        self._handler = handler
        self._request_type = request_type

    async def Calls(  # type: ignore[override]
        self, request_iterator: AsyncIterator[Frames], context: Any
    ) -> None:
        metadata = tuple(context.invocation_metadata() or ())
        stream = _ServedStream(self._handler, self._request_type, metadata)
        await stream.serve(request_iterator, context.write)
