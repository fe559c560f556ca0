"""The memory of the paged KV cache on one rank."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from splitserve.kvcache.spec import CacheGroup, CacheSpec

_VIEWED_AS = {"bfloat16": torch.bfloat16, "float32": torch.float32, "fp8": torch.uint8}


class KvCache:
    """One region of bytes, which a transport can register, divided into a pool for each group.

    Kernels read only entries that were written. Checksums cover whole blocks, though, so the rest
    must be the same on all tensor-parallel ranks. `allocate` must therefore return zeros.
    """

    def __init__(
        self,
        spec: CacheSpec,
        layers: range,
        blocks: int | Mapping[str, int],
        allocate: Callable[[int], Tensor],
    ) -> None:
        """`blocks` is the size of each group's pool, or one size for all of them."""
        self.spec = spec
        self.layers = layers
        counts = dict.fromkeys(spec.groups, blocks) if isinstance(blocks, int) else blocks
        sizes = {
            name: counts[name] * len(group.piece(layers)) for name, group in spec.groups.items()
        }
        self.region = allocate(sum(sizes.values()))
        # Each group's pool is [blocks, bytes], and starts at its offset in the region.
        self.pools: dict[str, Tensor] = {}
        self.offsets: dict[str, int] = {}
        self._views: dict[tuple[str, int], Tensor] = {}
        offset = 0
        for name, group in spec.groups.items():
            self.pools[name] = self.region.narrow(0, offset, sizes[name]).view(counts[name], -1)
            self.offsets[name] = offset
            self._add_views(group)
            offset += sizes[name]

    def entries(self, name: str, layer: int) -> Tensor:
        """One layer's entries of one kind, as [blocks, entries in a block, width]."""
        return self._views[name, layer]

    def piece(self, group: str) -> range:
        """The bytes of the group's whole blocks that this rank holds."""
        return self.spec.groups[group].piece(self.layers)

    def _add_views(self, group: CacheGroup) -> None:
        first_byte = group.piece(self.layers).start
        for part in group.parts:
            if part.layer in self.layers:
                entries = self.pools[group.name].narrow(1, part.offset - first_byte, part.size)
                entries = entries.unflatten(1, (-1, part.entry.entry_bytes))
                self._views[part.entry.name, part.layer] = entries.view(
                    _VIEWED_AS[part.entry.dtype]
                )
