"""Launches the kernels that select and compress cache entries."""

import torch
from torch import Tensor

from splitserve.kernels.gpu.entries import padded
from splitserve.kernels.gpu.launch import KernelLauncher, Offset, Stride
from splitserve.kernels.gpu.sizes import INDEX_SCORES
from splitserve.kernels.gpu.source import sparse
from splitserve.kernels.interface import AttentionMetadata, Compression
from splitserve.kernels.sizes import ceil_div

# The indexer scores this many entries in a tile.
_TILE_ENTRIES = 64
# It aims for this many programs in all, and gives one token at most the second number of them.
_WANTED_PROGRAMS = 2048
_MOST_PROGRAMS_PER_TOKEN = 64
# Selection reads this many merits at a time.
_SELECTION_STEP = 2048


class SparseAttention:
    def __init__(self, launch: KernelLauncher) -> None:
        self._launch = launch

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
        """Tokens are taken in batches, so that their merits fit a bounded scratch."""
        tokens, heads, width = q.shape
        tables = metadata.block_tables
        most_entries = max(1, tables.shape[1] * block_size // ratio)
        # A token with no more than `top_k` entries keeps these indices, and so takes them all.
        chosen = torch.arange(top_k, dtype=torch.int32, device=q.device).repeat(tokens, 1)
        batch_tokens = ceil_div(INDEX_SCORES, most_entries)
        for first in range(0, tokens, batch_tokens):
            rows = slice(first, first + batch_tokens)
            positions = metadata.positions[rows]
            merits = chosen.new_empty(len(positions) * most_entries)
            programs_per_token = min(
                ceil_div(most_entries, _TILE_ENTRIES),
                _MOST_PROGRAMS_PER_TOKEN,
                ceil_div(_WANTED_PROGRAMS, len(positions)),
            )
            self._launch(
                sparse.index_merits,
                grid=(len(positions), programs_per_token),
                q=q[rows],
                weights=weights[rows].view(-1),
                tables=tables,
                table_stride=tables.stride(0),
                sequence_of=metadata.sequence_of[rows],
                positions=positions,
                cache=cache,
                block_stride=Stride(cache.stride(0)),
                out=merits,
                out_stride=Offset(most_entries),
                HEADS=heads,
                M=padded(heads),
                WIDTH=width,
                WIDTH2=padded(width),
                RATIO=ratio,
                BLOCK=block_size,
                TOP_K=top_k,
                N=_TILE_ENTRIES,
            )
            self._launch(
                sparse.top_merits,
                grid=(len(positions),),
                warps=8,
                all_merits=merits,
                stride=Offset(most_entries),
                positions=positions,
                chosen=chosen[rows],
                RATIO=ratio,
                TOP_K=top_k,
                STEP=_SELECTION_STEP,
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
        width = len(compression.norm_weight)
        self._launch(
            sparse.compress,
            grid=(len(positions),),
            raw=raw,
            raw_stride=Stride(raw.stride(0)),
            recent=recent,
            recent_stride=recent.stride(0),
            positions=positions,
            bias=compression.bias,
            norm_weight=compression.norm_weight,
            eps=compression.eps,
            cos_sin=cos_sin.view(-1),
            cache=cache,
            block_stride=Stride(cache.stride(0)),
            slots=slots,
            RAW_BLOCK=raw.shape[1],
            BLOCK=cache.shape[1],
            RATIO=len(compression.bias),
            SPANS=compression.bias.shape[1] // width,
            WIDTH=width,
            WIDTH2=padded(width),
            ROPE=2 * cos_sin.shape[1],
        )
