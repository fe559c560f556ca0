"""Keeps work that grows with a request or an answer off the event loop.

A thread helps only while it lets go of the GIL, which one call of a JSON or protobuf parser does
not. The limits in limits.py keep each such call short.
"""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

# Below this size, a thread costs more than parsing or copying does.
INLINE_BYTES = 64 << 10

_LARGE_BYTES = 1 << 20
# Every busy thread makes the event loop wait longer for the GIL, so there are few. Large requests
# take turns, so that they neither keep others from a thread nor all take their memory at once.
_ORDINARY_WORK = ThreadPoolExecutor(3, thread_name_prefix="request")
_LARGE_WORK = ThreadPoolExecutor(2, thread_name_prefix="large-request")


async def offload(size: int, work: Callable[[], Result]) -> Result:
    """Does some work on `size` bytes: at once if they are few, and otherwise on a thread."""
    if size < INLINE_BYTES:
        return work()
    return await on_thread(size, work)


async def on_thread(size: int, work: Callable[[], Result]) -> Result:
    pool = _LARGE_WORK if size >= _LARGE_BYTES else _ORDINARY_WORK
    context = contextvars.copy_context()
    return await asyncio.get_running_loop().run_in_executor(pool, context.run, work)
