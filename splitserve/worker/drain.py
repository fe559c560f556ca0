"""Lets a worker finish or move its requests, and save its cache, before it leaves."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from splitserve.config import Timeouts
from splitserve.engine.engine import Engine
from splitserve.kvtransfer.tiers import Tiers
from splitserve.rpc.lifecycle import run_until_first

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


class Departure:
    """Routers send nothing new to a draining worker, but others may pull from it until it goes."""

    def __init__(self, drain: Drain, engine: Engine, tiers: Tiers, timeouts: Timeouts) -> None:
        self._drain = drain
        self._engine = engine
        self._tiers = tiers
        self._timeouts = timeouts
        self._is_hurried = asyncio.Event()

    def hurry(self) -> None:
        """Leaves as soon as the cache is saved, without waiting for any request."""
        self._drain.request()
        self._is_hurried.set()

    async def run(self, on_begin: Callable[[], None]) -> None:
        """Waits for a drain, and returns when the worker may leave."""
        await run_until_first(self._drain_requests(on_begin), self._is_hurried.wait())
        with suppress(TimeoutError):
            async with asyncio.timeout(self._timeouts.handover):
                await self._tiers.flush()
        await self._drain.finish()

    async def _drain_requests(self, on_begin: Callable[[], None]) -> None:
        while not self._drain.is_requested:
            await asyncio.sleep(_REQUEST_POLL_SECONDS)
        on_begin()
        timeouts = self._timeouts
        await self._until_quiet(self._has_requests, timeouts.drain_notice, timeouts.drain_timeout)
        # Routers move the answers that are left, and their new workers pull their blocks from here.
        if self._engine.dismiss_answers():
            await self._until_quiet(
                self._engine.dismiss_answers, timeouts.handover_quiet, timeouts.handover
            )

    async def _until_quiet(self, is_busy: Callable[[], object], quiet: float, most: float) -> None:
        """Waits up to `most` seconds for `quiet` seconds of not being busy and lending nothing."""
        last_busy = time.monotonic()
        deadline = last_busy + most
        while time.monotonic() < min(deadline, last_busy + quiet):
            await asyncio.sleep(_POLL_SECONDS)
            last_busy = max(last_busy, self._engine.loans.last_open_at)
            if is_busy():
                last_busy = time.monotonic()

    def _has_requests(self) -> bool:
        stats = self._engine.stats()
        return bool(stats.running or stats.waiting)
