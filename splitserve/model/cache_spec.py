"""What a model caches. The pool, the hand-off and the planner read this and know no model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

DType = Literal["bfloat16", "float32"]
CacheDType = DType | Literal["fp8"]
ELEMENT_BYTES: dict[DType, int] = {"bfloat16": 2, "float32": 4}

_ALIGNMENT = 8


@dataclass(frozen=True)
class CacheGroup:
    """One kind of entry, kept for every token of the listed layers."""

    name: str
    layers: range
    dtype: CacheDType
    entry_bytes: int  # with any scales, which therefore travel with the blocks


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

    @cached_property
    def parts(self) -> list[CachePart]:
        """In layer order, so that a pipeline stage holds one contiguous piece of each block."""
        parts, offset = [], 0
        for layer in sorted({layer for group in self.groups for layer in group.layers}):
            for group in self.groups:
                if layer in group.layers:
                    parts.append(
                        CachePart(group, layer, offset, self.block_size * group.entry_bytes)
                    )
                    offset += parts[-1].size + -parts[-1].size % _ALIGNMENT
        return parts

    def piece(self, layers: range) -> range:
        """The bytes of a block that belong to these layers."""
        held = [part for part in self.parts if part.layer in layers]
        return range(held[0].offset, held[-1].offset + held[-1].size + -held[-1].size % _ALIGNMENT)

    @property
    def token_bytes(self) -> int:
        return sum(part.group.entry_bytes for part in self.parts)
