"""The paged cache's memory."""

import torch
from torch import Tensor

from splitserve.model.cache_spec import CacheSpec


class KvCache:
    """Never cleared: kernels read only entries that were written."""

    def __init__(self, spec: CacheSpec, blocks: int) -> None:
        self.spec = spec
        self.memory = torch.empty(blocks, spec.block_bytes, dtype=torch.uint8)
        self._views = {
            (part.group.name, part.layer): self.memory[:, part.offset : part.offset + part.size]
            .view(getattr(torch, part.group.dtype))
            .unflatten(1, (spec.block_size, part.group.width))
            for part in spec.parts()
        }

    def entries(self, group: str, layer: int) -> Tensor:  # [blocks, block size, width]
        view: Tensor = self._views[group, layer]
        return view
