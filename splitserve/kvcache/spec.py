"""What a model caches. The pool, the hand-off and the planner read this and know no model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from splitserve.kernels.formats import ceil_div

DType = Literal["bfloat16", "float32"]
CacheDType = DType | Literal["fp8"]
ELEMENT_BYTES: dict[DType, int] = {"bfloat16": 2, "float32": 4}

_ALIGNMENT = 16


@dataclass(frozen=True)
class CacheGroup:
    """One kind of entry, kept for the listed layers."""

    name: str
    layers: Sequence[int]
    dtype: CacheDType
    entry_bytes: int  # with any scales, which therefore travel with the blocks
    tokens_per_entry: int = 1


@dataclass(frozen=True)
class CachePart:
    """One group's entries for one layer, within a block."""

    group: CacheGroup
    layer: int
    offset: int
    size: int


@dataclass(frozen=True)
class CacheSpec:
    groups: tuple[CacheGroup, ...]
    block_size: int
    layer_count: int
    # Entries that matter only for `reach` tokens. They have blocks of their own, reused sooner.
    window: "CacheSpec | None" = None
    reach: int = 0
    lookahead: int = 0  # tokens after a block on which its entries depend

    @property
    def reach_blocks(self) -> int:
        """Those before its own in which a token may read."""
        return ceil_div(max(0, self.reach - 1), self.block_size)

    @property
    def parts(self) -> list[CachePart]:
        return self._layout[0]

    def piece(self, layers: range) -> range:
        """The bytes of a block that belong to these layers."""
        starts = self._layout[1]
        return range(starts[layers.start], starts[layers.stop])

    @property
    def block_bytes(self) -> int:
        return len(self.piece(range(self.layer_count)))

    @property
    def token_bytes(self) -> int:
        return sum(part.size for part in self.parts) // self.block_size

    @cached_property
    def _layout(self) -> tuple[list[CachePart], list[int]]:
        """In layer order, so that a pipeline stage holds one contiguous piece of each block."""
        parts, starts = [], [0]
        for layer in range(self.layer_count):
            offset = starts[-1]
            for group in self.groups:
                if layer in group.layers:
                    size = ceil_div(self.block_size, group.tokens_per_entry) * group.entry_bytes
                    parts.append(CachePart(group, layer, offset, size))
                    offset += size + -size % _ALIGNMENT
            starts.append(max(offset, starts[-1] + _ALIGNMENT))  # so that no piece is empty
        return parts, starts
