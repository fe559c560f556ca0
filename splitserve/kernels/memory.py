"""Host memory on huge pages, from which weights and caches are read faster, and uploads."""

import contextlib
import mmap

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from splitserve.kernels.sizes import ceil_div

_HUGE_PAGE = 2 << 20
_ARENA_REGION_BYTES = 16 * _HUGE_PAGE
_CACHE_LINE = 64


def allocate_huge_pages(size: int) -> Tensor:
    """Returns zeroed bytes, on huge pages where the system offers them."""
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
        if size > _ARENA_REGION_BYTES // 2:
            return allocate_huge_pages(size)
        if size > len(self._rest):
            self._rest = allocate_huge_pages(_ARENA_REGION_BYTES)
        taken = self._rest[:size]
        self._rest = self._rest[ceil_div(size, _CACHE_LINE) * _CACHE_LINE :]
        return taken


def upload(values: ArrayLike, dtype: type[np.number], device: torch.device) -> Tensor:
    """Makes a tensor on a device without waiting for that device."""
    # Going through NumPy is quicker than calling torch.tensor on a list.
    tensor = torch.from_numpy(np.asarray(values, dtype))
    if device.type == "cuda":
        # A copy from memory that is not pinned would wait for the device.
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
