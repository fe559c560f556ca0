"""Decode steps of a few fixed sizes, which read static buffers so that they can be replayed."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from splitserve.engine.sequence import Chunk, Window
from splitserve.executor.batches import block_tables, logit_rows, upload
from splitserve.kernels.interface import AttentionMetadata
from splitserve.kvcache.blocks import blocks_for
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch, StepShape
from splitserve.models.decoder import Decoder

Work = Callable[[], None]
Capture = Callable[[Work], Work]  # gives something that does the work again


def capture_on(device: torch.device) -> Capture:
    if device.type != "cuda":
        return lambda work: work
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def capture(work: Work) -> Work:
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            work()  # libraries set themselves up at first use, which cannot be captured
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's and UCX's, go on calling the driver meanwhile.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

    return capture


class DecodeGraphs:
    """Each token is a row with a table of its own, so a draft is like any other.

    Padding rows write to and read from the cache's last block, which no sequence is then given.
    """

    def __init__(
        self, model: Decoder, cache: KvCache, sizes: list[int], context: int, capture: Capture
    ) -> None:
        self._model, self._cache, self._sizes = model, cache, sizes
        self._device = device = model.kernels.device
        most, block_size = sizes[-1], cache.spec.block_size
        spare = Window(0, [len(cache.pools[-1]) - 1])
        self._padding = Chunk([0], 0, [len(cache.memory) - 1], None, window=spare)
        self._pads = len(sizes) < most or model.coords.layout.dp > 1
        self._rows = torch.arange(most + 1, device=device)
        self._starts = self._rows.int()
        self._inputs = self._rows.new_zeros(4, most)  # token, position, slot, whether it pads
        self._tables = self._rows.new_zeros(
            most, blocks_for(context, block_size), dtype=torch.int32
        )
        self._windows = self._tables.new_zeros(most, cache.spec.reach_blocks + 2)
        self._hidden = self._output = model.new_hidden(most).zero_()
        if model.coords.is_last_stage:
            self._output = self._hidden.new_empty(
                most, model.config.vocab_size, dtype=torch.float32
            )
        self._fill([], most)
        with torch.inference_mode():  # largest first, so that the others reuse its memory
            self._graphs = {size: capture(partial(self._step, size)) for size in reversed(sizes)}
        for counts in model.expert_counts().values():
            counts.zero_()

    def suit(self, step_shape: StepShape) -> bool:
        return (
            step_shape.wants_logits
            and not step_shape.has_prompts
            and step_shape.tokens <= self._sizes[-1]
        )

    def run(
        self, chunks: list[Chunk], step_shape: StepShape, resolve: Callable[[Tensor], None]
    ) -> Tensor | None:
        """On the last stage, a row of logits for each draw. The next step may overwrite them."""
        # Replicas that share experts agree on `step_shape`, and so replay the same size.
        size = self._sizes[bisect_left(self._sizes, step_shape.tokens)]
        coords, collectives = self._model.coords, self._model.collectives
        self._fill(chunks, size)
        resolve(self._inputs[0, :size])
        if not coords.is_first_stage:
            collectives.receive_from_previous_stage(self._hidden[:size])
        self._graphs[size]()
        if coords.is_last_stage:
            rows = logit_rows(chunks, [True] * len(chunks))
            if rows == list(range(len(rows))):
                return self._output[: len(rows)]
            return self._output[upload(rows, np.int64, self._device)]
        collectives.send_to_next_stage(self._output[:size].clone())
        return None

    def _fill(self, chunks: list[Chunk], size: int) -> None:
        block = self._cache.spec.block_size
        rows = [(c, token, at) for c in chunks for at, token in enumerate(c.tokens, c.start)]
        rows += [(self._padding, 0, 0)] * (size - len(rows))
        columns = [
            (token, at, c.blocks[at // block] * block + at % block, c is self._padding)
            for c, token, at in rows
        ]
        self._inputs[:, :size] = upload(columns, np.int64, self._device).T
        self._set(self._tables, [c.blocks[: at // block + 1] for c, _, at in rows])
        if self._cache.spec.window:
            self._set(self._windows, [self._reached(c, at // block) for c, _, at in rows])

    def _reached(self, chunk: Chunk, last: int) -> list[int]:
        held_from, blocks = chunk.window or (0, chunk.blocks)
        first = max(0, last - self._cache.spec.reach_blocks)
        return [first, *blocks[first - held_from : last + 1 - held_from]]

    def _set(self, static: Tensor, rows: list[list[int]]) -> None:
        tables = upload(block_tables(rows), np.int32, self._device)
        static[: len(rows), : tables.shape[1]] = tables

    def _step(self, size: int) -> None:
        tokens, positions, slots, is_padding = self._inputs[:, :size]
        positions, rows = positions.int(), self._starts[: size + 1]
        batch = Batch(
            tokens,
            positions,
            slots,
            AttentionMetadata(self._tables[:size], rows, rows[:size], positions),
            None,
            self._rows[:size],
            StepShape(size, False, True),
            is_padding.bool() if self._pads else None,
            self._windows[:size],
        )
        hidden = None if self._model.coords.is_first_stage else self._hidden[:size]
        if (output := self._model.compute(batch, self._cache, hidden)) is not None:
            self._output[:size] = output
