"""Plain torch: the definition that other backends are tested against, and the fallback."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.cpu.backend import KEYS_AT_ONCE
from splitserve.kernels.formats.fp8_matrix import (
    Fp8Matrix,
    decode_entries,
    encode_entries,
    quantised,
)
from splitserve.kernels.formats.matrix import Matrix
from splitserve.kernels.gate import Gate
from splitserve.kernels.interface import CHECKSUM_FACTOR, AttentionMetadata, Compression
from splitserve.kernels.plain import gate_scores, read_slots, rotated, write_slots
from splitserve.kernels.runtime import Runtime


@dataclass(frozen=True)
class PlainWeight:
    matrices: Tensor | list[Matrix]  # [groups, outputs, inputs]; FP8 is widened at each use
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


class ReferenceKernels:
    name = "reference"

    def __init__(self, dtype: torch.dtype, device: str = "cpu", fp8_inputs: bool = False) -> None:
        """With `fp8_inputs`, products with FP8 weights round their inputs as a GPU's do."""
        self.activation_dtype, self.device = dtype, torch.device(device)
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
        if copies := [m.copy_to(self.device) for m in listed if not isinstance(m, Tensor)]:
            assert len(copies) == groups
            return PlainWeight([*copies], gated, limit, self._fp8_inputs)
        stacked = torch.stack([matrix.to(self.activation_dtype) for matrix in listed])
        return PlainWeight(stacked.to(self.device), gated, limit)

    def stored_type(self, matrix: Matrix) -> torch.dtype:
        return self.activation_dtype

    def weight_bytes(self, weight: PlainWeight) -> int:
        return sum(matrix.nbytes for matrix in weight.matrices)

    def linear(self, x: Tensor, weight: PlainWeight) -> Tensor:
        return weight.apply(x)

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
        if not len(slots):  # an idle replica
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
        out, latent = torch.empty_like(q_latent), q_latent.shape[-1]
        for rows, stretches in _contexts(cache, metadata, q.dtype, latent):
            softmax = _RunningSoftmax(metadata.positions[rows])
            for entries in stretches:
                shares = softmax.shares(q[rows] @ entries.T, scale)
                softmax.add(shares @ entries[:, :latent])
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
        key_matrices, value_matrices = key_up.whole(q.dtype), value_up.whole(q.dtype)
        heads, value_width, latent = value_matrices.shape
        out = q.new_empty(len(q), heads, value_width)
        for rows, stretches in _contexts(cache, metadata, q.dtype, latent):
            softmax = _RunningSoftmax(metadata.positions[rows])
            for entries in stretches:
                nope = torch.einsum("kl,hdl->khd", entries[:, :latent], key_matrices)
                values = torch.einsum("kl,hdl->khd", entries[:, :latent], value_matrices)
                keys = torch.cat([nope, entries[:, None, latent:].expand(-1, heads, -1)], dim=-1)
                shares = softmax.shares(torch.einsum("thd,khd->thk", q[rows], keys), scale)
                softmax.add(torch.einsum("thk,khd->thd", shares, values))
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
        q, latent = torch.cat([q_latent, q_rope], dim=-1), q_latent.shape[-1]
        out, log_mass = torch.empty_like(q_latent), q.new_empty(q.shape[:2], dtype=torch.float32)
        for token, count in enumerate(counts.tolist()):
            entries = read_slots(cache, slots[token, :count])
            is_fp8 = cache.dtype == torch.uint8
            entries = (decode_entries(entries, latent) if is_fp8 else entries).to(q.dtype)
            scores = (q[token] @ entries.T).float() * scale
            out[token] = scores.softmax(-1).to(q.dtype) @ entries[:, :latent]
            log_mass[token] = scores.logsumexp(-1)
        return out, log_mass

    def grouped_attention(
        self, q: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float
    ) -> Tensor:
        out, members = q.new_empty(q.shape), q.shape[1] // cache.shape[2]
        for rows, stretches in _contexts(cache, metadata, q.dtype, 0):
            softmax = _RunningSoftmax(metadata.positions[rows])
            for entries in stretches:
                keys, values = entries.repeat_interleave(members, 1).chunk(2, -1)
                shares = softmax.shares(torch.einsum("thd,khd->thk", q[rows], keys), scale)
                softmax.add(torch.einsum("thk,khd->thd", shares, values))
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
            own = replace(metadata, sequence_of=metadata.sequence_of[token, None])
            indices = torch.arange((position + 1) // ratio, device=q.device)
            keys = read_slots(cache, own.slots(indices[None], ratio, block_size)[0])
            merits = (keys.float() @ q[token].float().T).relu() @ weights[token]
            best = merits.topk(min(top_k, len(merits))).indices
            chosen[token, : len(best)] = best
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
        ratio, width = len(how.bias), len(how.norm_weight)
        spans = how.bias.shape[1] // width
        for token in ((positions + 1) % ratio == 0).nonzero()[:, 0].tolist():
            back = torch.arange(min(int(positions[token]) + 1, spans * ratio), device=raw.device)
            values, gates = read_slots(raw, recent[token, back]).float().chunk(2, -1)
            gates = gates + how.bias[ratio - 1 - back % ratio]
            own = back, spans - 1 - back // ratio
            values, gates = (x.unflatten(1, (spans, width))[own] for x in (values, gates))
            pooled = self.rms_norm((values * gates.softmax(0)).sum(0), how.norm_weight, how.eps)
            rope = 2 * cos_sin.shape[1]
            pooled[-rope:] = rotated(pooled[-rope:], cos_sin[token])
            write_slots(cache, slots[token], pooled)

    def sinkhorn(self, squares: Tensor, iterations: int, eps: float) -> None:
        for step in range(2 * iterations - 1):
            squares /= squares.sum(1 + step % 2, keepdim=True) + eps

    def route(
        self, x: Tensor, weight: PlainWeight, bias: Tensor, gate: Gate
    ) -> tuple[Tensor, Tensor]:
        scores = gate_scores(weight.apply(x.float()), gate)
        merit = (scores + bias).unflatten(1, (gate.groups, -1))  # [T, groups, experts in each]
        if gate.top_groups < gate.groups:
            group_merit = merit.topk(gate.group_score_terms).values.sum(dim=-1)
            kept = group_merit.topk(gate.top_groups).indices
            dropped = torch.ones_like(group_merit, dtype=torch.bool).scatter(1, kept, False)
            merit = merit.masked_fill(dropped[..., None], -torch.inf)
        chosen = merit.flatten(1).topk(gate.top_k).indices
        weights = scores.gather(1, chosen)
        if gate.normalize:
            weights /= weights.sum(dim=-1, keepdim=True) + 1e-20
        return chosen.int(), weights * gate.scale

    def add_experts(
        self,
        out: Tensor,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        gate_up: PlainWeight,
        down: PlainWeight,
    ) -> None:
        for expert in set(chosen.flatten().tolist()) - {-1}:
            tokens, ranks = torch.where(chosen == expert)
            result = down.apply(gate_up.apply(x[tokens], expert), expert)
            out.index_add_(0, tokens, (result * weights[tokens, ranks, None]).to(out.dtype))

    def checksums(self, pool: Tensor, blocks: Tensor, first_word: int) -> Tensor:
        words = pool.view(torch.int32)
        indices = first_word + torch.arange(words.shape[1], device=pool.device)
        factors = (2 * indices + 1) * CHECKSUM_FACTOR & 0xFFFFFFFF
        sums = torch.empty_like(blocks)
        for i, block in enumerate(blocks):
            sums[i] = ((words[block].long() & 0xFFFFFFFF) * factors).sum()
        return sums


def _contexts(
    cache: Tensor, metadata: AttentionMetadata, dtype: torch.dtype, latent: int
) -> Iterator[tuple[slice, Iterator[Tensor]]]:
    """Each sequence's query rows, with its cache entries in stretches of bounded size."""

    def stretches(table: Tensor, length: int) -> Iterator[Tensor]:
        for first in range(0, length, KEYS_AT_ONCE):
            positions = torch.arange(first, min(length, first + KEYS_AT_ONCE), device=table.device)
            entries = cache[table[positions // cache.shape[1]], positions % cache.shape[1]]
            is_fp8 = cache.dtype == torch.uint8
            yield (decode_entries(entries, latent) if is_fp8 else entries).to(dtype)

    bounds = pairwise(metadata.query_starts.tolist())
    for table, (start, end) in zip(metadata.block_tables, bounds, strict=True):
        yield slice(start, end), stretches(table, int(metadata.positions[end - 1]) + 1)


class _RunningSoftmax:
    """A causal softmax over keys that arrive in stretches: call `shares`, then `add`, for each."""

    def __init__(self, positions: Tensor) -> None:
        self._positions = positions[:, None, None]
        self._keys_seen = 0
        self._largest = torch.tensor(-torch.inf, device=positions.device)
        self._sum = self._total = torch.tensor(0.0, device=positions.device)

    def shares(self, products: Tensor, scale: float) -> Tensor:  # [T, H, keys]
        keys = self._keys_seen + torch.arange(products.shape[-1], device=products.device)
        self._keys_seen += len(keys)
        scores = (products.float() * scale).masked_fill(keys > self._positions, -torch.inf)
        largest = torch.maximum(self._largest, scores.amax(dim=-1, keepdim=True))
        shares, keep = (scores - largest).exp(), (self._largest - largest).exp()
        self._largest = largest
        self._sum = self._sum * keep + shares.sum(dim=-1, keepdim=True)
        self._total = self._total * keep
        return shares.to(products.dtype)

    def add(self, weighted_values: Tensor) -> None:
        self._total = self._total + weighted_values

    def result(self) -> Tensor:
        return self._total / self._sum
