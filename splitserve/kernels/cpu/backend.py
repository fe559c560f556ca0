"""The kernel interface on the C library: float32 activations, FP8, bf16 or float32 weights."""

import contextlib
import mmap
from collections.abc import Iterable
from ctypes import addressof, byref, c_int64
from dataclasses import astuple
from functools import cache as memoize

import torch
from torch import Tensor

from splitserve.kernels.cpu import library
from splitserve.kernels.formats import packed_bytes
from splitserve.kernels.fp8 import FP8, Fp8Matrix, Matrix
from splitserve.kernels.gate import Gate
from splitserve.kernels.interface import Pages

_HUGE_PAGE = 2 << 20
_TYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, FP8: 2, torch.uint8: 2}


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

    def __init__(self, dtype: torch.dtype, gated: bool, groups: int, shape: torch.Size) -> None:
        self.outputs, inputs = shape[0] // (1 + gated), shape[1]
        self.dtype = dtype
        self.memory = allocate(groups * packed_bytes(self.outputs, inputs, dtype.itemsize, gated))
        self.phases = (c_int64 * groups)()
        self.matrix = library.Matrix(
            self.memory.data_ptr(), addressof(self.phases), _TYPE_CODES[dtype], gated, groups,
            self.outputs, inputs,
        )  # fmt: skip
        self.address = addressof(self.matrix)


class CpuKernels:
    activation_dtype = torch.float32
    device = torch.device("cpu")

    def __init__(self, instruction_set: str, dtype: torch.dtype, threads: int) -> None:
        self.name = f"native {instruction_set}"
        self._dtype = dtype
        self._c = library.load(instruction_set)
        self._c.set_threads(threads)

    def pack(
        self, matrices: Iterable[Matrix], groups: int = 1, gated: bool = False
    ) -> PackedWeight:
        weight = None
        for group, matrix in zip(range(groups), matrices, strict=True):
            weight = weight or PackedWeight(self.stored_type(matrix), gated, groups, matrix.shape)
            if weight.dtype == FP8:
                assert isinstance(matrix, Fp8Matrix)
                weight.phases[group] = matrix.phase
                plain, scales = matrix.values.view(torch.uint8).contiguous(), _dense(matrix.scales)
            else:
                plain, scales = matrix.to(weight.dtype).contiguous(), None
            self._c.pack(weight.address, group, plain.data_ptr(), scales)
        assert weight is not None
        return weight

    def stored_type(self, matrix: Matrix) -> torch.dtype:
        """Narrow types stay narrow even for float32 results, as widening them is exact."""
        if isinstance(matrix, Fp8Matrix):
            return FP8
        return torch.bfloat16 if matrix.dtype == torch.bfloat16 else self._dtype

    def weight_bytes(self, weight: PackedWeight) -> int:
        return weight.memory.nbytes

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
        layer = _cache(cache, norm_weight.shape[0], 2 * turns.shape[1])
        self._c.rope_and_cache(
            byref(layer), _heads(q), q.stride(0), *q.shape, _strided(kv), kv.stride(0),
            _dense(norm_weight), norm_weight.shape[0], eps, _dense(turns),
            _dense(slots, torch.int64),
        )  # fmt: skip

    def absorbed_attention(
        self, q_latent: Tensor, q_rope: Tensor, cache: Tensor, pages: Pages, scale: float
    ) -> Tensor:
        out = torch.empty_like(q_latent)
        layer = _cache(cache, q_latent.shape[2], q_rope.shape[2])
        self._c.absorbed_attention(
            byref(layer), byref(_pages(pages)), _dense(q_latent), _strided(q_rope),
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
        layer = _cache(cache, key_up.matrix.inputs, q.shape[2] - key_up.outputs)
        self._c.expanded_attention(
            byref(layer), byref(_pages(pages)), pages.block_tables.shape[0],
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

    def checksums(self, pool: Tensor, blocks: Tensor, first_word: int) -> Tensor:
        sums = torch.empty_like(blocks)
        self._c.checksums(
            _dense(pool, torch.uint8), pool.shape[1] // 4, first_word, _dense(blocks, torch.int64),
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


def _cache(cache: Tensor, latent: int, rope: int) -> library.Cache:
    block_stride, entry_bytes = (cache.stride(i) * cache.itemsize for i in (0, 1))
    return library.Cache(
        cache.data_ptr(), _TYPE_CODES[cache.dtype], block_stride, cache.shape[1], entry_bytes,
        latent, latent + rope,
    )  # fmt: skip


def _pages(pages: Pages) -> library.Pages:
    tensors = pages.block_tables, pages.sequence_of, pages.positions, pages.query_starts
    return library.Pages(*(_dense(t, torch.int32) for t in tensors), pages.block_tables.shape[1])


@memoize
def _gate(gate: Gate) -> library.Gate:
    return library.Gate(*astuple(gate))
