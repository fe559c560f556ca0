"""The one owner of a replica's cache blocks, in all groups. It handles only integers.

A sequence's blocks go through four calls:

1. `match` finds the longest cached prefix of its tokens.
2. `reserve` holds that prefix and allocates blocks for the rest. `grow` adds more as it decodes.
3. `commit` records that its first tokens have valid entries, and offers their blocks for reuse.
   It does not matter whether a step computed them or a transfer filled them.
4. `release` gives the blocks back. Committed ones stay cached until they are evicted.

Along the way, `on_worth_saving` hears of the prefixes that the slower tiers should copy.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from splitserve.config import EngineConfig
from splitserve.kvcache.block_pool import BlockPool, Location, PoolCounts
from splitserve.kvcache.blocks import BlockHashes, BlockTable, blocks_for
from splitserve.kvcache.sliding_window import SlidingWindow, WindowBudget
from splitserve.kvcache.spec import FULL, CacheSpec

# A growing sequence is saved after this many blocks, or after an eighth of its length if that is
# more, since each save walks all of its blocks.
_BLOCKS_BETWEEN_SAVES = 64
_SAVES_IN_A_LENGTH = 8


class Prefix(NamedTuple):
    """The leading blocks of a sequence."""

    hashes: list[bytes]
    # A later prompt may well go on from its end, and would need the sliding windows there.
    is_reuse_point: bool


@dataclass(frozen=True)
class PrefixMatch:
    """A prefix that every group has cached. It is good only until the next allocation."""

    hashes: list[bytes]
    blocks: list[int]
    tokens: int
    # The full group alone had this many blocks. A sliding window may have cut the match shorter.
    full_group_blocks: int


@dataclass(eq=False)
class Allocation:
    """The blocks that one sequence holds.

    `blocks` and `windows` are replaced and never changed, because a step may be reading them.
    """

    # The full group's blocks, from the sequence's first token on.
    blocks: list[int]
    # The tables of the sliding-window groups, by name.
    windows: Mapping[str, BlockTable]
    # This many leading blocks have been offered to the prefix cache.
    published: int
    # Later prompts may well share this many blocks, so the windows there are worth keeping.
    reuse_points: tuple[int, ...]
    # These begin with the hashes of the published blocks.
    hashes: list[bytes]
    # This many leading blocks have been offered to the tiers, or were a hit.
    saved: int

    def tables(self) -> dict[str, BlockTable]:
        """The table of every group, the full one first."""
        return {FULL: BlockTable(0, self.blocks), **self.windows}

    def tables_between(self, first: int, end: int) -> dict[str, BlockTable]:
        """The parts of those tables from the sequence's block number `first` up to `end`."""
        return {name: table.since(first).before(end) for name, table in self.tables().items()}


@dataclass(eq=False)
class Quarantine:
    """Blocks that an abandoned transfer may still write to."""

    group: str
    blocks: list[int]
    # The transfer has gone on for so long that these blocks are not worth waiting for.
    is_stuck: bool = False


class CacheManager:
    def __init__(
        self,
        block_size: int,
        pool: BlockPool,
        windows: Mapping[str, SlidingWindow] | None = None,
        hash_lookahead: int = 0,
    ) -> None:
        self.block_size = block_size
        self.on_worth_saving: Callable[[Prefix], None] | None = None
        self._pool = pool
        self._windows = windows or {}
        self._pools = {FULL: pool} | {name: window.pool for name, window in self._windows.items()}
        self._hash_lookahead = hash_lookahead
        self._allocations: set[Allocation] = set()
        self._quarantines: set[Quarantine] = set()

    @classmethod
    def of(
        cls,
        spec: CacheSpec,
        blocks: Mapping[str, int],
        config: EngineConfig,
        pipeline_stages: int = 1,
    ) -> Self:
        """A manager with `blocks[name]` blocks for each of the spec's groups."""
        windows = {
            group.name: SlidingWindow(
                BlockPool(blocks[group.name]), WindowBudget.of(group, config, pipeline_stages)
            )
            for group in spec.sliding
        }
        return cls(spec.block_size, BlockPool(blocks[FULL]), windows, spec.hash_lookahead)

    def new_hashes(self, salt: str) -> BlockHashes:
        return BlockHashes(self.block_size, salt, self._hash_lookahead)

    def match(self, hashes: list[bytes]) -> PrefixMatch:
        blocks = self._pool.match(hashes)
        # Cutting the match for one window moves its end, where another must be cached too.
        length = len(blocks)
        previous = None
        while length != previous:
            previous = length
            for window in self._windows.values():
                length = window.resumable_blocks(hashes[:length])
        return PrefixMatch(hashes[:length], blocks[:length], length * self.block_size, len(blocks))

    def is_cached(self, block_hash: bytes) -> bool:
        return block_hash in self._pool

    def locate(self, group: str, block_hash: bytes) -> Location | None:
        return self._pools[group].locate(block_hash)

    def can_reserve(
        self, match: PrefixMatch, tokens: int, spare_blocks: int = 0, leaving: int = 0
    ) -> bool:
        """Whether a sequence fits with `spare_blocks` left over, once `leaving` others are gone."""
        sequences = len(self._allocations) + 1 - leaving
        if not all(window.has_room_for(sequences) for window in self._windows.values()):
            return False
        needed = blocks_for(tokens, self.block_size) - len(match.blocks)
        return needed + spare_blocks <= self._pool.available_beside(match.blocks)

    def reserve(self, match: PrefixMatch, tokens: int, input_tokens: int) -> Allocation:
        """Gives a sequence blocks for `tokens` tokens, beginning with those of its prefix hit.

        A repeat of the sequence could find `input_tokens` of them cached.
        """
        self._pool.hold(match.blocks)
        hit_blocks = len(match.blocks)
        new_blocks = self._pool.allocate(blocks_for(tokens, self.block_size) - hit_blocks)
        allocation = Allocation(
            blocks=match.blocks + new_blocks,
            windows={name: window.open(match.hashes) for name, window in self._windows.items()},
            published=hit_blocks,
            reuse_points=(hit_blocks, match.full_group_blocks, input_tokens // self.block_size),
            hashes=match.hashes,
            saved=hit_blocks,
        )
        self._allocations.add(allocation)
        return allocation

    def prepare_fill(self, allocation: Allocation, tokens: int) -> dict[str, BlockTable]:
        """Moves the sliding windows to where a fill of the first `tokens` tokens will end.

        Returns the blocks that the fill must write, by group.
        """
        self._slide(allocation, tokens // self.block_size)
        self.cover(allocation, tokens)
        return allocation.tables_between(allocation.published, blocks_for(tokens, self.block_size))

    def grow(self, allocation: Allocation, tokens: int, spare_blocks: int = 0) -> int:
        """Adds blocks toward `tokens` tokens, as far as it can while leaving `spare_blocks`.

        Returns the number of tokens that the allocation has room for now.
        """
        lacking = blocks_for(tokens, self.block_size) - len(allocation.blocks)
        if lacking > 0:
            count = min(lacking, self._pool.available - spare_blocks)
            if count > 0:
                allocation.blocks = allocation.blocks + self._pool.allocate(count)
        return len(allocation.blocks) * self.block_size

    def grow_fully(self, allocation: Allocation, tokens: int) -> bool:
        """Adds all the blocks that `tokens` tokens lack, or none. Returns whether they fit now."""
        lacking = blocks_for(tokens, self.block_size) - len(allocation.blocks)
        return lacking <= self._pool.available and self.grow(allocation, tokens) >= tokens

    def blocks_after(self, allocation: Allocation, tokens: int) -> int:
        """The number of blocks that `shrink` would give back."""
        return len(allocation.blocks) - blocks_for(tokens, self.block_size)

    def shrink(self, allocation: Allocation, tokens: int) -> None:
        """Gives back the blocks after the first `tokens` tokens, which must be unwritten."""
        kept = blocks_for(tokens, self.block_size)
        self._pool.release(allocation.blocks[kept:])
        allocation.blocks = allocation.blocks[:kept]

    def unshared_blocks(self, allocation: Allocation, match: PrefixMatch) -> int:
        """The blocks that releasing an allocation would free for the sequence with this match."""
        return self._pool.held_once(set(allocation.blocks).difference(match.blocks))

    def cover(self, allocation: Allocation, tokens: int) -> None:
        """Extends the sliding windows, so that the first `tokens` tokens can be written."""
        if allocation.windows:
            end = blocks_for(tokens, self.block_size)
            allocation.windows = {
                name: self._windows[name].cover(table, end)
                for name, table in allocation.windows.items()
            }

    def can_resume(self, allocation: Allocation, tokens: int) -> bool:
        """Whether computing can go on after a fill that ended at `tokens`.

        A fill that ends early is of no use if the sliding windows were placed beyond its end.
        """
        next_block = tokens // self.block_size
        return all(
            table.first <= self._windows[name].first_reached(next_block)
            for name, table in allocation.windows.items()
        )

    def commit(self, allocation: Allocation, hashes: list[bytes], tokens: int) -> None:
        """Records that the first `tokens` tokens have valid entries."""
        next_block = tokens // self.block_size
        finished = range(allocation.published, min(len(hashes), next_block))
        for index in finished:
            self._pool.publish(allocation.blocks[index], hashes[index])
        allocation.published = finished.stop
        allocation.hashes = hashes
        if allocation.windows:
            for name, table in allocation.windows.items():
                self._windows[name].publish(table, hashes, finished)
            self._slide(allocation, next_block)
        if finished and self.on_worth_saving:
            self._save_if_due(allocation, finished)

    def release(self, allocation: Allocation) -> None:
        self._allocations.remove(allocation)
        self._save(allocation, allocation.published, is_reuse_point=True)
        for name, table in allocation.tables().items():
            self._pools[name].release(table.blocks)

    def save_all(self) -> None:
        """Offers the tiers all that the running sequences have so far."""
        for allocation in self._allocations:
            self._save(allocation, allocation.published, is_reuse_point=True)

    def reset(self) -> None:
        """Empties the prefix cache. Running sequences keep their blocks."""
        for pool in self._pools.values():
            pool.unpublish_all()

    def quarantine(self, group: str, blocks: list[int]) -> Quarantine:
        """Keeps blocks from reuse, even after their sequence releases them."""
        self._pools[group].quarantine(blocks)
        quarantine = Quarantine(group, blocks)
        self._quarantines.add(quarantine)
        return quarantine

    def lift(self, quarantine: Quarantine) -> None:
        self._quarantines.remove(quarantine)
        self._pools[quarantine.group].lift_quarantine(quarantine.blocks)

    @property
    def stuck_blocks(self) -> int:
        """The full group's blocks that no sequence should wait for."""
        return self._stuck_blocks_of(FULL)

    @property
    def stuck_share(self) -> float:
        """The largest share of any group's pool that stuck transfers hold."""
        return max(self._stuck_blocks_of(group) / pool.total for group, pool in self._pools.items())

    @property
    def capacity_tokens(self) -> int:
        return self._pool.total * self.block_size

    @property
    def is_exhausted(self) -> bool:
        """Whether no sequence could get another block."""
        return self._pool.available == 0

    def counts(self, group: str = FULL) -> PoolCounts:
        return self._pools[group].counts()

    def cached_hashes(self) -> list[bytes]:
        return self._pool.hashes()

    def take_changes(self) -> dict[bytes, bool]:
        """The hashes that were stored (true) and evicted (false) since the last call."""
        return self._pool.take_changes()

    def _slide(self, allocation: Allocation, next_block: int) -> None:
        allocation.windows = {
            name: self._windows[name].slide(table, next_block, allocation.reuse_points)
            for name, table in allocation.windows.items()
        }

    def _save_if_due(self, allocation: Allocation, finished: range) -> None:
        if allocation.windows:
            for point in sorted(set(allocation.reuse_points)):
                if point - 1 in finished:
                    self._save(allocation, point, is_reuse_point=True)
        interval = max(_BLOCKS_BETWEEN_SAVES, allocation.published // _SAVES_IN_A_LENGTH)
        if allocation.published - allocation.saved >= interval:
            self._save(allocation, allocation.published, is_reuse_point=False)

    def _save(self, allocation: Allocation, blocks: int, is_reuse_point: bool) -> None:
        if blocks and self.on_worth_saving:
            allocation.saved = blocks
            self.on_worth_saving(Prefix(allocation.hashes[:blocks], is_reuse_point))

    def _stuck_blocks_of(self, group: str) -> int:
        return sum(
            len(quarantine.blocks)
            for quarantine in self._quarantines
            if quarantine.is_stuck and quarantine.group == group
        )
