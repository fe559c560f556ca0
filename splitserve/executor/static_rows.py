"""The inputs of a graph, at fixed addresses: a row for each token, with its own block table."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from splitserve.distributed.step_shape import StepShape
from splitserve.engine.step import Chunk
from splitserve.executor.batches import window_rows
from splitserve.executor.block_tables import BlockTables, slots_at
from splitserve.kernels.interface import AttentionMetadata
from splitserve.kernels.memory import upload
from splitserve.kvcache.blocks import BlockTable, blocks_for
from splitserve.kvcache.spec import FULL, CacheGroup
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch

# No sequence has this number, so all padding rows can share it.
_PADDING_ADMISSION = -1


class StaticRows:
    """Padding rows write to and read from each pool's last block, which no sequence is given."""

    def __init__(self, cache: KvCache, most_rows: int, context: int, has_padding: bool) -> None:
        self._spec = cache.spec
        self._device = cache.region.device
        self._has_padding = has_padding
        spare = {name: [len(pool) - 1] for name, pool in cache.pools.items()}
        windows = {group.name: BlockTable(0, spare[group.name]) for group in cache.spec.sliding}
        self._padding = Chunk([0], 0, spare[FULL], windows=windows, admission=_PADDING_ADMISSION)
        self._kept_tables = BlockTables(self._device, most_rows)

        zeros = partial(torch.zeros, device=self._device)
        self._row_numbers = torch.arange(most_rows + 1, device=self._device)
        self._query_starts = self._row_numbers.int()
        # These are each row's token, position and slot, and whether it is padding.
        self._inputs = zeros(4, most_rows, dtype=torch.int64)
        self.tokens = self._inputs[0]
        width = blocks_for(context, cache.spec.block_size)
        self._tables = zeros(most_rows, width, dtype=torch.int32)
        # A window's row has its first block's number, the blocks in reach, and the token's own.
        self._window_tables = {
            group.name: zeros(most_rows, group.reach_blocks + 2, dtype=torch.int32)
            for group in cache.spec.sliding
        }
        self.load([], most_rows)

    def load(self, chunks: list[Chunk], size: int) -> None:
        """Gives the first rows to the chunks' tokens, and pads them to `size`."""
        block_size = self._spec.block_size
        padding = [self._padding] * (size - sum(len(chunk.tokens) for chunk in chunks))
        inputs: list[int] = []
        chunk_of_row = []
        block_of_row = []
        for chunk in chunks + padding:
            for position, token in enumerate(chunk.tokens, chunk.start):
                block, offset = divmod(position, block_size)
                slot = chunk.blocks[block] * block_size + offset
                inputs += (token, position, slot, chunk is self._padding)
                chunk_of_row.append(chunk)
                block_of_row.append(block)
        self._inputs[:, :size] = upload(inputs, np.int64, self._device).view(size, -1).T
        _store(self._tables, self._kept_tables.gather(chunk_of_row))
        for group in self._spec.sliding:
            tables = list(map(partial(_reached_blocks, group), chunk_of_row, block_of_row))
            uploaded = upload(window_rows(tables), np.int32, self._device)
            _store(self._window_tables[group.name], uploaded)

    def move(self, tokens: Tensor, positions: Tensor) -> None:
        """Gives the first rows other tokens and positions in the full group's same tables."""
        slots = slots_at(self._tables[: len(tokens)], positions, self._spec.block_size)
        self._inputs[:3, : len(tokens)] = torch.stack([tokens, positions, slots])

    def batch(self, size: int, wants_logits: bool = True, is_replayed: bool = True) -> Batch:
        tokens, wide_positions, slots, is_padding = self._inputs[:, :size]
        positions = wide_positions.int()
        metadata = AttentionMetadata(
            block_tables=self._tables[:size],
            query_starts=self._query_starts[: size + 1],
            sequence_of=self._query_starts[:size],
            positions=positions,
        )
        return Batch(
            tokens=tokens,
            positions=positions,
            slots=slots,
            absorbed=metadata,
            expanded=None,
            logit_rows=self._row_numbers[: size if wants_logits else 0],
            step_shape=StepShape(size, has_prompts=False, wants_logits=wants_logits),
            is_padding=is_padding.bool() if self._has_padding else None,
            is_replayed=is_replayed,
            window_tables={name: tables[:size] for name, tables in self._window_tables.items()},
        )


def _store(static: Tensor, rows: Tensor) -> None:
    width = min(static.shape[1], rows.shape[1])
    static[: len(rows), :width] = rows[:, :width]


def _reached_blocks(group: CacheGroup, chunk: Chunk, block: int) -> BlockTable:
    """The blocks of a sliding window that a token in the chunk's block number `block` reads."""
    table = chunk.window(group.name).since(block - group.reach_blocks)
    return BlockTable(table.first, table.blocks[: block + 1 - table.first])
