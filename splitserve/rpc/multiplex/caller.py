"""The calling end of a multiplexed stream."""

import asyncio
import math
from collections import deque
from itertools import count
from typing import Any, Generic, Self, TypeVar

import grpc
from google.protobuf.message import Message

from splitserve.rpc.lifecycle import cancel_and_wait
from splitserve.rpc.multiplex.frames import MAX_UNREAD_REPLIES, Metadata, Outbox, deadline_exceeded
from splitserve.rpc.multiplex.sharing import SentParts, SharedPart
from splitserve.v1.multiplex_pb2 import Frame
from splitserve.v1.multiplex_pb2_grpc import MultiplexStub

Reply = TypeVar("Reply", bound=Message)

# Credit goes back in batches of this size, so that the server need never run out of it.
_CREDIT_BATCH = MAX_UNREAD_REPLIES // 2
# Calls end with the stream's own status only if the server refused the stream. After any other
# loss they end with UNAVAILABLE, because they may go on elsewhere.
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.UNIMPLEMENTED)


class MultiplexedCall(Generic[Reply]):
    """Iterates over one call's replies. It fails and is cancelled as a call of grpc.aio is."""

    def __init__(
        self, number: int, stream: "_Stream", reply_type: type[Reply], timeout: float | None
    ) -> None:
        self._number = number
        self._stream = stream
        self._reply_type = reply_type
        self._frames: deque[Frame] = deque()
        self._arrival: asyncio.Future[None] | None = None
        self._replies_read = 0
        self._is_cancelled = False
        self._deadline_timer: asyncio.TimerHandle | None = None
        if timeout is not None:
            self._deadline_timer = asyncio.get_running_loop().call_later(timeout, self._expire)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Reply:
        if not (self._frames or self._is_cancelled):
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        if self._is_cancelled:
            raise asyncio.CancelledError
        # The end stays in the queue, so that reading again gives the same outcome.
        if self._frames[0].HasField("end"):
            raise _as_exception(self._frames[0].end)
        self._replies_read += 1
        if self._replies_read % _CREDIT_BATCH == 0:
            self._stream.outbox.add(call=self._number, credit=_CREDIT_BATCH)
        return self._reply_type.FromString(self._frames.popleft().reply)

    def cancel(self) -> None:
        self._is_cancelled = True
        self._stop_deadline_timer()
        self._stream.abandon(self._number)
        self._wake_reader()

    def deliver(self, frame: Frame) -> None:
        self._frames.append(frame)
        self._wake_reader()

    def deliver_end(self, end: Frame.End) -> None:
        self._stop_deadline_timer()
        self.deliver(Frame(end=end))

    def _expire(self) -> None:
        """The caller keeps the time too, because a server may hang or may not read timeouts."""
        self._stream.abandon(self._number)
        self.deliver_end(deadline_exceeded())

    def _stop_deadline_timer(self) -> None:
        if self._deadline_timer:
            self._deadline_timer.cancel()

    def _wake_reader(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)


def _as_exception(end: Frame.End) -> Exception:
    if end.code == grpc.StatusCode.OK.name:
        return StopAsyncIteration()
    return grpc.aio.AioRpcError(
        grpc.StatusCode[end.code],
        initial_metadata=grpc.aio.Metadata(),
        trailing_metadata=grpc.aio.Metadata(*end.metadata.items()),
        details=end.details,
    )


class _Stream:
    """One gRPC stream, and the calls that are open on it."""

    def __init__(self, channel: grpc.aio.Channel, metadata: Metadata) -> None:
        self.outbox = Outbox()
        self.calls: dict[int, MultiplexedCall[Any]] = {}
        self._parts = SentParts(self.outbox)
        self._part_of_call: dict[int, SharedPart] = {}
        self.task = asyncio.create_task(self._run(channel, metadata))

    def share(self, number: int, part: SharedPart) -> int:
        """Has the server hold a part for the length of a call, and returns the part's number."""
        self._part_of_call[number] = part
        return self._parts.hold(part)

    def abandon(self, number: int) -> None:
        """Tells the server to cancel a call, unless that has ended."""
        if number in self.calls:
            self._remove(number)
            self.outbox.add(call=number, cancel=True)

    def _remove(self, number: int) -> None:
        del self.calls[number]
        if number in self._part_of_call:
            self._parts.release(self._part_of_call.pop(number))

    async def _run(self, channel: grpc.aio.Channel, metadata: Metadata) -> None:
        rpc: Any = MultiplexStub(channel).Calls(metadata=tuple(metadata))
        writing = asyncio.create_task(self.outbox.keep_writing(rpc.write))
        writing.add_done_callback(lambda _: rpc.cancel())
        end = Frame.End(code=grpc.StatusCode.UNAVAILABLE.name, details="The connection was lost.")
        try:
            async for message in rpc:
                for frame in message.frames:
                    call = self.calls.get(frame.call)
                    if call is None:
                        continue
                    if frame.HasField("end"):
                        self._remove(frame.call)
                        call.deliver_end(frame.end)
                    else:
                        call.deliver(frame)
        except grpc.aio.AioRpcError as error:
            if error.code() in _REFUSALS:
                end.code = error.code().name
            end.details = error.details() or end.details
        finally:
            writing.cancel()
            while self.calls:
                _, call = self.calls.popitem()
                call.deliver_end(end)


class MultiplexCaller(Generic[Reply]):
    """Opens a stream at the first call, and another when that stream has ended."""

    def __init__(
        self, channel: grpc.aio.Channel, stream_metadata: Metadata, reply_type: type[Reply]
    ) -> None:
        self._channel = channel
        self._stream_metadata = stream_metadata
        self._reply_type = reply_type
        self._stream: _Stream | None = None
        self._numbers = count()

    def call(
        self,
        request: Message,
        *,
        metadata: Metadata = (),
        timeout: float | None = None,
        shared: SharedPart | None = None,
    ) -> MultiplexedCall[Reply]:
        """Starts a call. `metadata` is added to the stream's, and `timeout` is in seconds."""
        if self._stream is None or self._stream.task.done():
            self._stream = _Stream(self._channel, self._stream_metadata)
        number = next(self._numbers)
        payload = request.SerializeToString()
        timeout_ms = None if timeout is None else max(0, math.ceil(1000 * timeout))
        part_number = self._stream.share(number, shared) if shared else None
        self._stream.outbox.add(
            len(payload),
            call=number,
            request=payload,
            metadata=dict(metadata),
            timeout_ms=timeout_ms,
            part_number=part_number,
        )
        call = MultiplexedCall(number, self._stream, self._reply_type, timeout)
        self._stream.calls[number] = call
        return call

    async def close(self) -> None:
        if self._stream:
            await cancel_and_wait([self._stream.task])
