"""Launches the kernels that select and compress cache entries."""

import torch
from torch import Tensor

from splitserve.kernels.gpu.attention import padded
from splitserve.kernels.gpu.backend import INDEX_SCORES
from splitserve.kernels.gpu.launch import KernelLauncher, Offset, Stride
from splitserve.kernels.gpu.source import sparse
from splitserve.kernels.interface import AttentionMetadata, Compression
from splitserve.kernels.sizes import ceil_div

_ENTRIES, _MOST_SHARES, _PROGRAMS = 64, 64, 2048
_STEP = 2048


class Sparse:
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
        (tokens, heads, width), tables = q.shape, metadata.block_tables
        most = max(1, tables.shape[1] * block_size // ratio)
        chosen = torch.arange(top_k, dtype=torch.int32, device=q.device).repeat(tokens, 1)
        together = ceil_div(INDEX_SCORES, most)
        for first in range(0, tokens, together):
            rows = slice(first, first + together)
            positions = metadata.positions[rows]
            merits = chosen.new_empty(len(positions) * most)
            shares = min(
                ceil_div(most, _ENTRIES), _MOST_SHARES, ceil_div(_PROGRAMS, len(positions))
            )
            self._launch(
                sparse.index_merits,
                (len(positions), shares),
                q[rows],
                weights[rows].view(-1),
                tables,
                tables.stride(0),
                metadata.sequence_of[rows],
                positions,
                cache,
                Stride(cache.stride(0)),
                merits,
                Offset(most),
                HEADS=heads,
                M=padded(heads),
                WIDTH=width,
                WIDTH2=padded(width),
                RATIO=ratio,
                BLOCK=block_size,
                TOP_K=top_k,
                N=_ENTRIES,
            )
            self._launch(
                sparse.top_merits,
                (len(positions),),
                merits,
                Offset(most),
                positions,
                chosen[rows],
                warps=8,
                RATIO=ratio,
                TOP_K=top_k,
                STEP=_STEP,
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
        width = len(how.norm_weight)
        self._launch(
            sparse.compress,
            (len(positions),),
            raw,
            Stride(raw.stride(0)),
            recent,
            recent.stride(0),
            positions,
            how.bias,
            how.norm_weight,
            how.eps,
            cos_sin.view(-1),
            cache,
            Stride(cache.stride(0)),
            slots,
            RAW_BLOCK=raw.shape[1],
            BLOCK=cache.shape[1],
            RATIO=len(how.bias),
            SPANS=how.bias.shape[1] // width,
            WIDTH=width,
            WIDTH2=padded(width),
            ROPE=2 * cos_sin.shape[1],
        )
