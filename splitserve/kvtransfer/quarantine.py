"""Caps the quarantine. UCX cannot cancel a read, so only a restart takes its blocks back."""

import asyncio
import time
from typing import NoReturn

from splitserve.config import Timeouts
from splitserve.errors import UserError
from splitserve.kvcache.manager import CacheManager

# The cap is high because one frozen lender may hold blocks of every decode worker at once.
_MOST_STUCK_SHARE = 0.5


async def enforce_quarantine_cap(cache: CacheManager, timeouts: Timeouts) -> NoReturn:
    """Raises UserError once stuck reads have held too much of a pool for too long."""
    last_under_cap = time.monotonic()
    while True:
        await asyncio.sleep(timeouts.stuck_read)
        share = cache.stuck_share
        if share <= _MOST_STUCK_SHARE:
            last_under_cap = time.monotonic()
        elif time.monotonic() - last_under_cap > timeouts.full_quarantine:
            raise UserError(
                f"The decode worker stopped: reads from a frozen or cut-off worker have held "
                f"{share:.0%} of its KV cache for {timeouts.full_quarantine:g} s, and only a "
                "restart frees those blocks."
            )
