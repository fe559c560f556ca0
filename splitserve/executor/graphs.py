"""Decode steps of a few fixed sizes, which read static buffers so that they can be replayed.

On a GPU they are CUDA graphs. The native CPU backend records its calls in the same way.
"""

from bisect import bisect_left
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.distributed.step_shape import StepShape
from splitserve.engine.step import Chunk
from splitserve.executor.batches import BatchLayout, padded_rows, window_rows
from splitserve.kernels.interface import AttentionMetadata
from splitserve.kernels.memory import upload
from splitserve.kvcache.blocks import BlockTable, blocks_for
from splitserve.kvcache.spec import FULL, CacheGroup
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch
from splitserve.models.decoder import Decoder


class DecodeGraphs:
    """Each token is a row with a block table of its own, so a draft is like any other token.

    A step is padded to the next size. Padding rows write to and read from each pool's last block,
    which no sequence is then given.
    """

    def __init__(self, model: Decoder, cache: KvCache, sizes: list[int], context: int) -> None:
        self._model = model
        self._cache = cache
        self._sizes = sizes
        self._device = model.kernels.device
        largest = sizes[-1]
        # An idle replica pads too, because it must replay the same size as the others.
        self._has_padding = len(sizes) < largest or model.coords.layout.dp > 1
        spare = {name: [len(pool) - 1] for name, pool in cache.pools.items()}
        windows = {group.name: BlockTable(0, spare[group.name]) for group in cache.spec.sliding}
        self._padding = Chunk([0], 0, spare[FULL], windows=windows)

        zeros = partial(torch.zeros, device=self._device)
        self._row_numbers = torch.arange(largest + 1, device=self._device)
        self._query_starts = self._row_numbers.int()
        # These are each row's token, position and slot, and whether it is padding.
        self._inputs = zeros(4, largest, dtype=torch.int64)
        self._tables = zeros(largest, blocks_for(context, cache.spec.block_size), dtype=torch.int32)
        # A window's row has its first block's number, the blocks in reach, and the token's own.
        self._window_tables = {
            group.name: zeros(largest, group.reach_blocks + 2, dtype=torch.int32)
            for group in cache.spec.sliding
        }
        self._hidden = model.new_hidden(largest).zero_()
        self._output = self._hidden
        if model.coords.is_last_stage:
            self._output = torch.empty(largest, model.config.vocab_size, device=self._device)

        self._load_rows([], largest)
        capture = model.kernels.runtime.capture
        with torch.inference_mode():
            # The largest is captured first, so that the others can reuse its memory.
            self._graphs = {size: capture(partial(self._step, size)) for size in reversed(sizes)}
        model.reset_expert_counts()

    def can_run(self, shape: StepShape) -> bool:
        return shape.wants_logits and not shape.has_prompts and shape.tokens <= self._sizes[-1]

    def load(self, chunks: list[Chunk], shape: StepShape) -> Tensor:
        """Writes a step's inputs to the static buffers, and returns the one for its tokens."""
        size = self._size_for(shape)
        self._load_rows(chunks, size)
        return self._inputs[0, :size]

    def replay(self, layout: BatchLayout, shape: StepShape) -> Tensor | None:
        """Runs the loaded step. The last stage gets logits, which the next step may overwrite."""
        size = self._size_for(shape)
        coords = self._model.coords
        if not coords.is_first_stage:
            self._model.collectives.receive_from_previous_stage(self._hidden[:size])
        self._graphs[size]()
        if not coords.is_last_stage:
            self._model.collectives.send_to_next_stage(self._output[:size].clone())
            return None
        rows = layout.logit_rows()
        if rows == list(range(len(rows))):
            return self._output[: len(rows)]
        return self._output[upload(rows, np.int64, self._device)]

    def _size_for(self, shape: StepShape) -> int:
        # Replicas that share experts have agreed on the shape, and so replay the same size.
        return self._sizes[bisect_left(self._sizes, shape.tokens)]

    def _load_rows(self, chunks: list[Chunk], size: int) -> None:
        block_size = self._cache.spec.block_size
        padding = [self._padding] * (size - sum(len(chunk.tokens) for chunk in chunks))
        inputs = []
        # Each row's chunk, and the number of the block that its token is in.
        rows = []
        for chunk in chunks + padding:
            for position, token in enumerate(chunk.tokens, chunk.start):
                block, offset = divmod(position, block_size)
                slot = chunk.blocks[block] * block_size + offset
                inputs.append((token, position, slot, chunk is self._padding))
                rows.append((chunk, block))
        self._inputs[:, :size] = upload(inputs, np.int64, self._device).T
        self._store(self._tables, padded_rows([chunk.blocks[: block + 1] for chunk, block in rows]))
        for group in self._cache.spec.sliding:
            tables = [_reached_blocks(group, chunk, block) for chunk, block in rows]
            self._store(self._window_tables[group.name], window_rows(tables))

    def _store(self, static: Tensor, rows: NDArray[np.int32]) -> None:
        static[: rows.shape[0], : rows.shape[1]] = upload(rows, np.int32, self._device)

    def _step(self, size: int) -> None:
        tokens, wide_positions, slots, is_padding = self._inputs[:, :size]
        positions = wide_positions.int()
        metadata = AttentionMetadata(
            block_tables=self._tables[:size],
            query_starts=self._query_starts[: size + 1],
            sequence_of=self._query_starts[:size],
            positions=positions,
        )
        batch = Batch(
            tokens=tokens,
            positions=positions,
            slots=slots,
            absorbed=metadata,
            expanded=None,
            logit_rows=self._row_numbers[:size],
            step_shape=StepShape(size, has_prompts=False, wants_logits=True),
            is_padding=is_padding.bool() if self._has_padding else None,
            window_tables={name: tables[:size] for name, tables in self._window_tables.items()},
        )
        hidden = None if self._model.coords.is_first_stage else self._hidden[:size]
        output = self._model.compute(batch, self._cache, hidden)
        if output is not None:
            self._output[:size] = output


def _reached_blocks(group: CacheGroup, chunk: Chunk, block: int) -> BlockTable:
    """The blocks of a sliding window that a token in the chunk's block number `block` reads."""
    table = chunk.window(group.name).since(block - group.reach_blocks)
    return BlockTable(table.first, table.blocks[: block + 1 - table.first])
