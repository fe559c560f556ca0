"""Launches the kernels that write and read the paged cache."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from splitserve.kernels.formats.fp8 import FP8_BLOCK
from splitserve.kernels.gpu.launch import KernelLauncher, Offset, Stride
from splitserve.kernels.gpu.products import Products
from splitserve.kernels.gpu.sizes import EXPANDED_KEYS, MOST_SPLITS
from splitserve.kernels.gpu.source import attention, rows
from splitserve.kernels.gpu.targets import Target, Tile
from splitserve.kernels.gpu.weight import GpuWeight
from splitserve.kernels.interface import AttentionMetadata
from splitserve.kernels.sizes import ceil_div

# With fewer keys than this in a split, merging costs more than splitting gains.
_MIN_SPLIT_KEYS = 128
_PROGRAMS_PER_PROCESSOR = 4
_GATHERED_KEYS_PER_PROGRAM = 16
_ROTATED_HEADS_AT_ONCE = 16
_MOST_GROUPED_ROWS = 64
# Triton's `dot` takes no side shorter than this.
_MIN_DOT_SIDE = 16
# The kernels take exponentials in base 2, so their scale includes this factor.
_LOG2_E = math.log2(math.e)


def padded(size: int) -> int:
    """The side of a tile that holds this many numbers."""
    return max(_MIN_DOT_SIDE, int(next_power_of_2(size)))


def _cache_arguments(cache: Tensor, latent: int, rope: int) -> dict[str, Any]:
    """The arguments by which a kernel finds the parts of an MLA cache's entries."""
    if cache.dtype == torch.uint8:
        # An FP8 entry has float32 scales, then the RoPE key in bfloat16, and then the latent.
        rope_start = 4 * ceil_div(latent, FP8_BLOCK)
        scales = cache.view(torch.float32)
        ropes = cache[..., rope_start:].view(torch.bfloat16)
        latents = cache[..., rope_start + 2 * rope :]
    else:
        scales = None
        ropes = cache[..., latent:] if rope else cache
        latents = cache
    return {
        "latents": latents,
        "ropes": ropes,
        "scales": scales,
        "block_stride": Stride(cache.stride(0)),
        "BLOCK": cache.shape[1],
        "ENTRY": cache.stride(1),
        "LATENT": latent,
        "ROPE": rope,
        "LATENT2": padded(latent),
        "ROPE2": padded(rope),
        "RUN": min(FP8_BLOCK, padded(latent)),
    }


class _Keys(NamedTuple):
    """Which cache entries each query of absorbed attention reads."""

    # These are block tables or, without `sequence_of`, a list of slots for each query.
    tables: Tensor
    sequence_of: Tensor | None
    last_positions: Tensor


class _Segment(NamedTuple):
    """Keys that are expanded together, out of all of a step's contexts laid end to end."""

    start: int
    end: int
    # These sequences have keys in the segment.
    sequences: slice

    @property
    def keys(self) -> int:
        return self.end - self.start

    @property
    def sequence_count(self) -> int:
        return int(self.sequences.stop - self.sequences.start)

    def arguments(self) -> dict[str, int]:
        return {
            "first_sequence": self.sequences.start,
            "segment_start": Offset(self.start),
            "segment_end": Offset(self.end),
        }


def _segments(lengths: tuple[int, ...], segment_keys: int) -> Iterator[_Segment]:
    key_starts = [0, *accumulate(lengths)]
    for start in range(0, key_starts[-1], segment_keys):
        end = min(start + segment_keys, key_starts[-1])
        first_sequence = bisect_right(key_starts, start) - 1
        yield _Segment(start, end, slice(first_sequence, bisect_left(key_starts, end)))


class Attention:
    def __init__(self, launch: KernelLauncher, target: Target, products: Products) -> None:
        self.segment_keys = EXPANDED_KEYS
        self._launch = launch
        self._target = target
        self._products = products
        # The cache is e4m3 on every card, so that any two can exchange it. A card that lacks that
        # type widens it by moving bits.
        self._fp8_format = "e4m3" if target.fp8 == "e4m3" else "bits"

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
        q_rope = q[..., -rope:]
        self._launch(
            rows.rope_and_cache,
            grid=(len(q),),
            q_rope=q_rope,
            q_stride=Stride(q_rope.stride(0)),
            q_head_stride=Stride(q_rope.stride(1)),
            heads=q.shape[1],
            kv=kv,
            kv_stride=Stride(kv.stride(0)),
            norm_weight=norm_weight,
            eps=eps,
            cos_sin=cos_sin,
            slots=slots,
            HEADS_AT_ONCE=_ROTATED_HEADS_AT_ONCE,
            **_cache_arguments(cache, len(norm_weight), rope),
        )

    def absorbed(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        metadata: AttentionMetadata,
        scale: float,
    ) -> Tensor:
        out = q_latent.new_empty(q_latent.shape)
        keys = _Keys(metadata.block_tables, metadata.sequence_of, metadata.positions)
        self._absorb(q_latent, q_rope, cache, keys, scale, out=out, lse=None)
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
        # The kernels write nothing for a query with no entries, so it keeps these values.
        out = q_latent.new_zeros(q_latent.shape)
        base_2_lse = out.new_full(out.shape[:2], -math.inf, dtype=torch.float32)
        keys = _Keys(tables=slots, sequence_of=None, last_positions=counts - 1)
        self._absorb(q_latent, q_rope, cache, keys, scale, out=out, lse=base_2_lse.view(-1))
        return out, base_2_lse * math.log(2)

    def grouped(
        self, q: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float
    ) -> Tensor:
        tokens, heads, width = q.shape
        groups = cache.shape[2]
        group_heads = heads // groups
        tile = self._target.tiles.expanded
        out = q.new_empty(q.shape)
        self._launch(
            attention.grouped_attention,
            grid=(tokens, groups),
            warps=4,
            stages=tile.stages,
            q=q,
            q_stride=Stride(q.stride(0)),
            tables=metadata.block_tables,
            table_stride=metadata.block_tables.stride(0),
            sequence_of=metadata.sequence_of,
            positions=metadata.positions,
            query_starts=metadata.query_starts,
            scale=scale * _LOG2_E,
            out=out,
            cache=cache,
            block_stride=Stride(cache.stride(0)),
            BLOCK=cache.shape[1],
            ENTRY=cache.stride(1),
            GROUP_HEADS=group_heads,
            WIDTH=width,
            WIDTH2=padded(width),
            M=max(min(tile.m, _MOST_GROUPED_ROWS), padded(group_heads)),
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
        """Keys and values are expanded a segment at a time, which bounds their memory."""
        heads, nope, latent = key_up.values.shape
        rope = q.shape[2] - nope
        value_width = value_up.outputs
        tile = self._target.tiles.expanded
        cache_arguments = _cache_arguments(cache, latent, rope)
        out = q.new_empty(len(q), heads, value_width)
        carried = torch.empty_like(out, dtype=torch.float32)
        carried_lse = carried.new_empty(len(q) * heads)
        for segment in _segments(metadata.lengths, self.segment_keys):
            latents = q.new_empty(segment.keys, latent)
            ropes = q.new_empty(segment.keys, rope)
            self._gather(cache_arguments, metadata, segment, latents, ropes)
            latents_by_head = latents[:, None].expand(-1, heads, -1)
            most_queries = max(metadata.query_counts[segment.sequences])
            self._launch(
                attention.expanded_attention,
                grid=(ceil_div(most_queries, tile.m), heads, segment.sequence_count),
                warps=tile.warps,
                stages=tile.stages,
                q=q,
                q_stride=Stride(q.stride(0)),
                q_head_stride=Stride(q.stride(1)),
                # No variable holds the keys and values, so they are freed before the next segment.
                keys=self._products.linear_per_head(latents_by_head, key_up),
                values=self._products.linear_per_head(latents_by_head, value_up),
                ropes=ropes,
                query_starts=metadata.query_starts,
                key_starts=metadata.key_starts,
                scale=scale * _LOG2_E,
                out=out,
                carried=carried,
                carried_lse=carried_lse,
                HEADS=heads,
                NOPE=nope,
                ROPE=rope,
                VALUE=value_width,
                NOPE2=padded(nope),
                ROPE2=padded(rope),
                VALUE2=padded(value_width),
                M=tile.m,
                N=tile.n,
                **segment.arguments(),
            )
        return out

    def _gather(
        self,
        cache_arguments: dict[str, Any],
        metadata: AttentionMetadata,
        segment: _Segment,
        latents: Tensor,
        ropes: Tensor,
    ) -> None:
        """Copies a segment's entries out of the paged cache, into `latents` and `ropes`."""
        most_keys = min(segment.keys, max(metadata.lengths[segment.sequences]))
        self._launch(
            attention.gather_entries,
            grid=(ceil_div(most_keys, _GATHERED_KEYS_PER_PROGRAM), segment.sequence_count),
            tables=metadata.block_tables,
            table_stride=metadata.block_tables.stride(0),
            key_starts=metadata.key_starts,
            out_latents=latents,
            out_ropes=ropes,
            FORMAT=self._fp8_format,
            N=_GATHERED_KEYS_PER_PROGRAM,
            **segment.arguments(),
            **cache_arguments,
        )

    def _absorb(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: Tensor,
        keys: _Keys,
        scale: float,
        *,
        out: Tensor,
        lse: Tensor | None,
    ) -> None:
        """When there are too few queries to fill the device, contexts are split (FlashDecoding)."""
        tokens, heads, latent = q_latent.shape
        rope = q_rope.shape[2]
        tile = self._absorbed_tile(cache, heads)
        programs = tokens * ceil_div(heads, tile.m)
        wanted_programs = _PROGRAMS_PER_PROCESSOR * self._target.processors
        splits = max(1, min(MOST_SPLITS, wanted_programs // programs))
        parts = out
        part_lse = lse
        if splits > 1:
            parts = out.new_empty(tokens * heads * splits, latent, dtype=torch.float32)
            part_lse = parts.new_empty(len(parts))
        if not rope:
            # The kernel reads nothing of an empty `q_rope`, but still needs an address.
            q_rope = q_latent
        self._launch(
            attention.absorbed_attention,
            grid=(programs, splits),
            warps=tile.warps,
            stages=tile.stages,
            q_latent=q_latent,
            q_stride=Stride(q_latent.stride(0)),
            q_head_stride=Stride(q_latent.stride(1)),
            q_rope=q_rope,
            rope_stride=Stride(q_rope.stride(0)),
            rope_head_stride=Stride(q_rope.stride(1)),
            tables=keys.tables,
            table_stride=keys.tables.stride(0),
            sequence_of=keys.sequence_of,
            positions=keys.last_positions,
            scale=scale * _LOG2_E,
            out=parts,
            lse=part_lse,
            FORMAT=self._fp8_format,
            HEADS=heads,
            MIN_SPLIT=_MIN_SPLIT_KEYS,
            M=tile.m,
            N=tile.n,
            **_cache_arguments(cache, latent, rope),
        )
        if splits > 1:
            self._launch(
                attention.merge_splits,
                grid=(tokens * heads,),
                warps=8,
                parts=parts,
                lse=part_lse,
                positions=keys.last_positions,
                out=out,
                out_lse=lse,
                heads=heads,
                splits=splits,
                LATENT=latent,
                LATENT2=padded(latent),
                SPLITS2=MOST_SPLITS,
                MIN_SPLIT=_MIN_SPLIT_KEYS,
            )

    def _absorbed_tile(self, cache: Tensor, heads: int) -> Tile:
        is_fp8 = cache.dtype == torch.uint8
        tiles = self._target.tiles.absorbed_fp8 if is_fp8 else self._target.tiles.absorbed
        return next((tile for tile in reversed(tiles) if heads >= tile.m), tiles[0])
