"""Brings blocks from one tier into a replica's cache, and checks them there."""

import time
from functools import partial
from itertools import takewhile

from splitserve.kvcache.blocks import BlockTable
from splitserve.kvcache.sliding_window import resumable_blocks
from splitserve.kvcache.spec import FULL, CacheSpec
from splitserve.kvcache.tiers.tier import Run, Tier
from splitserve.kvtransfer.endpoint import BlockMemory, TransferStats
from splitserve.kvtransfer.quarantine import WriteGuard
from splitserve.kvtransfer.speed import ReadSpeed


class Loader:
    def __init__(
        self,
        tier: Tier,
        spec: CacheSpec,
        memory: BlockMemory,
        guard: WriteGuard,
        stats: TransferStats,
    ) -> None:
        self.name = tier.name
        self.speed = ReadSpeed()
        self._tier = tier
        self._spec = spec
        self._memory = memory
        self._guard = guard
        self._stats = stats

    def held_prefix(self, hashes: list[bytes]) -> list[bytes]:
        """The leading blocks that the tier has, up to the last point where it has the windows."""
        held = list(takewhile(partial(self._tier.holds, FULL), hashes))
        previous = None
        while len(held) != previous:
            previous = len(held)
            for group in self._spec.sliding:
                is_held = partial(self._tier.holds, group.name)
                held = held[: resumable_blocks(held, group.reach_blocks, is_held)]
        return held

    async def load(self, hashes: list[bytes], tables: dict[str, BlockTable]) -> int:
        """Fills these blocks, and returns how many of the sequence's leading tokens are valid.

        It raises TransferError if a rank fails or hangs.
        """
        began_at = time.monotonic()
        # Without the whole of each window, no part of the rest can be used.
        for group in self._spec.sliding:
            table = tables[group.name]
            if await self._load_group(group.name, hashes, table) < table.end:
                return 0
        end = await self._load_group(FULL, hashes, tables[FULL])
        if loaded := end - tables[FULL].first:
            self.speed.note(loaded * self._spec.block_size, time.monotonic() - began_at)
        return end * self._spec.block_size

    async def _load_group(self, group: str, hashes: list[bytes], table: BlockTable) -> int:
        """Returns the number of the first block that it could not load."""
        while table.blocks:
            part = table.before(table.first + self._tier.longest_run(group))
            run = Run(group, part.first, hashes[part.first : part.end])
            table = table.since(part.first + await self._load_run(run, part.blocks))
            if table.first < part.end:
                break
        return table.first

    async def _load_run(self, run: Run, blocks: list[int]) -> int:
        """Returns how many of the leading blocks arrived intact."""
        async with self._tier.reading(run) as stored:
            blocks = blocks[: len(stored.rows)]
            if not blocks:
                return 0
            copy = self._memory.copy_in(run.group, blocks, stored.rows)
            copies = await self._guard.finish(run.group, blocks, copy)
        for index, expected in enumerate(stored.checksums):
            if any(checksums[index] != expected for checksums in copies):
                self._stats.checksum_failures += 1
                self._tier.reject(run.after(index))
                return index
        return len(blocks)
