"""The memory of the paged KV cache on one rank."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from splitserve.kvcache.spec import ALL_HEADS, CacheGroup, CacheSpec, HeadShare, Runs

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
        heads: HeadShare = ALL_HEADS,
    ) -> None:
        """`blocks` is the size of each group's pool, or one size for all of them."""
        self.spec = spec
        self.layers = layers
        self.heads = heads
        counts = dict.fromkeys(spec.groups, blocks) if isinstance(blocks, int) else blocks
        sizes = {
            name: counts[name] * group.held_bytes(layers, heads)
            for name, group in spec.groups.items()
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
        """One layer's entries of one kind, as [blocks, entries in a block, width].

        If they have heads, they are [blocks, entries in a block, this rank's heads, width].
        """
        return self._views[name, layer]

    def runs(self, group: str) -> Runs:
        return self.spec.groups[group].runs(self.layers, self.heads)

    def _add_views(self, group: CacheGroup) -> None:
        pool = self.pools[group.name]
        first_byte = group.piece(self.layers).start
        for part in group.parts:
            if part.layer not in self.layers:
                continue
            entry = part.entry
            heads = (entry.heads or 1) // self.heads.shares
            offset = (part.offset - first_byte) // self.heads.shares
            by_head = pool.narrow(1, offset, heads * part.padded_size).unflatten(1, (heads, -1))
            entries = by_head[:, :, : part.size].unflatten(2, (-1, entry.entry_bytes))
            entries = entries.transpose(1, 2) if entry.heads else entries[:, 0]
            self._views[entry.name, part.layer] = entries.view(_VIEWED_AS[entry.dtype])
