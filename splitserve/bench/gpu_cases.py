"""Each Triton kernel at DeepSeek-R1's shapes, with what it must read and compute."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from splitserve.engine.step import Chunk
from splitserve.executor.batches import make_attention_metadata
from splitserve.kernels.expert_map import ExpertMap
from splitserve.kernels.formats.fp8 import FP8_BLOCK
from splitserve.kernels.formats.fp8_matrix import FP8, Fp8Matrix, encode_entries
from splitserve.kernels.formats.matrix import Matrix
from splitserve.kernels.gate import Gate
from splitserve.kernels.gpu.kernels import TritonKernels
from splitserve.kernels.interface import AttentionMetadata, Kernels
from splitserve.kernels.sizes import ceil_div
from splitserve.kvcache.blocks import blocks_for

_BLOCK_SIZE = 16
_SCALE = 0.06
_EPS = 1e-6
# Normal scores with this deviation leave top-p 0.95 about a thousand of R1's tokens.
_SCORE_DEVIATION = 4

# These are R1's sizes, on one of eight ranks.
_VOCABULARY = 129_280
_HIDDEN = 7168
_LATENT = 512
_EXPERT_INNER = 2048
_NOPE = 128
_ROPE = 64
_VALUE = 128
_RANKS = 8
_ALL_HEADS = 128
_RANK_HEADS = _ALL_HEADS // _RANKS
_TOKEN_CACHE_BYTES = 70_272
_GATE = Gate(
    experts=256,
    top_k=8,
    groups=8,
    top_groups=4,
    group_score_terms=2,
    scoring="sigmoid",
    normalize=True,
    scale=2.5,
)

Call = Callable[[], Tensor]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    if not actual.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else 1.0
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


@dataclass(frozen=True)
class Case:
    name: str
    # This packs the weights for a backend, and returns the call to time.
    bind: Callable[[Kernels[Any]], Call]
    moved_bytes: int
    operations: int = 0
    is_fp8: bool = False
    # The kernel should reach this share of the roofline.
    goal: float | None = None
    # This judges the call's result, given the reference's.
    error: Callable[[Tensor, Tensor], float] = relative_error


class R1Cases:
    """`shrink` divides the sizes, so that the interpreter can rehearse the same code."""

    def __init__(self, kernels: TritonKernels, shrink: int = 1) -> None:
        self._dtype = kernels.activation_dtype
        self._device = kernels.device
        self._shrink = shrink
        self._hidden = _HIDDEN // shrink
        self._latent = _LATENT // shrink
        self._inner = _EXPERT_INNER // shrink

    def __iter__(self) -> Iterator[Case]:
        sequences = self._shrunk(64)
        equal = [self._shrunk(4096)] * sequences
        skewed = [self._shrunk(65536)] + [self._shrunk(1024)] * (sequences - 1)
        yield self._decode(_RANK_HEADS, equal, is_fp8=False)
        yield self._decode(_RANK_HEADS, skewed, is_fp8=False)
        yield self._decode(_RANK_HEADS, equal, is_fp8=True)
        yield self._decode(_ALL_HEADS, equal, is_fp8=False)
        yield self._prefill(queries=2048, context=2048)
        yield self._prefill(queries=1024, context=16384)
        for tokens in (16, 256, 1024):
            yield self._linear("FP8 q_a and kv_a", tokens, outputs=2112, gated=False)
            yield self._linear("FP8 gate and up", tokens, outputs=2304, gated=True)
        for is_fp8 in (False, True):
            for tokens in (16, 256, 1024):
                yield self._experts(tokens, is_fp8)
        yield self._norm(tokens=1024)
        yield self._route(tokens=64)
        yield self._rope_and_cache(tokens=1024)
        yield self._sampling(rows=64, top_k=0, top_p=0.95)
        yield self._sampling(rows=64, top_k=50, top_p=0.95)
        yield self._checksums(blocks=64)

    def _shrunk(self, size: int) -> int:
        return max(2, size // self._shrink)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self._device).to(self._dtype)

    def _matrices(self, groups: int, rows: int, inputs: int, is_fp8: bool) -> list[Matrix]:
        if not is_fp8:
            return [self._random(rows, inputs) / inputs**0.5 for _ in range(groups)]
        blocks = (ceil_div(rows, FP8_BLOCK), ceil_div(inputs, FP8_BLOCK))
        return [
            Fp8Matrix.cut(
                values=self._random(rows, inputs).to(FP8),
                block_scales=(0.5 + torch.rand(blocks)) / inputs**0.5,
                rows=range(rows),
                columns=range(inputs),
            )
            for _ in range(groups)
        ]

    def _paged(
        self, contexts: list[int], queries: int, is_fp8: bool = False
    ) -> tuple[Tensor, AttentionMetadata]:
        """A cache in which the blocks of sequences with these lengths are scattered."""
        block_counts = [blocks_for(context, _BLOCK_SIZE) for context in contexts]
        tables = torch.randperm(sum(block_counts)).split(block_counts)
        entries = self._random(sum(block_counts) * _BLOCK_SIZE, self._latent + _ROPE)
        if is_fp8:
            entries = encode_entries(entries[:, : self._latent], entries[:, self._latent :])
        chunks = [
            Chunk([0] * queries, context - queries, table.tolist())
            for context, table in zip(contexts, tables, strict=True)
        ]
        cache = entries.unflatten(0, (-1, _BLOCK_SIZE))
        return cache, make_attention_metadata(chunks, self._device)

    def _decode(self, heads: int, contexts: list[int], is_fp8: bool) -> Case:
        """As for all but a step's first layer, the keys are already shared out when it is timed."""
        sequences = len(contexts)
        cache, metadata = self._paged(contexts, queries=1, is_fp8=is_fp8)
        q_latent = self._random(sequences, heads, self._latent)
        q_rope = self._random(sequences, heads, _ROPE)

        def bind(kernels: Kernels[Any]) -> Call:
            return lambda: kernels.absorbed_attention(q_latent, q_rope, cache, metadata, _SCALE)

        lengths = " + ".join(f"{count} x {length}" for length, count in Counter(contexts).items())
        cache_note = ", FP8 cache" if is_fp8 else ""
        return Case(
            f"MLA decode, {heads} heads, {lengths}{cache_note}",
            bind,
            moved_bytes=cache.nbytes,
            operations=2 * heads * sum(contexts) * (2 * self._latent + _ROPE),
            # With all the heads, the limit is arithmetic and not memory.
            goal=0.8 if heads == _RANK_HEADS else None,
        )

    def _prefill(self, queries: int, context: int) -> Case:
        queries = self._shrunk(queries)
        context = self._shrunk(context)
        heads = self._shrunk(_RANK_HEADS)
        cache, metadata = self._paged([context], queries)
        q = self._random(queries, heads, _NOPE + _ROPE)
        key_matrices = self._matrices(heads, _NOPE, self._latent, is_fp8=True)
        value_matrices = self._matrices(heads, _VALUE, self._latent, is_fp8=True)

        def bind(kernels: Kernels[Any]) -> Call:
            key_up = kernels.pack(key_matrices, heads)
            value_up = kernels.pack(value_matrices, heads)
            return lambda: kernels.expanded_attention(q, key_up, value_up, cache, metadata, _SCALE)

        attending = queries * (context - queries // 2) * (_NOPE + _ROPE + _VALUE)
        expanding = context * self._latent * (_NOPE + _VALUE)
        return Case(
            f"Prefill attention, {queries} of {context}",
            bind,
            moved_bytes=cache.nbytes + q.nbytes,
            operations=2 * heads * (attending + expanding),
        )

    def _linear(self, name: str, tokens: int, outputs: int, gated: bool) -> Case:
        outputs = self._shrunk(outputs)
        rows = 2 * outputs if gated else outputs
        x = self._random(self._shrunk(tokens), self._hidden)
        matrices = self._matrices(1, rows, self._hidden, is_fp8=True)

        def bind(kernels: Kernels[Any]) -> Call:
            weight = kernels.pack(matrices, gated=gated)
            return lambda: kernels.linear(x, weight)

        return Case(
            f"{name}, {len(x)} tokens",
            bind,
            moved_bytes=rows * self._hidden,
            operations=2 * rows * x.numel(),
            is_fp8=True,
        )

    def _experts(self, tokens: int, is_fp8: bool) -> Case:
        """One rank computes the choices that fall on its share of the experts."""
        tokens = self._shrunk(tokens)
        held = self._shrunk(_GATE.experts // _RANKS)
        scores = torch.rand(tokens, _RANKS * held)
        # However few the tokens, one of them chooses an expert here.
        scores[0, 0] = 1
        chosen = scores.topk(_GATE.top_k).indices.int().to(self._device)
        chosen[chosen >= held] = -1
        x = self._random(tokens, self._hidden)
        weights = torch.rand(tokens, _GATE.top_k, device=self._device)
        gate_up_matrices = self._matrices(held, 2 * self._inner, self._hidden, is_fp8)
        down_matrices = self._matrices(held, self._hidden, self._inner, is_fp8)

        def bind(kernels: Kernels[Any]) -> Call:
            gate_up = kernels.pack(gate_up_matrices, held, gated=True)
            down = kernels.pack(down_matrices, held)

            def call() -> Tensor:
                out = torch.zeros_like(x)
                kernels.add_experts(
                    out, x, chosen, weights, gate_up, down, chosen.numel() // _RANKS
                )
                return out

            return call

        local_choices = chosen[chosen >= 0]
        expert_numbers = 3 * self._hidden * self._inner
        element_bytes = 1 if is_fp8 else self._dtype.itemsize
        return Case(
            f"MoE, {'FP8' if is_fp8 else '16-bit'}, {tokens} tokens",
            bind,
            moved_bytes=len(local_choices.unique()) * expert_numbers * element_bytes,
            operations=2 * len(local_choices) * expert_numbers,
            is_fp8=is_fp8,
            goal=0.7,
        )

    def _norm(self, tokens: int) -> Case:
        x = self._random(self._shrunk(tokens), self._hidden)
        addend = self._random(*x.shape)
        weight = self._random(self._hidden).float()

        def bind(kernels: Kernels[Any]) -> Call:
            return lambda: kernels.rms_norm(x.clone(), weight, _EPS, addend)

        # The copy reads and writes one such tensor, and the kernel reads two and writes two.
        return Case(f"Residual norm, {len(x)} tokens", bind, moved_bytes=6 * x.nbytes)

    def _route(self, tokens: int) -> Case:
        x = self._random(self._shrunk(tokens), self._hidden)
        matrices = self._matrices(1, _GATE.experts, self._hidden, is_fp8=False)
        bias = self._random(_GATE.experts).float() / 10
        expert_map = ExpertMap([list(range(_GATE.experts))], local_group=0, device=self._device)

        def bind(kernels: Kernels[Any]) -> Call:
            weight = kernels.pack(matrices)

            def call() -> Tensor:
                choices = kernels.route(x, weight, bias, _GATE, expert_map, is_padding=None)
                return choices.weights.sort().values

            return call

        return Case(f"Gate, {len(x)} tokens", bind, moved_bytes=matrices[0].nbytes)

    def _rope_and_cache(self, tokens: int) -> Case:
        tokens = self._shrunk(tokens)
        q = self._random(tokens, _RANK_HEADS, _NOPE + _ROPE)
        kv = self._random(tokens, self._latent + _ROPE)
        norm_weight = self._random(self._latent).float()
        cos_sin = self._random(tokens, _ROPE // 2, 2).float()
        slots = torch.arange(tokens, device=self._device)

        def bind(kernels: Kernels[Any]) -> Call:
            cache = kv.new_zeros(blocks_for(tokens, _BLOCK_SIZE), _BLOCK_SIZE, kv.shape[1])

            def call() -> Tensor:
                kernels.rope_and_cache(q.clone(), kv, norm_weight, _EPS, cos_sin, cache, slots)
                return cache

            return call

        name = f"RoPE and cache write, {tokens} tokens"
        return Case(name, bind, moved_bytes=2 * (q.nbytes + kv.nbytes))

    def _sampling(self, rows: int, top_k: int, top_p: float) -> Case:
        """The two sides draw different noise, so the error is the share of forbidden choices."""
        rows = self._shrunk(rows)
        vocabulary = self._shrunk(_VOCABULARY)
        scores = _SCORE_DEVIATION * torch.randn(rows, vocabulary, device=self._device)
        settings = torch.tensor([[1.0, 0.0, top_k, top_p]] * rows, device=self._device)
        seeds = torch.arange(2 * rows, device=self._device).view(rows, 2)

        def bind(kernels: Kernels[Any]) -> Call:
            sample = kernels.runtime.sampling_kernel
            if sample:
                return lambda: sample(scores, settings, seeds)
            return lambda: _kept_probabilities(scores, top_k, top_p).multinomial(1).flatten()

        def error(tokens: Tensor, _reference_tokens: Tensor) -> float:
            chosen = _kept_probabilities(scores, top_k, top_p).gather(1, tokens[:, None])
            return float((chosen == 0).float().mean())

        top_k_note = f"top-k {top_k}, " if top_k else ""
        name = f"Sampling, {top_k_note}top-p {top_p}, {rows} rows"
        return Case(name, bind, moved_bytes=scores.nbytes, error=error)

    def _checksums(self, blocks: int) -> Case:
        blocks = self._shrunk(blocks)
        # The pool is filled with numbers of two bytes.
        block_numbers = self._shrunk(_TOKEN_CACHE_BYTES) * _BLOCK_SIZE // 2
        pool = self._random(blocks, block_numbers).view(torch.uint8)
        indices = torch.arange(blocks, device=self._device)

        def bind(kernels: Kernels[Any]) -> Call:
            return lambda: kernels.checksums(pool, indices, 0)

        return Case(f"Checksums, {blocks} blocks", bind, moved_bytes=pool.nbytes)


def _kept_probabilities(scores: Tensor, top_k: int, top_p: float) -> Tensor:
    """Applies top-k and then top-p by sorting. The other tokens get zero."""
    best, tokens = scores.topk(top_k or scores.shape[1])
    probabilities = best.softmax(1)
    is_kept = probabilities.cumsum(1) - probabilities < top_p
    return torch.zeros_like(scores).scatter_(1, tokens, probabilities * is_kept)
