"""A deadline that every token renews, at less cost than moving a timer for each."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class IdleTimeout:
    def __init__(self) -> None:
        self.since: float | None = time.monotonic()  # None while the wait does not count

    def renew(self) -> None:
        self.since = time.monotonic()


@asynccontextmanager
async def idle_timeout(seconds: float) -> AsyncIterator[IdleTimeout]:
    """Raises TimeoutError once a wait has lasted that long."""
    loop, own = asyncio.get_running_loop(), IdleTimeout()

    timer: asyncio.TimerHandle

    def check() -> None:
        nonlocal timer
        left = seconds if own.since is None else own.since + seconds - time.monotonic()
        if left > 0:
            timer = loop.call_later(left, check)
        else:
            deadline.reschedule(loop.time())

    async with asyncio.timeout(None) as deadline:
        timer = loop.call_later(seconds, check)
        try:
            yield own
        finally:
            timer.cancel()
