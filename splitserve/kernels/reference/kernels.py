"""Plain torch: the definition that other backends are tested against, and the fallback."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.activations import Activations, unquantised
from splitserve.kernels.cpu.sizes import KEYS_AT_ONCE
from splitserve.kernels.formats.fp8_matrix import (
    Fp8Matrix,
    decode_entries,
    encode_entries,
    quantised,
)
from splitserve.kernels.formats.matrix import Matrix
from splitserve.kernels.gate import Gate
from splitserve.kernels.interface import CHECKSUM_FACTOR, AttentionMetadata, Compression
from splitserve.kernels.runtime import Runtime
from splitserve.kernels.torch_ops import gate_scores, read_slots, rotated, write_slots
from splitserve.kernels.unfused import UnfusedKernels

_WORD_MASK = 0xFFFFFFFF


@dataclass(frozen=True)
class PlainWeight:
    # Quantised matrices are kept in a list, and are widened at each use.
    matrices: Tensor | list[Matrix]  # [groups, outputs, inputs]
    gated: bool
    limit: float
    quantises_inputs: bool = False

    def whole(self, dtype: torch.dtype) -> Tensor:
        if isinstance(self.matrices, Tensor):
            return self.matrices.to(dtype)
        return torch.stack([matrix.to(dtype) for matrix in self.matrices])

    def apply(self, x: Tensor, group: int = 0) -> Tensor:
        matrix = self.matrices[group]
        if self.quantises_inputs and isinstance(matrix, Fp8Matrix):
            x = quantised(x, matrix.phase)
        y = functional.linear(x, matrix.to(x.dtype))
        if not self.gated:
            return y
        gate, up = y.chunk(2, dim=-1)
        return functional.silu(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)


class ReferenceKernels(UnfusedKernels[PlainWeight]):
    name = "reference"

    def __init__(self, dtype: torch.dtype, device: str = "cpu", fp8_inputs: bool = False) -> None:
        """With `fp8_inputs`, products with FP8 weights round their inputs as a GPU's do."""
        self.activation_dtype = dtype
        self.device = torch.device(device)
        self.runtime = Runtime(self.device)
        self._fp8_inputs = fp8_inputs

    def pack(
        self,
        matrices: Iterable[Matrix],
        groups: int = 1,
        gated: bool = False,
        limit: float = math.inf,
    ) -> PlainWeight:
        listed = list(matrices)
        copies: list[Matrix] = [
            matrix.copy_to(self.device) for matrix in listed if not isinstance(matrix, Tensor)
        ]
        if copies:
            assert len(copies) == groups
            return PlainWeight(copies, gated, limit, self._fp8_inputs)
        stacked = torch.stack([matrix.to(self.activation_dtype) for matrix in listed])
        return PlainWeight(stacked.to(self.device), gated, limit)

    def weight_bytes(self, weight: PlainWeight) -> int:
        return sum(matrix.nbytes for matrix in weight.matrices)

    def look_up(self, weight: PlainWeight, rows: Tensor) -> Tensor:
        return weight.matrices[0][rows].to(self.activation_dtype)

    def linear(self, x: Activations, weight: PlainWeight) -> Tensor:
        return weight.apply(unquantised(x))

    def linear_per_head(self, x: Tensor, weight: PlainWeight) -> Tensor:
        return torch.einsum("thi,hoi->tho", x, weight.whole(x.dtype))

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, addend: Tensor | None = None
    ) -> Tensor:
        if addend is not None:
            x += addend
        return functional.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)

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
        # An idle replica has no rows.
        if not len(slots):
            return
        rope = 2 * cos_sin.shape[1]
        q[..., -rope:] = rotated(q[..., -rope:], cos_sin[:, None])
        latent = self.rms_norm(kv[:, :-rope], norm_weight, eps)
        key = rotated(kv[:, -rope:], cos_sin)
        is_fp8 = cache.dtype == torch.uint8
        entries = encode_entries(latent, key) if is_fp8 else torch.cat([latent, key], dim=-1)
        write_slots(cache, slots, entries)

    def absorbed_attention(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        metadata: AttentionMetadata,
        scale: float,
    ) -> Tensor:
        q = torch.cat([q_latent, q_rope], dim=-1)
        out = torch.empty_like(q_latent)
        latent = q_latent.shape[-1]
        for rows, segments in _contexts(cache, metadata, q.dtype, latent):
            softmax = _OnlineSoftmax(metadata.positions[rows])
            for entries in segments:
                weights = softmax.weights(q[rows] @ entries.T, scale)
                softmax.add(weights @ entries[:, :latent])
            out[rows] = softmax.result()
        return out

    def expanded_attention(
        self,
        q: Tensor,
        key_up: PlainWeight,
        value_up: PlainWeight,
        cache: Tensor,
        metadata: AttentionMetadata,
        scale: float,
    ) -> Tensor:
        key_matrices = key_up.whole(q.dtype)
        value_matrices = value_up.whole(q.dtype)
        heads, value_width, latent = value_matrices.shape
        out = q.new_empty(len(q), heads, value_width)
        for rows, segments in _contexts(cache, metadata, q.dtype, latent):
            softmax = _OnlineSoftmax(metadata.positions[rows])
            for entries in segments:
                nope = torch.einsum("kl,hdl->khd", entries[:, :latent], key_matrices)
                values = torch.einsum("kl,hdl->khd", entries[:, :latent], value_matrices)
                keys = torch.cat([nope, entries[:, None, latent:].expand(-1, heads, -1)], dim=-1)
                weights = softmax.weights(torch.einsum("thd,khd->thk", q[rows], keys), scale)
                softmax.add(torch.einsum("thk,khd->thd", weights, values))
            out[rows] = softmax.result()
        return out

    def listed_attention(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        slots: Tensor,
        counts: Tensor,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        q = torch.cat([q_latent, q_rope], dim=-1)
        latent = q_latent.shape[-1]
        out = torch.empty_like(q_latent)
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        for token, count in enumerate(counts.tolist()):
            entries = _widened(read_slots(cache, slots[token, :count]), q.dtype, latent)
            scores = (q[token] @ entries.T).float() * scale
            out[token] = scores.softmax(-1).to(q.dtype) @ entries[:, :latent]
            lse[token] = scores.logsumexp(-1)
        return out, lse

    def grouped_attention(
        self, q: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float
    ) -> Tensor:
        out = q.new_empty(q.shape)
        group_heads = q.shape[1] // cache.shape[2]
        halves = cache.unflatten(3, (2, -1))
        for rows, segments in _contexts(halves, metadata, q.dtype, latent=q.shape[2]):
            softmax = _OnlineSoftmax(metadata.positions[rows])
            for entries in segments:
                keys, values = entries.repeat_interleave(group_heads, 1).unbind(2)
                weights = softmax.weights(torch.einsum("thd,khd->thk", q[rows], keys), scale)
                softmax.add(torch.einsum("thk,khd->thd", weights, values))
            out[rows] = softmax.result()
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
        chosen = torch.zeros(len(q), top_k, dtype=torch.int32, device=q.device)
        for token, position in enumerate(metadata.positions.tolist()):
            token_metadata = replace(metadata, sequence_of=metadata.sequence_of[token, None])
            indices = torch.arange((position + 1) // ratio, device=q.device)
            keys = read_slots(cache, token_metadata.slots(indices[None], ratio, block_size)[0])
            merits = (keys.float() @ q[token].float().T).relu() @ weights[token]
            best = merits.topk(min(top_k, len(merits))).indices
            chosen[token, : len(best)] = best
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
        ratio = len(compression.bias)
        width = len(compression.norm_weight)
        spans = compression.bias.shape[1] // width
        rope = 2 * cos_sin.shape[1]
        ends_a_group = (positions + 1) % ratio == 0
        for token in ends_a_group.nonzero()[:, 0].tolist():
            # The pooled tokens lie at these distances before this one.
            count = min(int(positions[token]) + 1, spans * ratio)
            distances = torch.arange(count, device=raw.device)
            values, gates = read_slots(raw, recent[token, distances]).float().chunk(2, -1)
            gates = gates + compression.bias[ratio - 1 - distances % ratio]
            # Each pooled token gives the value and gate of the span in which it lies.
            span_of = spans - 1 - distances // ratio
            values = values.unflatten(1, (spans, width))[distances, span_of]
            gates = gates.unflatten(1, (spans, width))[distances, span_of]
            pooled = (values * gates.softmax(0)).sum(0)
            pooled = self.rms_norm(pooled, compression.norm_weight, compression.eps)
            pooled[-rope:] = rotated(pooled[-rope:], cos_sin[token])
            write_slots(cache, slots[token], pooled)

    def sinkhorn(self, squares: Tensor, iterations: int, eps: float) -> None:
        for step in range(2 * iterations - 1):
            # Even steps normalise the columns, and odd ones the rows.
            dim = 1 if step % 2 == 0 else 2
            squares /= squares.sum(dim, keepdim=True) + eps

    def choose_experts(
        self, x: Tensor, weight: PlainWeight, bias: Tensor, gate: Gate
    ) -> tuple[Tensor, Tensor]:
        scores = gate_scores(weight.apply(x.float()), gate)
        # The bias affects which experts are chosen, but not their weights.
        biased = (scores + bias).unflatten(1, (gate.groups, -1))  # [T, groups, group size]
        if gate.top_groups < gate.groups:
            group_scores = biased.topk(gate.group_score_terms).values.sum(dim=-1)
            kept = group_scores.topk(gate.top_groups).indices
            dropped = torch.ones_like(group_scores, dtype=torch.bool).scatter(1, kept, False)
            biased = biased.masked_fill(dropped[..., None], -torch.inf)
        chosen = biased.flatten(1).topk(gate.top_k).indices
        weights = scores.gather(1, chosen)
        if gate.normalize:
            weights /= weights.sum(dim=-1, keepdim=True) + 1e-20
        return chosen.int(), weights * gate.scale

    def add_experts(
        self,
        out: Tensor,
        x: Activations,
        chosen: Tensor,
        weights: Tensor,
        gate_up: PlainWeight,
        down: PlainWeight,
        expected_choices: int | None = None,
    ) -> None:
        x = unquantised(x)
        for expert in set(chosen.flatten().tolist()) - {-1}:
            tokens, choices = torch.where(chosen == expert)
            result = down.apply(gate_up.apply(x[tokens], expert), expert)
            out.index_add_(0, tokens, (result * weights[tokens, choices, None]).to(out.dtype))

    def checksums(self, pool: Tensor, blocks: Tensor, first_word: int) -> Tensor:
        words = pool.view(torch.int32)
        indices = first_word + torch.arange(words.shape[1], device=pool.device)
        factors = ((2 * indices + 1) * CHECKSUM_FACTOR) & _WORD_MASK
        sums = torch.empty_like(blocks)
        for index, block in enumerate(blocks):
            sums[index] = ((words[block].long() & _WORD_MASK) * factors).sum()
        return sums


def _widened(entries: Tensor, dtype: torch.dtype, latent: int) -> Tensor:
    is_fp8 = entries.dtype == torch.uint8
    return (decode_entries(entries, latent) if is_fp8 else entries).to(dtype)


def _contexts(
    cache: Tensor, metadata: AttentionMetadata, dtype: torch.dtype, latent: int
) -> Iterator[tuple[slice, Iterator[Tensor]]]:
    """Each sequence's query rows, with its cache entries in segments of bounded size."""

    def segments(table: Tensor, length: int) -> Iterator[Tensor]:
        for first in range(0, length, KEYS_AT_ONCE):
            positions = torch.arange(first, min(length, first + KEYS_AT_ONCE), device=table.device)
            entries = cache[table[positions // cache.shape[1]], positions % cache.shape[1]]
            yield _widened(entries.flatten(0, -2), dtype, latent).unflatten(0, entries.shape[:-1])

    bounds = pairwise(metadata.query_starts.tolist())
    for table, (start, end) in zip(metadata.block_tables, bounds, strict=True):
        yield slice(start, end), segments(table, int(metadata.positions[end - 1]) + 1)


class _OnlineSoftmax:
    """A causal softmax over keys that arrive in segments. Call `weights`, then `add`, for each."""

    def __init__(self, positions: Tensor) -> None:
        self._positions = positions[:, None, None]
        self._keys_seen = 0
        self._max_score = torch.tensor(-torch.inf, device=positions.device)
        self._exp_sum = torch.tensor(0.0, device=positions.device)
        self._total = torch.tensor(0.0, device=positions.device)

    def weights(self, products: Tensor, scale: float) -> Tensor:
        """Turns the next segment's products with the queries, [T, H, keys], into weights."""
        keys = self._keys_seen + torch.arange(products.shape[-1], device=products.device)
        self._keys_seen += len(keys)
        scores = (products.float() * scale).masked_fill(keys > self._positions, -torch.inf)
        max_score = torch.maximum(self._max_score, scores.amax(dim=-1, keepdim=True))
        weights = (scores - max_score).exp()
        rescale = (self._max_score - max_score).exp()
        self._max_score = max_score
        self._exp_sum = self._exp_sum * rescale + weights.sum(dim=-1, keepdim=True)
        self._total = self._total * rescale
        return weights.to(products.dtype)

    def add(self, weighted_values: Tensor) -> None:
        self._total = self._total + weighted_values

    def result(self) -> Tensor:
        return self._total / self._exp_sum
