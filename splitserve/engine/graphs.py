"""Decode steps of a few fixed sizes, which read static buffers so that a GPU can replay them."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from splitserve.blocks import blocks_for
from splitserve.engine.runner import block_tables, upload
from splitserve.engine.sequence import Chunk
from splitserve.kernels.interface import Pages
from splitserve.model.batch import Batch, Round
from splitserve.model.cache import KvCache
from splitserve.model.deepseek import DeepSeek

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
    """Padding rows write to and read from the cache's last block, which no sequence is given."""

    def __init__(
        self, model: DeepSeek, cache: KvCache, sizes: list[int], context: int, capture: Capture
    ) -> None:
        self._model, self._cache, self._sizes = model, cache, sizes
        self._device = device = model.kernels.device
        most, block_size = sizes[-1], cache.spec.block_size
        self._padding = Chunk([0], 0, [len(cache.memory) - 1], None)
        self._rows = torch.arange(most + 1, device=device)
        self._inputs = self._rows.new_zeros(4, most)  # token, position, slot, whether it pads
        self._tables = self._rows.new_zeros(
            most, blocks_for(context, block_size), dtype=torch.int32
        )
        self._hidden = self._output = model.new_hidden(most).zero_()
        if model.place.is_last_stage:
            self._output = self._hidden.new_empty(
                most, model.config.vocab_size, dtype=torch.float32
            )
        self._fill([], most)
        with torch.inference_mode():  # largest first, so that the others reuse its memory
            self._graphs = {size: capture(partial(self._step, size)) for size in reversed(sizes)}

    def run(
        self, chunks: list[Chunk], round: Round, resolve: Callable[[Tensor], None]
    ) -> Tensor | None:
        """On the last stage, a row of logits for each chunk. The next step overwrites them."""
        # Replicas that share experts agree on `round`, and so replay the same size.
        size = self._sizes[bisect_left(self._sizes, round.tokens)]
        place, collectives = self._model.place, self._model.collectives
        self._fill(chunks, size)
        resolve(self._inputs[0, :size])
        if not place.is_first_stage:
            collectives.receive_from_previous_stage(self._hidden[:size])
        self._graphs[size]()
        if place.is_last_stage:
            return self._output[: len(chunks)]
        collectives.send_to_next_stage(self._output[:size].clone())
        return None

    def _fill(self, chunks: list[Chunk], size: int) -> None:
        block = self._cache.spec.block_size
        padded = chunks + [self._padding] * (size - len(chunks))
        columns = [
            (c.tokens[0], c.start, c.blocks[c.start // block] * block + c.start % block,
             c is self._padding)
            for c in padded
        ]  # fmt: skip
        self._inputs[:, :size] = upload(columns, np.int64, self._device).T
        tables = upload(block_tables([c.blocks for c in padded]), np.int32, self._device)
        self._tables[:size, : tables.shape[1]] = tables

    def _step(self, size: int) -> None:
        tokens, positions, slots, is_padding = self._inputs[:, :size]
        positions, rows = positions.int(), self._rows[: size + 1].int()
        batch = Batch(
            tokens, positions, slots, Pages(self._tables[:size], rows, rows[:size], positions),
            None, self._rows[:size], Round(size, False, True), is_padding.bool(),
        )  # fmt: skip
        hidden = None if self._model.place.is_first_stage else self._hidden[:size]
        if (output := self._model.compute(batch, self._cache, hidden)) is not None:
            self._output[:size] = output
