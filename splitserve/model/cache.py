"""The paged cache's memory on one rank."""

import mmap

import torch
from torch import Tensor

from splitserve.model.cache_spec import CacheSpec

_VIEWED_AS = {"bfloat16": torch.bfloat16, "float32": torch.float32, "fp8": torch.uint8}


class KvCache:
    """Kernels read only entries that were written. Checksums cover whole blocks, though, so the
    rest must be the same on all tensor-parallel ranks, and starts as zeros."""

    def __init__(
        self, spec: CacheSpec, layers: range, blocks: int, device: torch.device | None = None
    ) -> None:
        self.spec = spec
        self.piece = spec.piece(layers)
        if device is None or device.type == "cpu":  # pages that take no memory until they are used
            pages = mmap.mmap(-1, blocks * len(self.piece), flags=mmap.MAP_PRIVATE)
            self.memory = torch.frombuffer(pages, dtype=torch.uint8).view(blocks, -1)
        else:
            self.memory = torch.zeros(blocks, len(self.piece), dtype=torch.uint8, device=device)
        self._views: dict[tuple[str, int], Tensor] = {
            (part.group.name, part.layer): self.memory.narrow(
                1, part.offset - self.piece.start, part.size
            )
            .view(_VIEWED_AS[part.group.dtype])
            .unflatten(1, (spec.block_size, -1))
            for part in spec.parts
            if part.layer in layers
        }

    def entries(self, group: str, layer: int) -> Tensor:  # [blocks, block size, width]
        return self._views[group, layer]
