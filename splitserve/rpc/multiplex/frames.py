"""What both ends of a multiplexed stream share."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc

from splitserve.v1.multiplex_pb2 import Frame, Frames

Metadata = Sequence[tuple[str, str]]

# A call starts with this much credit, so at most this many of its replies are ever unread.
MAX_UNREAD_REPLIES = 64

# A message takes no more frames once it has this many bytes, so it exceeds them by at most one.
_MESSAGE_BYTES = 1 << 20
# A stream is given up, with all its calls, if one write to it takes this long.
_STALLED_WRITE_SECONDS = 30
_STREAM_CLOSED = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError, TimeoutError)


def deadline_exceeded() -> Frame.End:
    return Frame.End(code=grpc.StatusCode.DEADLINE_EXCEEDED.name, details="Deadline Exceeded")


class Outbox:
    """Gathers frames into messages while the last message is being written."""

    def __init__(self) -> None:
        self._messages: deque[Frames] = deque()
        self._bytes_left = 0
        self._has_messages = asyncio.Event()

    def add(self, payload_bytes: int = 0, **fields: Any) -> None:
        """Queues a Frame that has these fields."""
        if self._bytes_left <= 0 or not self._messages:
            self._messages.append(Frames())
            self._bytes_left = _MESSAGE_BYTES
            self._has_messages.set()
        self._messages[-1].frames.add(**fields)
        self._bytes_left -= payload_bytes

    async def keep_writing(self, write: Callable[[Frames], Awaitable[None]]) -> None:
        """Returns when the stream takes no more."""
        with contextlib.suppress(*_STREAM_CLOSED):
            while True:
                await self._has_messages.wait()
                while self._messages:
                    async with asyncio.timeout(_STALLED_WRITE_SECONDS):
                        await write(self._messages.popleft())
                self._has_messages.clear()
