"""The pool of a sliding-window cache group. It handles only integers.

A sequence holds the blocks that its next token can reach, and lets the others go as it advances.
They are hashed like its other blocks, and a prefix is a hit only while the window at its end is
cached too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from splitserve.config import EngineConfig
from splitserve.kvcache.block_pool import BlockPool
from splitserve.kvcache.blocks import BlockTable, blocks_for
from splitserve.kvcache.spec import CacheGroup

# An unaligned window straddles one more block than it fills, and the next token may start another.
_STRADDLED_BLOCKS = 2


@dataclass(frozen=True)
class WindowBudget:
    """How many blocks of a sliding-window group the running sequences can need."""

    # A token reads this many blocks before its own.
    reach: int
    # A sequence may be left with this many more after its drafts are rejected.
    for_drafts: int
    # All the tokens that can be in flight take this many.
    for_steps: int

    @classmethod
    def of(cls, group: CacheGroup, config: EngineConfig, pipeline_stages: int) -> Self:
        # Overlap scheduling keeps two steps in flight even without a pipeline.
        steps_in_flight = max(2, pipeline_stages)
        return cls(
            reach=group.reach_blocks,
            for_drafts=blocks_for(config.speculative_tokens, group.block_size),
            for_steps=steps_in_flight * blocks_for(config.step_tokens, group.block_size),
        )

    def blocks(self, sequences: int) -> int:
        return sequences * (self.reach + _STRADDLED_BLOCKS + self.for_drafts) + self.for_steps


def resumable_blocks(hashes: list[bytes], reach: int, is_held: Callable[[bytes], bool]) -> int:
    """The length of the longest prefix of these blocks whose last `reach` are all held."""
    end = len(hashes)
    for index in reversed(range(end)):
        if index < end - reach:
            break
        if not is_held(hashes[index]):
            end = index
    return end


class SlidingWindow:
    """Sequences are admitted only while all of them could grow, so `cover` never fails.

    Tables are replaced and never changed, because a step in flight may be reading the old one.
    """

    def __init__(self, pool: BlockPool, budget: WindowBudget) -> None:
        self.pool = pool
        self._budget = budget
        self._reach = budget.reach

    def has_room_for(self, sequences: int) -> bool:
        usable = self.pool.total - self.pool.counts().quarantined
        return self._budget.blocks(sequences) <= usable

    def resumable_blocks(self, hashes: list[bytes]) -> int:
        """The length of the longest prefix of these blocks whose window is cached."""
        return resumable_blocks(hashes, self._reach, self.pool.__contains__)

    def first_reached(self, block: int) -> int:
        """The earliest block of a sequence that a token in its block number `block` reads."""
        return max(0, block - self._reach)

    def open(self, hit: list[bytes]) -> BlockTable:
        """Holds those blocks of a prefix hit that the token after it can reach."""
        first = self.first_reached(len(hit))
        blocks = self.pool.match(hit[first:])
        self.pool.hold(blocks)
        return BlockTable(first, blocks)

    def cover(self, table: BlockTable, end: int) -> BlockTable:
        """Extends a table up to the sequence's block number `end`."""
        if end <= table.end:
            return table
        return BlockTable(table.first, table.blocks + self.pool.allocate(end - table.end))

    def publish(self, table: BlockTable, hashes: list[bytes], indices: range) -> None:
        for index in range(max(table.first, indices.start), indices.stop):
            self.pool.publish(table.blocks[index - table.first], hashes[index])

    def slide(
        self, table: BlockTable, next_block: int, reuse_points: tuple[int, ...]
    ) -> BlockTable:
        """Releases the blocks that a token in `next_block` cannot reach."""
        kept = table.since(self.first_reached(next_block))
        passed = table.blocks[: kept.first - table.first]
        for index, block in enumerate(passed, table.first):
            # Blocks far from any reuse point are evicted first. Otherwise one long prompt would
            # push out the windows at the ends of all other prefixes.
            is_wanted = any(point - self._reach <= index < point for point in reuse_points)
            self.pool.release([block], evict_first=not is_wanted)
        return kept
