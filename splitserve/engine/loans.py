"""Holds cached prefixes for other workers to read.

A loan computes nothing, so it passes the scheduler by and never waits. Two workers that pull from
each other therefore cannot deadlock.
"""

import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from splitserve.kvcache.blocks import BlockTable
from splitserve.kvcache.manager import Allocation, CacheManager, PrefixMatch

# This writes to the given blocks of each group, and returns how many leading tokens are now valid.
Fill = Callable[[dict[str, BlockTable]], Awaitable[int]]


class Loans:
    def __init__(self, cache: CacheManager, on_release: Callable[[], None]) -> None:
        self._cache = cache
        self._on_release = on_release
        self._open = 0
        self._last_ended_at = -math.inf

    @property
    def last_open_at(self) -> float:
        """The latest time, by `time.monotonic`, at which a loan was open."""
        return time.monotonic() if self._open else self._last_ended_at

    def cached_blocks(self, hashes: list[bytes]) -> int:
        return len(self._cache.match(hashes).blocks)

    @contextmanager
    def lending(self, hashes: list[bytes]) -> Iterator[Allocation | None]:
        """Pins the longest cached prefix. It gives None if no sliding window is to spare."""
        match = self._cache.match(hashes)
        with self._holding(match, match.tokens) as allocation:
            yield allocation

    async def bring_in(self, hashes: list[bytes], fill: Fill) -> None:
        """Has `fill` add a prefix to the cache, if there is room for it now."""
        tokens = len(hashes) * self._cache.block_size
        with self._holding(self._cache.match(hashes), tokens) as allocation:
            if allocation is None:
                return
            hit_tokens = allocation.published * self._cache.block_size
            valid_tokens = await fill(self._cache.prepare_fill(allocation, tokens))
            if valid_tokens > hit_tokens and self._cache.can_resume(allocation, valid_tokens):
                self._cache.commit(allocation, hashes, valid_tokens)

    @contextmanager
    def _holding(self, match: PrefixMatch, tokens: int) -> Iterator[Allocation | None]:
        if not self._cache.can_reserve(match, tokens):
            yield None
            return
        allocation = self._cache.reserve(match, tokens, tokens)
        self._open += 1
        try:
            yield allocation
        finally:
            self._open -= 1
            self._last_ended_at = time.monotonic()
            self._cache.release(allocation)
            self._on_release()
