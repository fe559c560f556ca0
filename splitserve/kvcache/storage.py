"""The paged cache's memory on one rank."""

import torch
from torch import Tensor

from splitserve.kernels.cpu.memory import allocate
from splitserve.kvcache.spec import CacheSpec

_VIEWED_AS = {"bfloat16": torch.bfloat16, "float32": torch.float32, "fp8": torch.uint8}


class KvCache:
    """Kernels read only entries that were written. Checksums cover whole blocks, though, so the
    rest must be the same on all tensor-parallel ranks, and starts as zeros."""

    def __init__(
        self,
        spec: CacheSpec,
        layers: range,
        blocks: int,
        device: torch.device | None = None,
        window_blocks: int | None = None,
    ) -> None:
        self.spec, self.layers = spec, layers
        specs = [(spec, blocks)]
        if spec.window:
            specs.append((spec.window, window_blocks or blocks))
        sizes = [count * len(own.piece(layers)) for own, count in specs]
        if device is None or device.type == "cpu":  # pages that take no memory until they are used
            self.region = allocate(sum(sizes))
        else:
            self.region = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        # The blocks of all tokens, then any of the window: [blocks, bytes] each.
        self.pools: list[Tensor] = []
        self._views: dict[tuple[str, int], Tensor] = {}
        for (own, count), memory in zip(specs, self.region.split(sizes), strict=True):
            self.pools.append(memory.view(count, -1))
            for part in (part for part in own.parts if part.layer in layers):
                entries = self.pools[-1].narrow(1, part.offset - own.piece(layers).start, part.size)
                entries = entries.unflatten(1, (-1, part.group.entry_bytes))
                self._views[part.group.name, part.layer] = entries.view(
                    _VIEWED_AS[part.group.dtype]
                )
        self.memory = self.pools[0]

    def entries(self, group: str, layer: int) -> Tensor:  # [blocks, entries in each, width]
        return self._views[group, layer]

    def piece(self, is_window: bool, layers: range) -> range:
        spec = self.spec.window if is_window else self.spec
        assert spec
        return spec.piece(layers)
