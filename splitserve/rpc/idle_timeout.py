"""A deadline that every token renews, at less cost than moving a timer for each."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class IdleTimeout:
    def __init__(self) -> None:
        # This is None while the timeout is paused.
        self.idle_since: float | None = time.monotonic()

    def renew(self) -> None:
        self.idle_since = time.monotonic()

    def pause(self) -> None:
        """The time from now until the next `renew` does not count."""
        self.idle_since = None


@asynccontextmanager
async def idle_timeout(seconds: float) -> AsyncIterator[IdleTimeout]:
    """Raises TimeoutError in the block once it has gone that long without a renewal."""
    loop = asyncio.get_running_loop()
    idle = IdleTimeout()
    timer: asyncio.TimerHandle

    def check() -> None:
        nonlocal timer
        seconds_left = seconds
        if idle.idle_since is not None:
            seconds_left -= time.monotonic() - idle.idle_since
        if seconds_left > 0:
            timer = loop.call_later(seconds_left, check)
        else:
            deadline.reschedule(loop.time())

    async with asyncio.timeout(None) as deadline:
        timer = loop.call_later(seconds, check)
        try:
            yield idle
        finally:
            timer.cancel()
