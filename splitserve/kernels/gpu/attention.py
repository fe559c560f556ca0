"""Launches the kernels that write and read the paged cache."""

import math
from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from splitserve.kernels.formats.fp8 import FP8_BLOCK
from splitserve.kernels.gpu.backend import EXPANDED_KEYS, MOST_SPLITS
from splitserve.kernels.gpu.launch import KernelLauncher, Offset, Stride
from splitserve.kernels.gpu.products import Products
from splitserve.kernels.gpu.source import attention, rows
from splitserve.kernels.gpu.targets import Target
from splitserve.kernels.gpu.weight import GpuWeight
from splitserve.kernels.interface import AttentionMetadata
from splitserve.kernels.sizes import ceil_div

_LEAST_SPLIT = 128  # keys; below this, merging costs more than splitting gains
_PROGRAMS_PER_PROCESSOR = 4
_GATHERED = 16


def padded(size: int) -> int:
    return max(16, int(next_power_of_2(size)))  # the least that a product takes


def _by_head(x: Tensor) -> tuple[Tensor, Stride, Stride]:
    return x, Stride(x.stride(0)), Stride(x.stride(1))


def _describe(cache: Tensor, latent: int, rope: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A cache's run-time arguments and its constants."""
    if cache.dtype == torch.uint8:
        rope_at = 4 * ceil_div(latent, FP8_BLOCK)
        latents, ropes = cache[..., rope_at + 2 * rope :], cache[..., rope_at:].view(torch.bfloat16)
        scales = cache.view(torch.float32)
    else:
        latents, ropes, scales = cache, cache[..., latent:] if rope else cache, None
    constants = {
        "BLOCK": cache.shape[1],
        "ENTRY": cache.stride(1),
        "LATENT": latent,
        "ROPE": rope,
        "LATENT2": padded(latent),
        "ROPE2": padded(rope),
        "RUN": min(FP8_BLOCK, padded(latent)),
    }
    return (latents, ropes, scales, Stride(cache.stride(0))), constants


class Attention:
    def __init__(self, launch: KernelLauncher, target: Target, products: Products) -> None:
        self.window = EXPANDED_KEYS
        self._launch = launch
        self._target = target
        self._products = products
        # The cache is e4m3 on every card, so that any two can exchange it.
        self._format = "e4m3" if target.fp8 == "e4m3" else "bits"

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
        rope = 2 * cos_sin.shape[1]
        views, constants = _describe(cache, len(norm_weight), rope)
        self._launch(
            rows.rope_and_cache,
            (len(q),),
            *_by_head(q[..., -rope:]),
            q.shape[1],
            kv,
            Stride(kv.stride(0)),
            norm_weight,
            eps,
            cos_sin,
            slots,
            *views,
            HEADS=16,
            **constants,
        )

    def absorbed(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        metadata: AttentionMetadata,
        scale: float,
    ) -> Tensor:
        out, keys = (
            q_latent.new_empty(q_latent.shape),
            (metadata.block_tables, metadata.sequence_of),
        )
        self._absorb(q_latent, q_rope, cache, *keys, metadata.positions, scale, out, None)
        return out

    def listed(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        slots: Tensor,
        counts: Tensor,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        out = q_latent.new_zeros(q_latent.shape)
        log_mass = out.new_full(out.shape[:2], -math.inf, dtype=torch.float32)
        self._absorb(
            q_latent, q_rope, cache, slots, None, counts - 1, scale, out, log_mass.view(-1)
        )
        return out, log_mass * math.log(2)

    def _absorb(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        tables: Tensor,
        sequence_of: Tensor | None,
        last_keys: Tensor,
        scale: float,
        out: Tensor,
        log_mass: Tensor | None,
    ) -> None:
        (tokens, heads, latent), all_tiles = q_latent.shape, self._target.tiles
        views, constants = _describe(cache, latent, q_rope.shape[2])
        tiles = all_tiles.absorbed_fp8 if cache.dtype == torch.uint8 else all_tiles.absorbed
        tile = next((tile for tile in reversed(tiles) if heads >= tile.m), tiles[0])
        programs = tokens * ceil_div(heads, tile.m)
        wanted = _PROGRAMS_PER_PROCESSOR * self._target.processors
        splits = max(1, min(MOST_SPLITS, wanted // programs))
        parts, part_masses = out, log_mass
        if splits > 1:
            parts = out.new_empty(tokens * heads * splits, latent, dtype=torch.float32)
            part_masses = parts.new_empty(len(parts))
        self._launch(
            attention.absorbed_attention,
            (programs, splits),
            *_by_head(q_latent),
            *_by_head(q_rope if q_rope.shape[2] else q_latent),
            tables,
            tables.stride(0),
            sequence_of,
            last_keys,
            scale * math.log2(math.e),
            parts,
            part_masses,
            *views,
            warps=tile.warps,
            stages=tile.stages,
            FORMAT=self._format,
            LEAST=_LEAST_SPLIT,
            M=tile.m,
            N=tile.n,
            HEADS=heads,
            **constants,
        )
        if splits > 1:
            self._launch(
                attention.merge_splits,
                (tokens * heads,),
                parts,
                part_masses,
                last_keys,
                out,
                log_mass,
                heads,
                splits,
                warps=8,
                LATENT=latent,
                LATENT2=padded(latent),
                SPLITS2=MOST_SPLITS,
                LEAST=_LEAST_SPLIT,
            )

    def grouped(
        self, q: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float
    ) -> Tensor:
        (tokens, heads, width), groups = q.shape, cache.shape[2]
        out, tile, members = q.new_empty(q.shape), self._target.tiles.expanded, heads // groups
        self._launch(
            attention.grouped_attention,
            (tokens, groups),
            q,
            Stride(q.stride(0)),
            metadata.block_tables,
            metadata.block_tables.stride(0),
            metadata.sequence_of,
            metadata.positions,
            metadata.query_starts,
            scale * math.log2(math.e),
            out,
            cache,
            Stride(cache.stride(0)),
            warps=4,
            stages=tile.stages,
            BLOCK=cache.shape[1],
            ENTRY=cache.stride(1),
            MEMBERS=members,
            WIDTH=width,
            WIDTH2=padded(width),
            M=max(min(tile.m, 64), padded(members)),
            N=tile.n,
        )
        return out

    def expanded(
        self,
        q: Tensor,
        key_up: GpuWeight,
        value_up: GpuWeight,
        cache: Tensor,
        metadata: AttentionMetadata,
        scale: float,
    ) -> Tensor:
        """The contexts are laid end to end, and expanded a window at a time."""
        (heads, nope, latent), value = key_up.values.shape, value_up.outputs
        rope, tile = q.shape[2] - nope, self._target.tiles.expanded
        views, constants = _describe(cache, latent, rope)
        out = q.new_empty(len(q), heads, value)
        carried = torch.empty_like(out, dtype=torch.float32)
        carried_log_mass = carried.new_empty(len(q) * heads)
        starts = [0, *accumulate(metadata.lengths)]
        for start in range(0, starts[-1], self.window):
            end = min(start + self.window, starts[-1])
            first, last = bisect_right(starts, start) - 1, bisect_left(starts, end)
            window = first, Offset(start), Offset(end)
            latents, ropes = q.new_empty(end - start, latent), q.new_empty(end - start, rope)
            longest = min(end - start, max(metadata.lengths[first:last]))
            self._launch(
                attention.gather_entries,
                (ceil_div(longest, _GATHERED), last - first),
                metadata.block_tables,
                metadata.block_tables.stride(0),
                metadata.key_starts,
                *window,
                latents,
                ropes,
                *views,
                FORMAT=self._format,
                N=_GATHERED,
                **constants,
            )
            for_each_head = latents[:, None].expand(-1, heads, -1)
            keys = self._products.grouped(for_each_head, key_up, q.dtype)
            values = self._products.grouped(for_each_head, value_up, q.dtype)
            self._launch(
                attention.expanded_attention,
                (ceil_div(max(metadata.query_counts[first:last]), tile.m), heads, last - first),
                *_by_head(q),
                keys,
                ropes,
                values,
                metadata.query_starts,
                metadata.key_starts,
                *window,
                scale * math.log2(math.e),
                out,
                carried,
                carried_log_mass,
                warps=tile.warps,
                stages=tile.stages,
                HEADS=heads,
                NOPE=nope,
                ROPE=rope,
                VALUE=value,
                NOPE2=padded(nope),
                ROPE2=padded(rope),
                VALUE2=padded(value),
                M=tile.m,
                N=tile.n,
            )
            del keys, values
        return out
