"""What a model caches. The pool and the hand-off read this and know no model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

DType = Literal["bfloat16", "float32"]
ELEMENT_BYTES: dict[DType, int] = {"bfloat16": 2, "float32": 4}

_ALIGNMENT = 8


@dataclass(frozen=True)
class CacheGroup:
    """One kind of entry, kept for every token of the listed layers."""

    name: str
    layers: range
    width: int
    dtype: DType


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

    def parts(self) -> Iterator[CachePart]:
        """In layer order, so that any run of layers is one contiguous piece of a block."""
        offset = 0
        for layer in sorted({layer for group in self.groups for layer in group.layers}):
            for group in self.groups:
                if layer in group.layers:
                    size = self.block_size * group.width * ELEMENT_BYTES[group.dtype]
                    yield CachePart(group, layer, offset, size)
                    offset += size + -size % _ALIGNMENT

    @property
    def block_bytes(self) -> int:
        return sum(part.size + -part.size % _ALIGNMENT for part in self.parts())
