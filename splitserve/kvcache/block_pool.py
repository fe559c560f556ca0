"""Which blocks of one cache group are free, held or kept for reuse. It handles only integers."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class PoolCounts:
    """A pool's blocks by state. The last four fields add up to the first."""

    total: int
    free: int
    cached: int
    in_use: int
    quarantined: int


class Location(NamedTuple):
    """Where a hash is cached. While this stays the same, the block has not been written to."""

    block: int
    evictions: int


class BlockPool:
    """Reference-counted blocks, with least-recently-used eviction of those that nobody holds."""

    def __init__(self, total: int) -> None:
        self.total = total
        # Free blocks are a stack, so that few of the pool's pages are ever touched.
        self._free = list(reversed(range(total)))
        self._holders = [0] * total
        self._evictions = [0] * total
        # These blocks have a hash but no holder. The next to be evicted comes first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._quarantined: set[int] = set()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] = {}

    @property
    def available(self) -> int:
        """The number of blocks that `allocate` could give."""
        return len(self._free) + len(self._evictable)

    def available_beside(self, blocks: list[int]) -> int:
        """What `available` would be once these cached blocks were held."""
        return self.available - len(self._evictable.keys() & blocks)

    def held_once(self, blocks: Iterable[int]) -> int:
        """How many of these blocks one release would make available."""
        return sum(1 for block in blocks if self._holders[block] == 1)

    def counts(self) -> PoolCounts:
        quarantined = len(self._quarantined)
        return PoolCounts(
            total=self.total,
            free=len(self._free),
            cached=len(self._evictable),
            in_use=self.total - self.available - quarantined,
            quarantined=quarantined,
        )

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._block_of

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix. They may be evicted until they are held."""
        blocks = []
        for block_hash in hashes:
            block = self._block_of.get(block_hash)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def locate(self, block_hash: bytes) -> Location | None:
        block = self._block_of.get(block_hash)
        return None if block is None else Location(block, self._evictions[block])

    def hold(self, blocks: list[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
            self._holders[block] += 1

    def allocate(self, count: int) -> list[int]:
        assert count <= self.available
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self.hold(blocks)
        return blocks

    def release(self, blocks: list[int], evict_first: bool = False) -> None:
        # The last block is released first, so that a prefix outlives the blocks that extend it.
        for block in reversed(blocks):
            assert self._holders[block] > 0
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._hash_of:
                self._evictable[block] = None
                self._evictable.move_to_end(block, last=not evict_first)
            else:
                self._free.append(block)

    def publish(self, block: int, block_hash: bytes) -> None:
        """Offers a full block for reuse, unless another has the same contents."""
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash
            self._note_change(block_hash, is_stored=True)

    def unpublish(self, block_hash: bytes) -> None:
        """Takes a block out of the prefix cache. Whoever holds it keeps it."""
        block = self._block_of.get(block_hash)
        if block is None:
            return
        self._forget(block)
        if block in self._evictable:
            del self._evictable[block]
            self._free.append(block)

    def unpublish_all(self) -> None:
        for block_hash in self.hashes():
            self.unpublish(block_hash)

    def quarantine(self, blocks: list[int]) -> None:
        """Keeps blocks from reuse while an abandoned transfer may still write to them."""
        self.hold(blocks)
        self._quarantined.update(blocks)

    def lift_quarantine(self, blocks: list[int]) -> None:
        self._quarantined.difference_update(blocks)
        self.release(blocks)

    def hashes(self) -> list[bytes]:
        return list(self._block_of)

    def take_changes(self) -> dict[bytes, bool]:
        """The hashes that were stored (true) and evicted (false) since the last call."""
        changes = self._changes
        self._changes = {}
        return changes

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        self._forget(block)
        return block

    def _forget(self, block: int) -> None:
        block_hash = self._hash_of.pop(block)
        del self._block_of[block_hash]
        self._evictions[block] += 1
        self._note_change(block_hash, is_stored=False)

    def _note_change(self, block_hash: bytes, is_stored: bool) -> None:
        # Opposite changes cancel, which bounds the record however long nobody takes it.
        if block_hash in self._changes:
            del self._changes[block_hash]
        else:
            self._changes[block_hash] = is_stored
