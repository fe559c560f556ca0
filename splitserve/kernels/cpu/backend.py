"""The kernel interface on the C library: float32 activations, bf16 or float32 weights."""

import contextlib
import mmap
from collections.abc import Iterable
from ctypes import addressof, byref
from dataclasses import astuple
from functools import cache as memoize

import torch
from torch import Tensor

from splitserve.kernels.cpu import library
from splitserve.kernels.gate import Gate
from splitserve.kernels.interface import Pages

_HUGE_PAGE = 2 << 20
_TYPE_CODES = {torch.float32: 0, torch.bfloat16: 1}


def allocate(size: int) -> Tensor:
    """Bytes on huge pages where the system offers them: weights stream faster from those."""
    if size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=torch.uint8)
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    memory = torch.frombuffer(region, dtype=torch.uint8)
    start = -memory.data_ptr() % _HUGE_PAGE
    with contextlib.suppress(OSError):
        region.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return memory[start : start + size]


class PackedWeight:
    """Owns the memory that its C structure points to."""

    def __init__(self, matrix: library.Matrix, size: int) -> None:
        self.memory = allocate(size)
        matrix.data = self.memory.data_ptr()
        self.matrix = matrix
        self.address = addressof(matrix)
        self.outputs: int = matrix.outputs


class CpuKernels:
    activation_dtype = torch.float32

    def __init__(self, instruction_set: str, dtype: torch.dtype, threads: int) -> None:
        self.name = f"native {instruction_set}"
        self._dtype = dtype
        self._c = library.load(instruction_set)
        self._c.set_threads(threads)

    def pack(
        self, matrices: Iterable[Tensor], groups: int = 1, gated: bool = False
    ) -> PackedWeight:
        weight = None
        for group, matrix in zip(range(groups), matrices, strict=True):
            if weight is None:
                # Widening bf16 is exact, so it stays narrow even for float32 results.
                dtype = torch.bfloat16 if matrix.dtype == torch.bfloat16 else self._dtype
                outputs, inputs = len(matrix) // (2 if gated else 1), matrix.shape[1]
                header = library.Matrix(None, _TYPE_CODES[dtype], gated, groups, outputs, inputs)
                weight = PackedWeight(header, self._c.packed_bytes(byref(header)))
            plain = matrix.to(dtype).contiguous()
            self._c.pack(weight.address, group, plain.data_ptr())
        assert weight is not None
        return weight

    def linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        rows = x.shape[0]
        y = torch.empty(rows, weight.outputs)
        self._c.linear(weight.address, _strided(x), x.stride(0), 0, rows, y.data_ptr())
        return y

    def linear_per_head(self, x: Tensor, weight: PackedWeight) -> Tensor:
        rows, heads, _ = x.shape
        y = torch.empty(rows, heads, weight.outputs)
        self._c.linear(weight.address, _strided(x), x.stride(0), x.stride(1), rows, y.data_ptr())
        return y

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, addend: Tensor | None = None
    ) -> Tensor:
        rows, width = x.shape
        y = torch.empty(rows, width)
        added = None if addend is None else _dense(addend)
        self._c.rms_norm(
            _strided(x), x.stride(0), added, _dense(weight), rows, width, eps, y.data_ptr()
        )
        return y

    def rope_and_cache(
        self,
        q: Tensor,
        kv: Tensor,
        norm_weight: Tensor,
        eps: float,
        turns: Tensor,
        cache: Tensor,
        slots: Tensor,
    ) -> None:
        self._c.rope_and_cache(
            byref(_cache(cache)), _heads(q), q.stride(0), *q.shape, _strided(kv), kv.stride(0),
            _dense(norm_weight), norm_weight.shape[0], eps, _dense(turns),
            _dense(slots, torch.int64),
        )  # fmt: skip

    def absorbed_attention(
        self, q_latent: Tensor, q_rope: Tensor, cache: Tensor, pages: Pages, scale: float
    ) -> Tensor:
        out = torch.empty_like(q_latent)
        self._c.absorbed_attention(
            byref(_cache(cache)), byref(_pages(pages)), _dense(q_latent), _strided(q_rope),
            q_rope.stride(0), q_rope.stride(1), *q_latent.shape, scale, out.data_ptr(),
        )  # fmt: skip
        return out

    def expanded_attention(
        self,
        q: Tensor,
        key_up: PackedWeight,
        value_up: PackedWeight,
        cache: Tensor,
        pages: Pages,
        scale: float,
    ) -> Tensor:
        out = torch.empty(q.shape[0], q.shape[1], value_up.outputs)
        self._c.expanded_attention(
            byref(_cache(cache)), byref(_pages(pages)), pages.block_tables.shape[0],
            key_up.address, value_up.address, _heads(q), q.stride(0), scale, out.data_ptr(),
        )  # fmt: skip
        return out

    def route(
        self, x: Tensor, weight: PackedWeight, bias: Tensor, gate: Gate
    ) -> tuple[Tensor, Tensor]:
        tokens = x.shape[0]
        chosen = torch.empty(tokens, gate.top_k, dtype=torch.int32)
        weights = torch.empty(tokens, gate.top_k)
        self._c.route(
            byref(_gate(gate)), weight.address, _dense(bias), _dense(x), tokens,
            chosen.data_ptr(), weights.data_ptr(),
        )  # fmt: skip
        return chosen, weights

    def add_experts(
        self,
        out: Tensor,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        gate_up: PackedWeight,
        down: PackedWeight,
    ) -> None:
        self._c.add_experts(
            gate_up.address, down.address, _dense(x), *chosen.shape,
            _dense(chosen, torch.int32), _dense(weights), _dense(out),
        )  # fmt: skip

    def checksums(self, pool: Tensor, blocks: Tensor) -> Tensor:
        sums = torch.empty_like(blocks)
        self._c.checksums(
            _dense(pool, torch.uint8), pool.shape[1] // 4, _dense(blocks, torch.int64),
            len(blocks), sums.data_ptr(),
        )  # fmt: skip
        return sums


# C trusts the addresses that it is given, so each is taken through a check of its layout.


def _dense(x: Tensor, dtype: torch.dtype = torch.float32) -> int:
    assert x.dtype is dtype and x.is_contiguous()
    return x.data_ptr()


def _strided(x: Tensor) -> int:
    assert x.dtype is torch.float32 and x.stride(-1) == 1
    return x.data_ptr()


def _heads(q: Tensor) -> int:
    assert q.shape[1] == 1 or q.stride(1) == q.shape[2]
    return _strided(q)


def _cache(cache: Tensor) -> library.Cache:
    _, block_size, width = cache.shape
    return library.Cache(
        cache.data_ptr(), _TYPE_CODES[cache.dtype], cache.stride(0), block_size, width
    )


def _pages(pages: Pages) -> library.Pages:
    tensors = pages.block_tables, pages.sequence_of, pages.positions, pages.query_starts
    return library.Pages(*(_dense(t, torch.int32) for t in tensors), pages.block_tables.shape[1])


@memoize
def _gate(gate: Gate) -> library.Gate:
    return library.Gate(*astuple(gate))
