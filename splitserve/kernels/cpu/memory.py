"""Memory on huge pages, where the system offers them: weights and caches are read faster."""

import contextlib
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_REGION_BYTES = 16 * _HUGE_PAGE
_LINE = 64


def allocate(size: int) -> Tensor:
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    memory = torch.frombuffer(region, dtype=torch.uint8)
    start = -memory.data_ptr() % _HUGE_PAGE
    with contextlib.suppress(OSError, AttributeError):
        region.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return memory[start : start + size]


class Arena:
    """Lets small matrices share huge pages. What is never handed out is never touched."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > _REGION_BYTES // 2:
            return allocate(size)
        if size > len(self._rest):
            self._rest = allocate(_REGION_BYTES)
        taken, self._rest = self._rest[:size], self._rest[size + -size % _LINE :]
        return taken
