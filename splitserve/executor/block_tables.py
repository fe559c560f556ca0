"""Keeps sequences' block tables on the device, so that a step uploads only their new blocks."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.engine.step import Chunk
from splitserve.executor.row_cache import RowCache
from splitserve.kernels.memory import upload


class BlockTables:
    """A row may have any block ids after its sequence's own, as no kernel reads those blocks."""

    def __init__(self, device: torch.device, sequences: int = 0) -> None:
        """It has room for this many sequences. A step with more has its tables uploaded whole."""
        self._device = device
        self._rows = RowCache(sequences)
        # Each row holds this many blocks of its sequence.
        self._stored = [0] * sequences
        self._tables = torch.zeros(sequences, 0, dtype=torch.int32, device=device)

    def gather(self, chunks: list[Chunk]) -> Tensor:
        """A new tensor with each chunk's table, as wide as the longest."""
        if len(chunks) > self._rows.capacity:
            return upload(padded_rows([chunk.blocks for chunk in chunks]), np.int32, self._device)
        rows, new_rows = self._rows.assign([chunk.admission for chunk in chunks])
        for row in new_rows:
            self._stored[row] = 0
        width = max(len(chunk.blocks) for chunk in chunks)
        self._widen(width)
        self._store_new_blocks(chunks, rows)
        return self._tables[:, :width].index_select(0, upload(rows, np.int64, self._device))

    def _widen(self, width: int) -> None:
        if width > self._tables.shape[1]:
            added = max(width, 2 * self._tables.shape[1]) - self._tables.shape[1]
            self._tables = torch.nn.functional.pad(self._tables, (0, added))

    def _store_new_blocks(self, chunks: list[Chunk], rows: list[int]) -> None:
        stride = self._tables.shape[1]
        indices: list[int] = []
        blocks: list[int] = []
        for chunk, row in zip(chunks, rows, strict=True):
            stored = self._stored[row]
            if stored < len(chunk.blocks):
                indices += range(row * stride + stored, row * stride + len(chunk.blocks))
                blocks += chunk.blocks[stored:]
                self._stored[row] = len(chunk.blocks)
        if blocks:
            self._tables.view(-1).index_copy_(
                0, upload(indices, np.int64, self._device), upload(blocks, np.int32, self._device)
            )


def padded_rows(rows: list[list[int]]) -> NDArray[np.int32]:
    array = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for padded, row in zip(array, rows, strict=True):
        padded[: len(row)] = row
    return array


def slots_at(tables: Tensor, positions: Tensor, block_size: int) -> Tensor:
    """The slot of each row's position, for positions [rows] int64 that only the device knows."""
    blocks = tables.gather(1, positions[:, None] // block_size).squeeze(1)
    return blocks.long() * block_size + positions % block_size
