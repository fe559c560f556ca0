"""Lets a worker finish its requests before it leaves."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

from splitserve.config import Timeouts
from splitserve.engine.engine import Engine

_POLL_SECONDS = 0.05
_REQUEST_POLL_SECONDS = 0.25


class Drain(Protocol):
    """A worker drains as a whole, so this is shared among its replicas."""

    @property
    def is_requested(self) -> bool: ...

    def request(self) -> None: ...

    async def finish(self) -> None:
        """Says that this replica is idle, and waits until the whole worker may leave."""


class LoneDrain:
    """The drain of a worker that is one process, and so has nobody to wait for."""

    is_requested = False

    def request(self) -> None:
        self.is_requested = True

    async def finish(self) -> None:
        pass


async def drain_when_asked(
    drain: Drain, engine: Engine, timeouts: Timeouts, on_begin: Callable[[], None]
) -> None:
    """Waits for a drain and then for the engine's requests.

    Routers send nothing new to a draining worker, and move any request that outlasts the drain.
    """
    while not drain.is_requested:
        await asyncio.sleep(_REQUEST_POLL_SECONDS)
    on_begin()
    last_busy = time.monotonic()
    deadline = last_busy + timeouts.drain
    while time.monotonic() < min(deadline, last_busy + timeouts.drain_notice):
        stats = engine.stats()
        if stats.running or stats.waiting:
            last_busy = time.monotonic()
        await asyncio.sleep(_POLL_SECONDS)
    await drain.finish()
