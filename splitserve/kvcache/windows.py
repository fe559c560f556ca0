"""The blocks of cache entries that matter only for a while. It handles integers, never tensors.

A sequence holds those that its next token can reach, and lets the others go as it advances. They
are named like its other blocks, and a prefix is a hit only while the ones at its end are cached.
"""

from typing import NamedTuple

from splitserve.engine.sequence import Sequence, Window
from splitserve.kvcache.block_pool import BlockPool
from splitserve.kvcache.blocks import blocks_for


class WindowNeeds(NamedTuple):
    reach: int  # blocks before its own that a token reads
    for_drafts: int  # blocks that a sequence may keep after wrong guesses
    for_steps: int  # blocks for all the tokens that can be in flight

    def blocks(self, sequences: int) -> int:
        return sequences * (self.reach + 2 + self.for_drafts) + self.for_steps


class Windows:
    """Sequences are admitted only while all could grow, so growing never fails."""

    def __init__(self, pool: BlockPool, needs: WindowNeeds, block_size: int) -> None:
        self.pool = pool
        self._needs = needs
        self._block_size = block_size

    def has_room_for(self, sequences: int) -> bool:
        return self._needs.blocks(sequences) <= self.pool.total - self.pool.counts().quarantined

    def restorable(self, names: list[bytes]) -> int:
        """The most of these leading blocks after which a sequence can go on."""
        end = len(names)
        for index in reversed(range(end)):
            if index < end - self._needs.reach:
                break
            if not self.pool.match(names[index : index + 1]):
                end = index
        return end

    def open(self, sequence: Sequence, hit: list[bytes], matched: int, receives: bool) -> None:
        """`matched` blocks would have been hits if their window had been cached."""
        last = (len(sequence.tokens) - (sequence.sampling is not None)) // self._block_size
        first = max(0, (last if receives else len(hit)) - self._needs.reach)
        sequence.window = Window(first, self.pool.match(hit[first:]))
        sequence.reuse_points = len(hit), matched, last
        self.pool.hold(sequence.window.blocks)
        if receives:
            self.cover(sequence, len(sequence.tokens))

    def cover(self, sequence: Sequence, tokens: int) -> None:
        assert sequence.window
        first, blocks = sequence.window
        if (lacking := blocks_for(tokens, self._block_size) - first - len(blocks)) > 0:
            sequence.window = Window(first, blocks + self.pool.allocate(lacking))

    def advance(self, sequence: Sequence, names: list[bytes], named: range) -> None:
        assert sequence.window
        first, blocks = sequence.window
        for index in range(max(first, named.start), named.stop):
            self.pool.publish(blocks[index - first], names[index])
        reach = self._needs.reach
        passed = max(0, sequence.computed // self._block_size - reach - first)
        for index, block in enumerate(blocks[:passed], first):
            # Or one long prompt would push out the ends of all others.
            is_wanted = any(end - reach <= index < end for end in sequence.reuse_points)
            self.pool.release([block], is_first_to_go=not is_wanted)
        sequence.window = Window(first + passed, blocks[passed:])

    def close(self, sequence: Sequence) -> None:
        assert sequence.window
        self.pool.release(sequence.window.blocks)
        sequence.window = None
