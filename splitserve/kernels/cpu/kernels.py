"""The kernel interface on the C library: float32 activations, and weights of 4 to 32 bits.

The C functions take their arguments by position. `library` lists the parameters of each.
"""

import math
from collections.abc import Iterable
from ctypes import byref
from functools import partial

import torch
from torch import Tensor

from splitserve.kernels.activations import Activations, unquantised
from splitserve.kernels.cpu import library
from splitserve.kernels.cpu.arguments import (
    cache_struct,
    dense_address,
    gate_struct,
    heads_address,
    pages_struct,
    strided_address,
)
from splitserve.kernels.cpu.core_lending import CoreLending
from splitserve.kernels.cpu.runtime import CpuRuntime
from splitserve.kernels.cpu.weight import PackedWeight, WeightForm
from splitserve.kernels.cpu.weight_store import WeightStore
from splitserve.kernels.expert_map import Choices, ExpertMap
from splitserve.kernels.formats.base import WeightFormat
from splitserve.kernels.formats.fp8_matrix import Fp8Matrix
from splitserve.kernels.formats.matrix import Matrix
from splitserve.kernels.formats.plain import PLAIN_FORMATS
from splitserve.kernels.gate import Gate
from splitserve.kernels.interface import AttentionMetadata, Compression
from splitserve.kernels.unfused import UnfusedKernels

_WORD_BYTES = 4


class CpuKernels(UnfusedKernels[PackedWeight]):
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
        loaded = library.load(instruction_set)
        form = "compact" if loaded.reads_compact_panels() else "plain"
        self._weights = WeightStore(f"{instruction_set} {form}")
        self.runtime = CpuRuntime(loaded, threads, lending, self._weights)
        self._dtype = dtype
        # For results in bfloat16, some kernels round their inputs to it, or to integers.
        self._is_exact = dtype == torch.float32

    def pack(
        self,
        matrices: Iterable[Matrix],
        groups: int = 1,
        gated: bool = False,
        limit: float = math.inf,
    ) -> PackedWeight:
        make = partial(PackedWeight, gated=gated, limit=limit, is_exact=self._is_exact)
        if stored := self._weights.next_stored():
            return make(*stored)
        weight = None
        for group, matrix in zip(range(groups), matrices, strict=True):
            if weight is None:
                rows, inputs = matrix.shape
                form = WeightForm(self._format_for(matrix).name, groups, rows, inputs)
                weight = self._weights.add(make(form, self._weights.allocate(form.nbytes)))
            self._pack_group(weight, group, matrix)
        assert weight is not None
        return weight

    def _format_for(self, matrix: Matrix) -> WeightFormat:
        """bfloat16 stays narrow even for float32 results, as widening it is exact."""
        if not isinstance(matrix, Tensor):
            return matrix.format
        is_narrow = torch.bfloat16 in (matrix.dtype, self._dtype)
        return PLAIN_FORMATS["bfloat16" if is_narrow else "float32"]

    def _pack_group(self, weight: PackedWeight, group: int, matrix: Matrix) -> None:
        if weight.form.format_name in PLAIN_FORMATS:
            values = matrix.to(getattr(torch, weight.form.format_name)).contiguous()
            scales = torch.empty(0)
        else:
            assert not isinstance(matrix, Tensor) and matrix.format.name == weight.form.format_name
            values = matrix.values.view(torch.uint8).contiguous()
            scales = matrix.scales.contiguous()
            if isinstance(matrix, Fp8Matrix):
                weight.phases[group] = matrix.phase
        self.runtime.library.pack(weight.address, group, values.data_ptr(), scales.data_ptr())

    def weight_bytes(self, weight: PackedWeight) -> int:
        return weight.memory.nbytes

    def look_up(self, weight: PackedWeight, rows: Tensor) -> Tensor:
        y = torch.empty(len(rows), weight.matrix.inputs)
        address = dense_address(rows, torch.int64)
        self.runtime.library.look_up(weight.address, address, len(rows), y.data_ptr())
        return y

    def linear(self, x: Activations, weight: PackedWeight) -> Tensor:
        x = unquantised(x)
        rows = x.shape[0]
        y = torch.empty(rows, weight.outputs)
        group_stride = 0
        self.runtime.library.linear(
            weight.address, strided_address(x), x.stride(0), group_stride, rows, y.data_ptr()
        )
        return y

    def linear_per_head(self, x: Tensor, weight: PackedWeight) -> Tensor:
        rows, heads, _ = x.shape
        y = torch.empty(rows, heads, weight.outputs)
        self.runtime.library.linear(
            weight.address, strided_address(x), x.stride(0), x.stride(1), rows, y.data_ptr()
        )
        return y

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, addend: Tensor | None = None
    ) -> Tensor:
        rows, width = x.shape
        y = torch.empty(rows, width)
        addend_address = None if addend is None else dense_address(addend)
        self.runtime.library.rms_norm(
            strided_address(x),
            x.stride(0),
            addend_address,
            dense_address(weight),
            rows,
            width,
            eps,
            y.data_ptr(),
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
        tokens, heads, head_width = q.shape
        latent = norm_weight.shape[0]
        layer = cache_struct(cache, latent, rope=2 * cos_sin.shape[1])
        self.runtime.library.rope_and_cache(
            byref(layer),
            heads_address(q),
            q.stride(0),
            tokens,
            heads,
            head_width,
            strided_address(kv),
            kv.stride(0),
            dense_address(norm_weight),
            latent,
            eps,
            dense_address(cos_sin),
            dense_address(slots, torch.int64),
        )

    def absorbed_attention(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        metadata: AttentionMetadata,
        scale: float,
    ) -> Tensor:
        return self._absorb(q_latent, q_rope, cache, scale, pages=byref(pages_struct(metadata)))

    def listed_attention(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        slots: Tensor,
        counts: Tensor,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        lse = torch.empty(q_latent.shape[:2])
        out = self._absorb(
            q_latent,
            q_rope,
            cache,
            scale,
            slots=dense_address(slots, torch.int32),
            slot_stride=slots.stride(0),
            counts=dense_address(counts, torch.int32),
            lse=lse.data_ptr(),
        )
        return out, lse

    def _absorb(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        scale: float,
        *,
        pages: object = None,
        slots: int | None = None,
        slot_stride: int = 0,
        counts: int | None = None,
        lse: int | None = None,
    ) -> Tensor:
        """Keys are found through `pages`, or else at the addresses `slots` and `counts`."""
        tokens, heads, latent = q_latent.shape
        out = torch.empty_like(q_latent)
        layer = cache_struct(cache, latent, rope=q_rope.shape[2])
        self.runtime.library.absorbed_attention(
            byref(layer),
            pages,
            slots,
            slot_stride,
            counts,
            dense_address(q_latent),
            strided_address(q_rope),
            q_rope.stride(0),
            q_rope.stride(1),
            tokens,
            heads,
            latent,
            scale,
            self._is_exact,
            out.data_ptr(),
            lse,
        )
        return out

    def grouped_attention(
        self, q: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float
    ) -> Tensor:
        out = torch.empty(q.shape)
        tokens, heads, width = q.shape
        groups = cache.shape[2]
        self.runtime.library.grouped_attention(
            byref(cache_struct(cache, width)),
            cache.stride(2) * cache.itemsize,
            cache.shape[3] * cache.itemsize // 2,
            byref(pages_struct(metadata)),
            heads_address(q),
            q.stride(0),
            tokens,
            groups,
            heads // groups,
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
        tokens, heads, width = q.shape
        chosen = torch.empty(tokens, top_k, dtype=torch.int32)
        self.runtime.library.select_entries(
            byref(cache_struct(cache, width)),
            byref(pages_struct(metadata)),
            dense_address(q),
            dense_address(weights),
            tokens,
            heads,
            top_k,
            ratio,
            block_size,
            chosen.data_ptr(),
        )
        return chosen

    def compress(
        self,
        compression: Compression,
        raw: Tensor,
        recent: Tensor,
        positions: Tensor,
        cos_sin: Tensor,
        cache: Tensor,
        slots: Tensor,
    ) -> None:
        tokens = len(positions)
        ratio = len(compression.bias)
        rope = 2 * cos_sin.shape[1]
        self.runtime.library.compress(
            byref(cache_struct(raw, raw.shape[2])),
            dense_address(recent, torch.int32),
            recent.stride(0),
            dense_address(positions, torch.int32),
            tokens,
            dense_address(compression.bias),
            ratio,
            dense_address(compression.norm_weight),
            compression.eps,
            dense_address(cos_sin),
            rope,
            byref(cache_struct(cache, cache.shape[2])),
            dense_address(slots, torch.int32),
        )

    def sinkhorn(self, squares: Tensor, iterations: int, eps: float) -> None:
        count, side, _ = squares.shape
        self.runtime.library.sinkhorn(dense_address(squares), count, side, iterations, eps)

    def expanded_attention(
        self,
        q: Tensor,
        key_up: PackedWeight,
        value_up: PackedWeight,
        cache: Tensor,
        metadata: AttentionMetadata,
        scale: float,
    ) -> Tensor:
        tokens, heads, head_width = q.shape
        sequences = metadata.block_tables.shape[0]
        out = torch.empty(tokens, heads, value_up.outputs)
        layer = cache_struct(cache, latent=key_up.matrix.inputs, rope=head_width - key_up.outputs)
        self.runtime.library.expanded_attention(
            byref(layer),
            byref(pages_struct(metadata)),
            sequences,
            key_up.address,
            value_up.address,
            heads_address(q),
            q.stride(0),
            scale,
            self._is_exact,
            out.data_ptr(),
        )
        return out

    def route(
        self,
        x: Activations,
        weight: PackedWeight,
        bias: Tensor,
        gate: Gate,
        expert_map: ExpertMap,
        is_padding: Tensor | None,
    ) -> Choices:
        if is_padding is not None or not expert_map.is_all_local:
            return super().route(x, weight, bias, gate, expert_map, is_padding)
        counts = dense_address(expert_map.token_counts, torch.int64)
        return Choices(None, *self.choose_experts(unquantised(x), weight, bias, gate, counts))

    def choose_experts(
        self, x: Tensor, weight: PackedWeight, bias: Tensor, gate: Gate, counts: int | None = None
    ) -> tuple[Tensor, Tensor]:
        tokens = x.shape[0]
        chosen = torch.empty(tokens, gate.top_k, dtype=torch.int32)
        weights = torch.empty(tokens, gate.top_k)
        self.runtime.library.route(
            byref(gate_struct(gate)),
            weight.address,
            dense_address(bias),
            dense_address(x),
            tokens,
            chosen.data_ptr(),
            weights.data_ptr(),
            counts,
        )
        return chosen, weights

    def add_experts(
        self,
        out: Tensor,
        x: Activations,
        chosen: Tensor,
        weights: Tensor,
        gate_up: PackedWeight,
        down: PackedWeight,
        expected_choices: int | None = None,
    ) -> None:
        tokens, top_k = chosen.shape
        self.runtime.library.add_experts(
            gate_up.address,
            down.address,
            dense_address(unquantised(x)),
            tokens,
            top_k,
            dense_address(chosen, torch.int32),
            dense_address(weights),
            dense_address(out),
        )

    def checksums(self, pool: Tensor, blocks: Tensor, first_word: int) -> Tensor:
        sums = torch.empty_like(blocks)
        self.runtime.library.checksums(
            dense_address(pool, torch.uint8),
            pool.shape[1] // _WORD_BYTES,
            first_word,
            dense_address(blocks, torch.int64),
            len(blocks),
            sums.data_ptr(),
        )
        return sums
