"""The host tier: a second, larger pool of blocks in one replica's host memory."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from splitserve.errors import UserError
from splitserve.kvcache.block_pool import BlockPool
from splitserve.kvcache.places import HOST
from splitserve.kvcache.spec import FULL, CacheSpec
from splitserve.kvcache.tiers.tier import RUN_BYTES, Bytes, ChangeListener, CopyOut, Run, Stored

log = logging.getLogger(__name__)


class _Shelf:
    """The blocks of one cache group."""

    def __init__(self, memory: Bytes) -> None:
        self.rows = memory
        self.pool = BlockPool(len(memory))
        self.checksums = [0] * len(memory)


class HostTier:
    name = HOST

    def __init__(self, spec: CacheSpec, size: int, allocate: Callable[[int], Bytes]) -> None:
        """The cache's groups get equal shares of `size` bytes."""
        self.on_changes: ChangeListener = lambda changes: None
        self._shelves: dict[str, _Shelf] = {}
        self._has_warned = False
        share = size // len(spec.groups)
        for name, group in spec.groups.items():
            count = share // group.block_bytes
            if not count:
                raise UserError(
                    f"--host-cache gives each replica {size:,} bytes, which is too little for a "
                    f"block of {group.block_bytes:,}. Raise it, or leave it out."
                )
            self._shelves[name] = _Shelf(allocate(count * group.block_bytes).reshape(count, -1))

    def holds(self, group: str, block_hash: bytes) -> bool:
        return block_hash in self._shelves[group].pool

    def reported_hashes(self) -> list[bytes]:
        return self._shelves[FULL].pool.hashes()

    def longest_prefix(self, group: str) -> int:
        return self._shelves[group].pool.total

    def longest_run(self, group: str) -> int:
        return max(1, RUN_BYTES // self._shelves[group].rows[0].nbytes)

    def touch(self, run: Run) -> None:
        pool = self._shelves[run.group].pool
        blocks = pool.match(run.hashes)
        pool.hold(blocks)
        pool.release(blocks)

    async def write(self, run: Run, copy_out: CopyOut) -> int:
        shelf = self._shelves[run.group]
        blocks = shelf.pool.allocate(min(len(run.hashes), shelf.pool.available))
        try:
            checksums = await copy_out([shelf.rows[block] for block in blocks]) if blocks else []
            for block, block_hash, checksum in zip(blocks, run.hashes, checksums, strict=False):
                shelf.checksums[block] = checksum
                shelf.pool.publish(block, block_hash)
            return len(checksums)
        finally:
            shelf.pool.release(blocks)
            self._report()

    @asynccontextmanager
    async def reading(self, run: Run) -> AsyncIterator[Stored]:
        shelf = self._shelves[run.group]
        blocks = shelf.pool.match(run.hashes)
        shelf.pool.hold(blocks)
        try:
            rows = [shelf.rows[block] for block in blocks]
            yield Stored(rows, [shelf.checksums[block] for block in blocks])
        finally:
            shelf.pool.release(blocks)

    def reject(self, run: Run) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("The host cache drops a block that failed its checksum.")
        self._shelves[run.group].pool.unpublish(run.hashes[0])
        self._report()

    async def clear(self) -> None:
        for shelf in self._shelves.values():
            shelf.pool.unpublish_all()
        self._report()

    async def run(self) -> None:
        """Only this replica changes the tier, so there is nothing to keep up with."""
        await asyncio.Event().wait()

    def _report(self) -> None:
        self.on_changes(self._shelves[FULL].pool.take_changes())
