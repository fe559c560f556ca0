"""What a model caches. The pools, the hand-off and the planner read this and know no model.

A model's cache is one or more groups. Each group has its own pool of blocks and its own retention.
Every model has the `FULL` group, which keeps all tokens. DeepSeek-V4 adds the `WINDOW` group, a
sliding window whose blocks are reused once the sequence has moved past them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from splitserve.config import CacheDType
from splitserve.kvcache.blocks import blocks_for

FULL = "full"
WINDOW = "window"

_ALIGNMENT = 16

# These are the ranges of a whole block's bytes that one rank holds, one after another. They are
# equally long and evenly spaced.
Runs = tuple[range, ...]


class HeadShare(NamedTuple):
    """A rank has the share with this `number`, of so many equal `shares` of each layer's heads."""

    number: int = 0
    shares: int = 1


ALL_HEADS = HeadShare()


@dataclass(frozen=True)
class EntrySpec:
    """One kind of cache entry, such as MLA's latent, and the layers that store it."""

    name: str
    layers: Sequence[int]
    dtype: CacheDType
    # This includes any scales, which therefore travel with the blocks.
    entry_bytes: int
    tokens_per_entry: int = 1
    # If this is set, each of so many heads has entries of its own, and ranks divide the heads.
    heads: int | None = None


@dataclass(frozen=True)
class BlockPart:
    """Where one layer's entries of one kind lie within a block."""

    entry: EntrySpec
    layer: int
    offset: int
    # Each head's entries take this many bytes, and the next head's follow after padding.
    size: int

    @property
    def padded_size(self) -> int:
        return self.size + -self.size % _ALIGNMENT


@dataclass(frozen=True)
class CacheGroup:
    """Entries that are kept for equally long, and so share blocks."""

    name: str
    entries: tuple[EntrySpec, ...]
    block_size: int
    layer_count: int
    # A token reads only this many of the latest positions. None means that it reads them all.
    sliding_window: int | None = None

    @property
    def reach_blocks(self) -> int:
        """In a sliding window, how many blocks before its own a token may read."""
        assert self.sliding_window is not None
        return blocks_for(max(0, self.sliding_window - 1), self.block_size)

    @property
    def parts(self) -> list[BlockPart]:
        return self._layout[0]

    @property
    def block_bytes(self) -> int:
        return len(self.piece(range(self.layer_count)))

    def piece(self, layers: range) -> range:
        """The bytes of a block that belong to these layers."""
        layer_starts = self._layout[1]
        return range(layer_starts[layers.start], layer_starts[layers.stop])

    def runs(self, layers: range, heads: HeadShare = ALL_HEADS) -> Runs:
        """The bytes of a block that belong to a share of these layers' heads."""
        whole = self.piece(layers)
        if heads.shares == 1:
            return (whole,)
        # A cache that has heads has one kind of entry, in every layer.
        length = len(whole) // len(layers) // heads.shares
        starts = whole[heads.number * length :: heads.shares * length]
        return tuple(range(start, start + length) for start in starts)

    def held_bytes(self, layers: range, heads: HeadShare) -> int:
        return len(self.piece(layers)) // heads.shares

    @cached_property
    def _layout(self) -> tuple[list[BlockPart], list[int]]:
        """Lays a block out in layer order, so that a pipeline stage holds one piece of it."""
        parts = []
        layer_starts = [0]
        for layer in range(self.layer_count):
            offset = layer_starts[-1]
            for entry in self.entries:
                if layer in entry.layers:
                    size = blocks_for(self.block_size, entry.tokens_per_entry) * entry.entry_bytes
                    parts.append(BlockPart(entry, layer, offset, size))
                    offset += (entry.heads or 1) * parts[-1].padded_size
            # A layer that stores nothing still gets a few bytes, so that no piece is empty.
            layer_starts.append(max(offset, layer_starts[-1] + _ALIGNMENT))
        return parts, layer_starts


@dataclass(frozen=True)
class CacheSpec:
    """All of a model's cache groups."""

    full: CacheGroup
    sliding: tuple[CacheGroup, ...] = ()
    # A block's entries depend on this many tokens after it, so its hash covers them too.
    hash_lookahead: int = 0

    @classmethod
    def of(
        cls,
        entries: Sequence[EntrySpec],
        block_size: int,
        layer_count: int,
        hash_lookahead: int = 0,
    ) -> Self:
        """The cache of a model that keeps every entry."""
        full = CacheGroup(FULL, tuple(entries), block_size, layer_count)
        return cls(full, hash_lookahead=hash_lookahead)

    @cached_property
    def groups(self) -> dict[str, CacheGroup]:
        """The groups by name, in the order in which their pools lie in memory."""
        return {group.name: group for group in (self.full, *self.sliding)}

    @property
    def block_size(self) -> int:
        return self.full.block_size

    @property
    def token_bytes(self) -> int:
        """The bytes that each token of a context takes for as long as it is cached."""
        return self.heads * sum(part.size for part in self.full.parts) // self.block_size

    @property
    def heads(self) -> int:
        """MLA's latent counts as one head, as every rank needs all of it."""
        return max((entry.heads or 1 for entry in self.full.entries), default=1)

    def head_share(self, tp: int, tp_index: int) -> HeadShare:
        """Where there are more ranks than heads, neighbouring ranks hold copies of one head."""
        shares = min(tp, self.heads)
        return HeadShare(tp_index * shares // tp, shares)
