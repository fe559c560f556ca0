"""Which cache blocks are free, held or kept for reuse. It handles integers, never tensors."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class PoolCounts:
    """The last four add up to the first."""

    total: int
    free: int
    cached: int
    in_use: int
    quarantined: int


class BlockPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self._free = list(reversed(range(total)))  # a stack, so that few pages are ever touched
        self._holders = [0] * total
        self._idle: OrderedDict[int, None] = OrderedDict()  # named but not held, oldest first
        self._quarantined: set[int] = set()
        self._block_named: dict[bytes, int] = {}
        self._name_of: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def counts(self) -> PoolCounts:
        quarantined = len(self._quarantined)
        in_use = self.total - self.available - quarantined
        return PoolCounts(self.total, len(self._free), len(self._idle), in_use, quarantined)

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix. They are not held until `hold`."""
        blocks = []
        for name in hashes:
            if (block := self._block_named.get(name)) is None:
                break
            blocks.append(block)
        return blocks

    def available_beside(self, blocks: list[int]) -> int:
        return self.available - sum(block in self._idle for block in blocks)

    def hold(self, blocks: list[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] += 1

    def allocate(self, count: int) -> list[int]:
        assert count <= self.available
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self.hold(blocks)
        return blocks

    def release(self, blocks: list[int], is_first_to_go: bool = False) -> None:
        # Last block first, so that a prefix outlives the blocks that depend on it.
        for block in reversed(blocks):
            assert self._holders[block] > 0
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._name_of:
                self._idle[block] = None
                self._idle.move_to_end(block, last=not is_first_to_go)
            else:
                self._free.append(block)

    def publish(self, block: int, name: bytes) -> None:
        """Offers a full block for reuse, unless another has the same contents."""
        if name not in self._block_named:
            self._block_named[name] = block
            self._name_of[block] = name
            self._note(name, stored=True)

    def quarantine(self, blocks: list[int]) -> None:
        """Keeps blocks from reuse while an abandoned transfer may still write to them."""
        self.hold(blocks)
        self._quarantined.update(blocks)

    def lift_quarantine(self, blocks: list[int]) -> None:
        self._quarantined.difference_update(blocks)
        self.release(blocks)

    def names(self) -> list[bytes]:
        return list(self._block_named)

    def take_changes(self) -> dict[bytes, bool]:
        """The names stored (true) and evicted (false) since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        name = self._name_of.pop(block)
        del self._block_named[name]
        self._note(name, stored=False)
        return block

    def _note(self, name: bytes, stored: bool) -> None:
        # Opposite changes cancel, which bounds the record however long nobody takes it.
        if self._changes.pop(name, None) is None:
            self._changes[name] = stored
