"""The kernel interface on the C library: float32 activations, and weights from FP4 to float32."""

import math
from collections.abc import Iterable
from ctypes import addressof, byref, c_int64
from functools import cache as memoize
from typing import get_args

import torch
from torch import Tensor

from splitserve.kernels.cpu import library
from splitserve.kernels.cpu.backend import packed_bytes
from splitserve.kernels.cpu.core_lending import CoreLending
from splitserve.kernels.cpu.runtime import CpuRuntime
from splitserve.kernels.formats.base import WeightFormat
from splitserve.kernels.formats.fp8_matrix import Fp8Matrix
from splitserve.kernels.formats.matrix import Matrix
from splitserve.kernels.formats.plain import PLAIN_FORMATS
from splitserve.kernels.gate import Gate, Scoring
from splitserve.kernels.interface import AttentionMetadata, Compression
from splitserve.kernels.memory import Arena

# These are the C library's codes for the formats of weights and the types of cache entries.
_FORMAT_CODES = {"float32": 0, "bfloat16": 1, "fp8": 2, "fp4": 3}
_CACHE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.uint8: 2}


class PackedWeight:
    """Owns the memory that its C structure points to."""

    def __init__(
        self,
        arena: Arena,
        weight_format: WeightFormat,
        gated: bool,
        groups: int,
        shape: torch.Size,
        limit: float,
    ) -> None:
        rows, inputs = shape
        self.format = weight_format
        self.outputs = rows // 2 if gated else rows
        self.memory = arena.take(groups * packed_bytes(weight_format, rows, inputs))
        self.phases = (c_int64 * groups)()
        self.matrix = library.Matrix(
            data=self.memory.data_ptr(),
            phases=addressof(self.phases),
            type=_FORMAT_CODES[weight_format.name],
            gated=gated,
            groups=groups,
            outputs=self.outputs,
            inputs=inputs,
            limit=limit,
        )
        self.address = addressof(self.matrix)


class CpuKernels:
    activation_dtype = torch.float32
    device = torch.device("cpu")

    def __init__(
        self,
        instruction_set: str,
        dtype: torch.dtype,
        threads: int,
        lending: CoreLending | None = None,
    ) -> None:
        self.name = f"native {instruction_set}"
        self.runtime = CpuRuntime(library.load(instruction_set), threads, lending)
        self._dtype = dtype
        self._arena = Arena()

    def pack(
        self,
        matrices: Iterable[Matrix],
        groups: int = 1,
        gated: bool = False,
        limit: float = math.inf,
    ) -> PackedWeight:
        weight = None
        for group, matrix in zip(range(groups), matrices, strict=True):
            if weight is None:
                weight_format = self._format_for(matrix)
                weight = PackedWeight(
                    self._arena, weight_format, gated, groups, matrix.shape, limit
                )
            self._pack_group(weight, group, matrix)
        assert weight is not None
        return weight

    def _format_for(self, matrix: Matrix) -> WeightFormat:
        if not isinstance(matrix, Tensor):
            return matrix.format
        is_narrow = self.stored_type(matrix) == torch.bfloat16
        return PLAIN_FORMATS["bfloat16" if is_narrow else "float32"]

    def _pack_group(self, weight: PackedWeight, group: int, matrix: Matrix) -> None:
        if weight.format.name in PLAIN_FORMATS:
            values = matrix.to(getattr(torch, weight.format.name)).contiguous()
            scales = torch.empty(0)
        else:
            assert not isinstance(matrix, Tensor) and matrix.format is weight.format
            values = matrix.values.view(torch.uint8).contiguous()
            scales = matrix.scales.contiguous()
            if isinstance(matrix, Fp8Matrix):
                weight.phases[group] = matrix.phase
        self.runtime.library.pack(weight.address, group, values.data_ptr(), scales.data_ptr())

    def stored_type(self, matrix: Matrix) -> torch.dtype:
        """bfloat16 stays narrow even for float32 results, as widening it is exact."""
        is_bfloat16 = isinstance(matrix, Tensor) and matrix.dtype == torch.bfloat16
        return torch.bfloat16 if is_bfloat16 else self._dtype

    def weight_bytes(self, weight: PackedWeight) -> int:
        return weight.memory.nbytes

    def linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        rows = x.shape[0]
        y = torch.empty(rows, weight.outputs)
        self.runtime.library.linear(weight.address, _strided(x), x.stride(0), 0, rows, y.data_ptr())
        return y

    def linear_per_head(self, x: Tensor, weight: PackedWeight) -> Tensor:
        rows, heads, _ = x.shape
        y = torch.empty(rows, heads, weight.outputs)
        self.runtime.library.linear(
            weight.address, _strided(x), x.stride(0), x.stride(1), rows, y.data_ptr()
        )
        return y

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, addend: Tensor | None = None
    ) -> Tensor:
        rows, width = x.shape
        y = torch.empty(rows, width)
        added = None if addend is None else _dense(addend)
        self.runtime.library.rms_norm(
            _strided(x), x.stride(0), added, _dense(weight), rows, width, eps, y.data_ptr()
        )
        return y

    def rope_and_cache(
        self,
        q: Tensor,
        kv: Tensor,
        norm_weight: Tensor,
        eps: float,
        cos_sin: Tensor,
        cache: Tensor,
        slots: Tensor,
    ) -> None:
        layer = _cache(cache, norm_weight.shape[0], 2 * cos_sin.shape[1])
        self.runtime.library.rope_and_cache(
            byref(layer),
            _heads(q),
            q.stride(0),
            *q.shape,
            _strided(kv),
            kv.stride(0),
            _dense(norm_weight),
            norm_weight.shape[0],
            eps,
            _dense(cos_sin),
            _dense(slots, torch.int64),
        )

    def absorbed_attention(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        metadata: AttentionMetadata,
        scale: float,
    ) -> Tensor:
        return self._absorb(
            q_latent, q_rope, cache, (byref(_pages(metadata)), None, 0, None), scale
        )

    def listed_attention(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        slots: Tensor,
        counts: Tensor,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        keys = None, _dense(slots, torch.int32), slots.stride(0), _dense(counts, torch.int32)
        log_mass = torch.empty(q_latent.shape[:2])
        return self._absorb(q_latent, q_rope, cache, keys, scale, log_mass.data_ptr()), log_mass

    def _absorb(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        keys: tuple[object, ...],
        scale: float,
        log_mass: int | None = None,
    ) -> Tensor:
        out = torch.empty_like(q_latent)
        layer = _cache(cache, q_latent.shape[2], q_rope.shape[2])
        self.runtime.library.absorbed_attention(
            byref(layer),
            *keys,
            _dense(q_latent),
            _strided(q_rope),
            q_rope.stride(0),
            q_rope.stride(1),
            *q_latent.shape,
            scale,
            out.data_ptr(),
            log_mass,
        )
        return out

    def grouped_attention(
        self, q: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float
    ) -> Tensor:
        out, groups = torch.empty(q.shape), cache.shape[2]
        self.runtime.library.grouped_attention(
            byref(_cache(cache, cache.shape[3])),
            byref(_pages(metadata)),
            _heads(q),
            q.stride(0),
            len(q),
            groups,
            q.shape[1] // groups,
            scale,
            out.data_ptr(),
        )
        return out

    def select_entries(
        self,
        q: Tensor,
        weights: Tensor,
        cache: Tensor,
        metadata: AttentionMetadata,
        top_k: int,
        ratio: int,
        block_size: int,
    ) -> Tensor:
        chosen = torch.empty(len(q), top_k, dtype=torch.int32)
        self.runtime.library.select_entries(
            byref(_cache(cache, q.shape[2])),
            byref(_pages(metadata)),
            _dense(q),
            _dense(weights),
            *q.shape[:2],
            top_k,
            ratio,
            block_size,
            chosen.data_ptr(),
        )
        return chosen

    def compress(
        self,
        how: Compression,
        raw: Tensor,
        recent: Tensor,
        positions: Tensor,
        cos_sin: Tensor,
        cache: Tensor,
        slots: Tensor,
    ) -> None:
        self.runtime.library.compress(
            byref(_cache(raw, raw.shape[2])),
            _dense(recent, torch.int32),
            recent.stride(0),
            _dense(positions, torch.int32),
            len(positions),
            _dense(how.bias),
            len(how.bias),
            _dense(how.norm_weight),
            how.eps,
            _dense(cos_sin),
            2 * cos_sin.shape[1],
            byref(_cache(cache, cache.shape[2])),
            _dense(slots, torch.int32),
        )

    def sinkhorn(self, squares: Tensor, iterations: int, eps: float) -> None:
        self.runtime.library.sinkhorn(_dense(squares), *squares.shape[:2], iterations, eps)

    def expanded_attention(
        self,
        q: Tensor,
        key_up: PackedWeight,
        value_up: PackedWeight,
        cache: Tensor,
        metadata: AttentionMetadata,
        scale: float,
    ) -> Tensor:
        out = torch.empty(q.shape[0], q.shape[1], value_up.outputs)
        layer = _cache(cache, key_up.matrix.inputs, q.shape[2] - key_up.outputs)
        self.runtime.library.expanded_attention(
            byref(layer),
            byref(_pages(metadata)),
            metadata.block_tables.shape[0],
            key_up.address,
            value_up.address,
            _heads(q),
            q.stride(0),
            scale,
            out.data_ptr(),
        )
        return out

    def route(
        self, x: Tensor, weight: PackedWeight, bias: Tensor, gate: Gate
    ) -> tuple[Tensor, Tensor]:
        tokens = x.shape[0]
        chosen = torch.empty(tokens, gate.top_k, dtype=torch.int32)
        weights = torch.empty(tokens, gate.top_k)
        self.runtime.library.route(
            byref(_gate(gate)),
            weight.address,
            _dense(bias),
            _dense(x),
            tokens,
            chosen.data_ptr(),
            weights.data_ptr(),
        )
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
        self.runtime.library.add_experts(
            gate_up.address,
            down.address,
            _dense(x),
            *chosen.shape,
            _dense(chosen, torch.int32),
            _dense(weights),
            _dense(out),
        )

    def checksums(self, pool: Tensor, blocks: Tensor, first_word: int) -> Tensor:
        sums = torch.empty_like(blocks)
        self.runtime.library.checksums(
            _dense(pool, torch.uint8),
            pool.shape[1] // 4,
            first_word,
            _dense(blocks, torch.int64),
            len(blocks),
            sums.data_ptr(),
        )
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


def _cache(cache: Tensor, latent: int, rope: int = 0) -> library.Cache:
    block_stride, entry_bytes = (cache.stride(i) * cache.itemsize for i in (0, 1))
    return library.Cache(
        cache.data_ptr(),
        _CACHE_CODES[cache.dtype],
        block_stride,
        cache.shape[1],
        entry_bytes,
        latent,
        latent + rope,
    )


def _pages(metadata: AttentionMetadata) -> library.Pages:
    tensors = metadata.block_tables, metadata.sequence_of, metadata.positions, metadata.query_starts
    return library.Pages(*(_dense(t, torch.int32) for t in tensors), metadata.block_tables.shape[1])


@memoize
def _gate(gate: Gate) -> library.Gate:
    return library.Gate(**vars(gate) | {"scoring": get_args(Scoring).index(gate.scoring)})
