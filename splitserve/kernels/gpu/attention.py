"""Launches the kernels that write and read the paged cache."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from splitserve.kernels.gpu.entries import LOG2_E, cache_format, entry_arguments, padded
from splitserve.kernels.gpu.launch import CallSite, KernelLauncher, Stride, TensorForm, form_of
from splitserve.kernels.gpu.products import Products
from splitserve.kernels.gpu.sizes import EXPANDED_KEYS
from splitserve.kernels.gpu.source import attention, rows
from splitserve.kernels.gpu.targets import Target, Tile
from splitserve.kernels.gpu.weight import GpuWeight
from splitserve.kernels.interface import AttentionMetadata
from splitserve.kernels.sizes import ceil_div

_GATHERED_KEYS_PER_PROGRAM = 16
_ROTATED_HEADS_AT_ONCE = 16
_MOST_GROUPED_ROWS = 64
_USUAL_HEAD_WIDTH = 128


class _Segment(NamedTuple):
    """Keys that are expanded together, out of all of a step's contexts laid end to end."""

    # These sequences have keys in the segment.
    sequences: slice
    # The first of them has this many keys in earlier segments.
    skipped_keys: int
    keys: int


def _segments(lengths: tuple[int, ...], segment_keys: int) -> Iterator[_Segment]:
    key_starts = [0, *accumulate(lengths)]
    for start in range(0, key_starts[-1], segment_keys):
        end = min(start + segment_keys, key_starts[-1])
        first = bisect_right(key_starts, start) - 1
        sequences = slice(first, bisect_left(key_starts, end))
        yield _Segment(sequences, start - key_starts[first], end - start)


class Attention:
    def __init__(self, launch: KernelLauncher, target: Target, products: Products) -> None:
        self.segment_keys = EXPANDED_KEYS
        self._launch = launch
        self._target = target
        self._products = products
        self._rope_site = cache(self._bind_rope)
        self._grouped_site = cache(self._bind_grouped)
        self._gather_site = cache(self._bind_gather)
        self._expanded_site = cache(self._bind_expanded)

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
        tokens, heads, width = q.shape
        sizes = (heads, width, norm_weight.shape[0], 2 * cos_sin.shape[1], cache.shape[1])
        site = self._rope_site(
            form_of(q), form_of(kv), form_of(cos_sin), form_of(cache), sizes, eps
        )
        site((tokens, 1, 1), q, kv, norm_weight, cos_sin, cache, slots)

    def grouped(
        self, q: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float
    ) -> Tensor:
        tokens, heads, width = q.shape
        _, block_size, groups, entry_width = cache.shape
        out = q.new_empty(tokens, heads, width)
        attend = self._grouped_site(
            form_of(q), form_of(cache), block_size, entry_width, heads // groups, width, scale
        )
        attend(
            (tokens, groups, 1),
            q,
            cache,
            metadata.block_tables,
            metadata.block_tables.stride(0),
            metadata.sequence_of,
            metadata.positions,
            metadata.query_starts,
            out,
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
        tokens, heads, width = q.shape
        _, nope, latent = key_up.form.shape
        rope = width - nope
        value_width = value_up.outputs
        tables = metadata.block_tables
        gather = self._gather_site(form_of(cache), cache.shape[1], latent, rope, q.dtype)
        attend = self._expanded_site(form_of(q), heads, nope, rope, value_width, scale)
        tile = self._expanded_tile(nope, value_width)
        out = q.new_empty(tokens, heads, value_width)
        carried = torch.empty_like(out, dtype=torch.float32)
        carried_lse = carried.new_empty(tokens * heads)
        for sequences, skipped_keys, keys in _segments(metadata.lengths, self.segment_keys):
            segment = (metadata.key_starts, sequences.start, skipped_keys, keys)
            lengths = metadata.lengths[sequences]
            latents = q.new_empty(keys, latent)
            ropes = q.new_empty(keys, rope)
            key_tiles = ceil_div(min(keys, max(lengths)), _GATHERED_KEYS_PER_PROGRAM)
            grid = (key_tiles, len(lengths), 1)
            gather(grid, cache, tables, tables.stride(0), latents, ropes, *segment)

            latents_by_head = latents[:, None].expand(-1, heads, -1)
            most_queries = max(metadata.query_counts[sequences])
            attend(
                (ceil_div(most_queries, tile.m), heads, len(lengths)),
                q,
                # No variable holds the keys and values, so they are freed before the next segment.
                self._products.linear_per_head(latents_by_head, key_up),
                ropes,
                self._products.linear_per_head(latents_by_head, value_up),
                out,
                carried,
                carried_lse,
                metadata.query_starts,
                *segment,
            )
        return out

    def _expanded_tile(self, nope: int, value_width: int) -> Tile:
        """Wider heads than the tile was chosen for need a smaller one, to fit shared memory."""
        tile = self._target.tiles.expanded
        if max(nope, value_width) <= _USUAL_HEAD_WIDTH:
            return tile
        return tile._replace(m=tile.m // 2, n=padded(tile.n // 2))

    def _bind_rope(
        self,
        q: TensorForm,
        kv: TensorForm,
        _cos_sin: TensorForm,
        cache: TensorForm,
        sizes: tuple[int, int, int, int, int],
        eps: float,
    ) -> CallSite:
        heads, width, latent, rope, block_size = sizes
        return self._launch.bind(
            rows.rope_and_cache,
            q_stride=Stride(q.strides[0]),
            q_head_stride=Stride(q.strides[1]),
            heads=heads,
            kv_stride=Stride(kv.strides[0]),
            eps=eps,
            NOPE=width - rope,
            HEADS_AT_ONCE=_ROTATED_HEADS_AT_ONCE,
            **entry_arguments(cache, block_size, latent, rope),
        )

    def _bind_grouped(
        self,
        q: TensorForm,
        cache: TensorForm,
        block_size: int,
        entry_width: int,
        group_heads: int,
        width: int,
        scale: float,
    ) -> CallSite:
        tile = self._target.tiles.expanded
        return self._launch.bind(
            attention.grouped_attention,
            stages=tile.stages,
            q_stride=Stride(q.strides[0]),
            scale=scale * LOG2_E,
            **entry_arguments(cache, block_size, latent=width, rope=0),
            FORMAT=cache_format(self._target),
            GROUP_STRIDE=cache.strides[2],
            VALUE_OFFSET=entry_width // 2,
            GROUP_HEADS=group_heads,
            M=max(min(tile.m, _MOST_GROUPED_ROWS), padded(group_heads)),
            N=tile.n,
        )

    def _bind_gather(
        self, cache: TensorForm, block_size: int, latent: int, rope: int, _dtype: torch.dtype
    ) -> CallSite:
        return self._launch.bind(
            attention.gather_entries,
            FORMAT=cache_format(self._target),
            N=_GATHERED_KEYS_PER_PROGRAM,
            **entry_arguments(cache, block_size, latent, rope),
        )

    def _bind_expanded(
        self, q: TensorForm, heads: int, nope: int, rope: int, value_width: int, scale: float
    ) -> CallSite:
        tile = self._expanded_tile(nope, value_width)
        return self._launch.bind(
            attention.expanded_attention,
            warps=tile.warps,
            stages=tile.stages,
            q_stride=Stride(q.strides[0]),
            q_head_stride=Stride(q.strides[1]),
            scale=scale * LOG2_E,
            HEADS=heads,
            NOPE=nope,
            ROPE=rope,
            VALUE=value_width,
            NOPE2=padded(nope),
            ROPE2=padded(rope),
            VALUE2=padded(value_width),
            M=tile.m,
            N=tile.n,
        )
