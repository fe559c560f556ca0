"""What every tier offers. A tier has whole blocks, with all their layers, so any layout can use it.

A tier is never trusted. It keeps the checksum that each block had in the worker's cache, and
whoever loads the block compares that with what has arrived there.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

# Blocks are copied about this many bytes at a time.
RUN_BYTES = 32 << 20

Bytes = NDArray[np.uint8]
# Each row has the bytes of one block.
Rows = Sequence[Bytes]
# This copies blocks into the rows, and returns the checksums of the leading ones that are good.
CopyOut = Callable[[Rows], Awaitable[list[int]]]
# This gets the hashes that were stored (true) and evicted (false) since its last call.
ChangeListener = Callable[[dict[bytes, bool]], None]


class Run(NamedTuple):
    """Consecutive blocks of one sequence in one cache group, from its block number `first` on."""

    group: str
    first: int
    hashes: list[bytes]

    @property
    def end(self) -> int:
        return self.first + len(self.hashes)

    def head(self, count: int) -> "Run":
        return self._replace(hashes=self.hashes[:count])

    def after(self, count: int) -> "Run":
        return Run(self.group, self.first + count, self.hashes[count:])


class Stored(NamedTuple):
    rows: Rows
    checksums: list[int]


class Tier(Protocol):
    """All calls are made on the event loop, and none of them blocks it."""

    name: str
    on_changes: ChangeListener

    def holds(self, group: str, block_hash: bytes) -> bool: ...

    def reported_hashes(self) -> list[bytes]:
        """What routers are told of. `on_changes` hears of every change to it."""

    def longest_prefix(self, group: str) -> int:
        """The most blocks of one sequence that are worth writing. More would evict its head."""

    def longest_run(self, group: str) -> int:
        """The most blocks in one read or write."""

    def touch(self, run: Run) -> None:
        """Marks blocks as just used. Of those, the last will be evicted first."""

    async def write(self, run: Run, copy_out: CopyOut) -> int:
        """Returns how many of the run's leading blocks were stored."""

    def reading(self, run: Run) -> AbstractAsyncContextManager[Stored]:
        """Gives as many of the run's leading blocks as can be read."""

    def reject(self, run: Run) -> None:
        """Drops the run's first block, which failed its check, so that it is a miss only once."""

    async def clear(self) -> None:
        """Drops every block, or raises TierError."""

    async def run(self) -> None:
        """Does the tier's upkeep until it is cancelled."""


class TierError(Exception):
    """A tier could not do what an operator asked for."""
