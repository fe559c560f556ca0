"""Keeps abandoned transfers from writing to blocks that another sequence has by then.

UCX cannot cancel a read, so such blocks are quarantined until it ends. If it never does, only a
restart takes them back.
"""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any, NoReturn, TypeVar

from splitserve.config import Timeouts
from splitserve.engine.engine import Engine
from splitserve.errors import UserError
from splitserve.kvcache.manager import CacheManager
from splitserve.kvtransfer.transport import TransferError

Result = TypeVar("Result")

# The cap is high because one frozen lender may hold blocks of every decode worker at once.
_MOST_STUCK_SHARE = 0.5


class WriteGuard:
    def __init__(self, engine: Engine, timeouts: Timeouts) -> None:
        self._engine = engine
        self._timeouts = timeouts

    async def finish(
        self,
        group: str,
        blocks: list[int],
        write: Coroutine[Any, Any, Result],
        *reasons_to_leave: asyncio.Future[Any],
    ) -> Result:
        """Waits for a write to these blocks, and quarantines them if it stops waiting early."""
        task = asyncio.create_task(write)
        task.add_done_callback(_ignore_failure)
        try:
            await asyncio.wait(
                [task, *reasons_to_leave],
                timeout=self._timeouts.block_read,
                return_when=asyncio.FIRST_COMPLETED,
            )
        finally:
            if not task.done():
                self._engine.quarantine(group, blocks, task, self._timeouts.stuck_read)
        if not task.done():
            raise TransferError("it stopped answering in the middle of a read")
        return task.result()


def _ignore_failure(write: asyncio.Task[Any]) -> None:
    """Keeps asyncio from logging the failure of a write that its request has abandoned."""
    if not write.cancelled():
        write.exception()


async def enforce_quarantine_cap(cache: CacheManager, role: str, timeouts: Timeouts) -> NoReturn:
    """Raises UserError once stuck reads have held too much of a pool for too long."""
    last_under_cap = time.monotonic()
    while True:
        await asyncio.sleep(timeouts.stuck_read)
        share = cache.stuck_share
        if share <= _MOST_STUCK_SHARE:
            last_under_cap = time.monotonic()
        elif time.monotonic() - last_under_cap > timeouts.full_quarantine:
            raise UserError(
                f"The {role} worker stopped: reads from a frozen or cut-off worker have held "
                f"{share:.0%} of its KV cache for {timeouts.full_quarantine:g} s, and only a "
                "restart frees those blocks."
            )
