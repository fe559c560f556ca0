"""Copies the blocks of a replica's cache to one tier, in the background.

The saver holds no block, so no step or request ever waits for it. It checks afterwards that a block
was not evicted during its copy, and drops whatever is evicted before its turn.
"""

import asyncio
from collections import deque
from functools import partial
from itertools import takewhile
from typing import NoReturn

from splitserve.kvcache.block_pool import Location
from splitserve.kvcache.manager import CacheManager, Prefix
from splitserve.kvcache.spec import FULL, CacheSpec
from splitserve.kvcache.tiers.tier import Rows, Run, Tier
from splitserve.kvtransfer.endpoint import BlockMemory, TransferStats
from splitserve.kvtransfer.transport import TransferError

# When more prefixes than this wait, the oldest are dropped.
_MOST_WAITING = 4096


class Saver:
    def __init__(
        self,
        tier: Tier,
        spec: CacheSpec,
        cache: CacheManager,
        memory: BlockMemory,
        stats: TransferStats,
    ) -> None:
        self.is_idle = asyncio.Event()
        self.is_idle.set()
        self._tier = tier
        self._spec = spec
        self._cache = cache
        self._memory = memory
        self._stats = stats
        self._waiting: deque[Prefix] = deque(maxlen=_MOST_WAITING)
        self._has_work = asyncio.Event()

    def add(self, prefix: Prefix) -> None:
        self._waiting.append(prefix)
        self.is_idle.clear()
        self._has_work.set()

    async def run(self) -> NoReturn:
        while True:
            await self._has_work.wait()
            while self._waiting:
                await self._save(self._waiting.popleft())
                # A prefix that the tier has already is saved without any wait.
                await asyncio.sleep(0)
            self._has_work.clear()
            self.is_idle.set()
            # This has the counters reported, which may have moved though the tier has not.
            self._tier.on_changes({})

    async def _save(self, prefix: Prefix) -> None:
        runs = self._runs_of(prefix)
        # The first touch keeps the prefix's head from being evicted for its own tail.
        for run in runs:
            self._tier.touch(run)
        for run in runs:
            if not await self._save_missing(run):
                break
        for run in runs:
            self._tier.touch(run)

    def _runs_of(self, prefix: Prefix) -> list[Run]:
        whole = Run(FULL, 0, prefix.hashes)
        kept = whole.head(self._tier.longest_prefix(FULL))
        if not prefix.is_reuse_point or kept.end < whole.end:
            return [kept]
        windows = [
            whole.after(max(0, whole.end - group.reach_blocks))._replace(group=group.name)
            for group in self._spec.sliding
        ]
        return [whole, *windows]

    async def _save_missing(self, run: Run) -> bool:
        """Returns whether the tier has all of the run now. Blocks after a gap are of no use."""
        is_held = partial(self._tier.holds, run.group)
        while True:
            run = run.after(len(list(takewhile(is_held, run.hashes))))
            if not run.hashes:
                return True
            missing, locations = self._next_missing(run)
            copy_out = partial(self._copy_out, missing, locations)
            saved = await self._tier.write(missing, copy_out) if locations else 0
            self._stats.saved_blocks += saved
            if not saved:
                self._stats.unsaved_blocks += len(run.hashes)
                return False
            run = run.after(saved)

    def _next_missing(self, run: Run) -> tuple[Run, list[Location]]:
        """The leading blocks that the cache has and the tier lacks, up to one write's worth."""
        locations = []
        for block_hash in run.hashes[: self._tier.longest_run(run.group)]:
            location = self._cache.locate(run.group, block_hash)
            if location is None or self._tier.holds(run.group, block_hash):
                break
            locations.append(location)
        return run.head(len(locations)), locations

    async def _copy_out(self, run: Run, locations: list[Location], rows: Rows) -> list[int]:
        blocks = [location.block for location in locations[: len(rows)]]
        try:
            checksums = await self._memory.copy_out(run.group, blocks, rows)
        except TransferError:
            return []
        for index, (block_hash, location) in enumerate(zip(run.hashes, locations, strict=True)):
            if self._cache.locate(run.group, block_hash) != location:
                return checksums[:index]
        return checksums
