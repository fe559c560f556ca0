"""Each Triton kernel at DeepSeek-R1's shapes, with what it must read and compute."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from splitserve.engine.step import Chunk
from splitserve.executor.batches import make_attention_metadata
from splitserve.kernels.formats.fp8 import FP8_BLOCK
from splitserve.kernels.formats.fp8_matrix import FP8, Fp8Matrix, encode_entries
from splitserve.kernels.formats.matrix import Matrix
from splitserve.kernels.gate import Gate
from splitserve.kernels.gpu.kernels import TritonKernels
from splitserve.kernels.interface import AttentionMetadata, Kernels
from splitserve.kernels.sizes import ceil_div
from splitserve.kvcache.blocks import blocks_for

_BLOCK = 16
_GATE = Gate(256, 8, 8, 4, 2, "sigmoid", True, 2.5)

Call = Callable[[], Tensor]


@dataclass(frozen=True)
class Case:
    name: str
    bind: Callable[[Kernels[Any]], Call]  # packs the weights for a backend
    moved_bytes: int
    operations: int = 0
    is_fp8: bool = False
    goal: float | None = None  # as a share of the roofline


class R1Cases:
    """`shrink` divides the sizes, so that the interpreter can rehearse the same code."""

    def __init__(self, kernels: TritonKernels, shrink: int = 1) -> None:
        self._dtype, self._device, self._shrink = kernels.activation_dtype, kernels.device, shrink
        self._hidden, self._latent, self._inner = 7168 // shrink, 512 // shrink, 2048 // shrink

    def __iter__(self) -> Iterator[Case]:
        for heads, is_fp8 in [(16, False), (16, True), (128, False)]:
            yield self._decode(heads, is_fp8)
        for queries, context in [(2048, 2048), (1024, 16384)]:
            yield self._prefill(queries, context)
        for tokens in (16, 256, 1024):
            yield self._linear("FP8 q_a and kv_a", tokens, 2112, 7168, gated=False)
            yield self._linear("FP8 gate and up", tokens, 2304, 7168, gated=True)
        for is_fp8 in (False, True):
            for tokens in (16, 256, 1024):
                yield self._experts(tokens, is_fp8)
        yield from self._rows()

    def _less(self, size: int) -> int:
        return max(2, size // self._shrink)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self._device).to(self._dtype)

    def _matrices(self, groups: int, rows: int, inputs: int, is_fp8: bool) -> list[Matrix]:
        if not is_fp8:
            return [self._random(rows, inputs) / inputs**0.5 for _ in range(groups)]
        blocks, spans = ceil_div(rows, FP8_BLOCK), ceil_div(inputs, FP8_BLOCK)
        return [
            Fp8Matrix.cut(
                self._random(rows, inputs).to(FP8),
                (0.5 + torch.rand(blocks, spans)) / inputs**0.5,
                range(rows),
                range(inputs),
            )
            for _ in range(groups)
        ]

    def _paged(
        self, count: int, queries: int, context: int, is_fp8: bool
    ) -> tuple[Tensor, AttentionMetadata]:
        tables = torch.randperm(count * blocks_for(context, _BLOCK)).view(count, -1)
        entries = self._random(tables.numel() * _BLOCK, self._latent + 64)
        if is_fp8:
            entries = encode_entries(entries[:, : self._latent], entries[:, self._latent :])
        chunks = [Chunk([0] * queries, context - queries, row, None) for row in tables.tolist()]
        return entries.unflatten(0, (-1, _BLOCK)), make_attention_metadata(chunks, self._device)

    def _decode(self, heads: int, is_fp8: bool) -> Case:
        streams, context, latent = self._less(64), self._less(4096), self._latent
        cache, metadata = self._paged(streams, 1, context, is_fp8)
        q = self._random(streams, heads, latent), self._random(streams, heads, 64)
        return Case(
            f"MLA decode, {heads} heads, {streams} x {context}{', FP8 cache' * is_fp8}",
            lambda kernels: lambda: kernels.absorbed_attention(*q, cache, metadata, 0.06),
            cache.nbytes,
            2 * streams * heads * context * (2 * latent + 64),
            goal=0.8 if heads == 16 else None,  # with all heads, arithmetic is the limit
        )

    def _prefill(self, queries: int, context: int) -> Case:
        queries, context, heads = self._less(queries), self._less(context), self._less(16)
        cache, metadata = self._paged(1, queries, context, False)
        q = self._random(queries, heads, 192)
        matrices = [self._matrices(heads, 128, self._latent, True) for _ in "kv"]

        def bind(kernels: Kernels[Any]) -> Call:
            keys, values = (kernels.pack(group, heads) for group in matrices)
            return lambda: kernels.expanded_attention(q, keys, values, cache, metadata, 0.06)

        work = queries * (context - queries // 2) * 320 + context * self._latent * 256
        name = f"Prefill attention, {queries} of {context}"
        return Case(name, bind, cache.nbytes + q.nbytes, 2 * heads * work)

    def _linear(self, name: str, tokens: int, outputs: int, inputs: int, gated: bool) -> Case:
        rows, x = (
            self._less(outputs) * (1 + gated),
            self._random(self._less(tokens), self._less(inputs)),
        )
        matrix = self._matrices(1, rows, x.shape[1], True)

        def bind(kernels: Kernels[Any]) -> Call:
            weight = kernels.pack(matrix, gated=gated)
            return lambda: kernels.linear(x, weight)

        return Case(f"{name}, {len(x)} tokens", bind, rows * x.shape[1], 2 * rows * x.numel(), True)

    def _experts(self, tokens: int, is_fp8: bool) -> Case:
        """One rank's 32 of the 256 experts."""
        tokens, held, hidden, inner = self._less(tokens), self._less(32), self._hidden, self._inner
        chosen = torch.rand(tokens, 8 * held).topk(8).indices.int().to(self._device)
        chosen[chosen >= held] = -1
        x, shares = self._random(tokens, hidden), torch.rand(tokens, 8, device=self._device)
        ups = self._matrices(held, 2 * inner, hidden, is_fp8)
        downs = self._matrices(held, hidden, inner, is_fp8)

        def bind(kernels: Kernels[Any]) -> Call:
            gate_up, down = kernels.pack(ups, held, gated=True), kernels.pack(downs, held)

            def call() -> Tensor:
                kernels.add_experts(out := torch.zeros_like(x), x, chosen, shares, gate_up, down)
                return out

            return call

        used, size = chosen[chosen >= 0], 3 * hidden * inner
        return Case(
            f"MoE, {'FP8' if is_fp8 else '16-bit'}, {tokens} tokens",
            bind,
            len(used.unique()) * size * (1 if is_fp8 else self._dtype.itemsize),
            2 * len(used) * size,
            is_fp8,
            goal=0.7,
        )

    def _rows(self) -> Iterator[Case]:
        tokens, hidden, latent = self._less(1024), self._hidden, self._latent
        x, addend, ones = (
            self._random(tokens, hidden),
            self._random(tokens, hidden),
            self._random(hidden).float(),
        )
        yield Case(
            f"Residual norm, {tokens} tokens",
            lambda kernels: lambda: kernels.rms_norm(x.clone(), ones, 1e-6, addend),
            6 * x.nbytes,
        )
        gate, bias = self._matrices(1, 256, hidden, False), self._random(256).float() / 10

        def route(kernels: Kernels[Any]) -> Call:
            weight = kernels.pack(gate)
            return lambda: kernels.route(x[: self._less(64)], weight, bias, _GATE)[1].sort().values

        yield Case(f"Gate, {self._less(64)} tokens", route, gate[0].nbytes)
        cache, _ = self._paged(1, 1, tokens, False)
        q, kv = self._random(tokens, 16, 192), self._random(tokens, latent + 64)
        cos_sin, slots = (
            self._random(tokens, 32, 2).float(),
            torch.arange(tokens, device=self._device),
        )

        def store(kernels: Kernels[Any]) -> Call:
            own = torch.zeros_like(cache)

            def call() -> Tensor:
                kernels.rope_and_cache(q.clone(), kv, ones[:latent], 1e-6, cos_sin, own, slots)
                return own

            return call

        yield Case(f"RoPE and cache write, {tokens} tokens", store, 2 * (q.nbytes + kv.nbytes))
        pool = self._random(self._less(64), self._less(70272) * 8).view(torch.uint8)
        blocks = slots[: len(pool)]
        yield Case(
            f"Checksums, {len(pool)} blocks",
            lambda kernels: lambda: kernels.checksums(pool, blocks, 0),
            pool.nbytes,
        )


def relative_error(ours: Tensor, expected: Tensor) -> float:
    if not ours.is_floating_point():
        return float(not torch.equal(ours, expected))
    return float((ours.float() - expected.float()).norm() / expected.float().norm())
