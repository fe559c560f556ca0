"""Runs a step's chunks through the model on this process's device."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from splitserve.engine.sampling_params import Token
from splitserve.engine.sequence import Chunk
from splitserve.executor import batches
from splitserve.executor.batches import draws_of, shape_of, upload
from splitserve.executor.graphs import DecodeGraphs
from splitserve.executor.sampler import sample
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch, StepShape
from splitserve.models.decoder import Decoder

if TYPE_CHECKING:
    from splitserve.executor.drafter import MtpDrafter

Collect = Callable[[], list[Token | None]]


class ModelRunner:
    is_asynchronous = False
    late_compiles = 0

    def __init__(self, model: Decoder, cache: KvCache) -> None:
        self.model = model
        self.cache = cache
        self.device = model.kernels.device
        self.graphs: DecodeGraphs | None = None
        self.drafter: MtpDrafter | None = None
        self._latest: list[Token | None] = []

    def run(self, chunks: list[Chunk], step_shape: StepShape | None = None) -> list[Token | None]:
        """On the rank that samples, one answer for each draw, in order."""
        return self.start(chunks, step_shape)()

    def start(self, chunks: list[Chunk], step_shape: StepShape | None = None) -> Collect:
        """The result waits until all the step's writes are done, and gives its tokens."""
        step_shape = step_shape or shape_of(chunks)
        self.model.collectives.pulse += 1
        with torch.inference_mode():
            collect = self.sample(self._forward(chunks, step_shape), chunks)
            if self.drafter is None:
                return collect
            answers = self.drafter.follow(chunks, collect(), step_shape)
        return self._once_done(lambda: answers)

    def sample(self, logits: Tensor | None, chunks: list[Chunk]) -> Collect:
        if logits is None:
            return list
        rows = zip(logits.numpy(), draws_of(chunks), strict=True)
        self._latest = answers = [sample(row, draw) for row, draw in rows]
        return lambda: answers

    def enter_thread(self) -> None:
        """Each thread that uses the runner calls this first."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def checksums(self, blocks: list[int], is_window: bool = False) -> list[int]:
        """This rank's terms of the blocks' checksums."""
        indices, cache = upload(blocks, np.int64, self.device), self.cache
        first_word = cache.piece(is_window, cache.layers).start // 4
        return self.model.kernels.checksums(cache.pools[is_window], indices, first_word).tolist()

    def make_batch(self, chunks: list[Chunk], step_shape: StepShape | None = None) -> Batch:
        step_shape, spec = step_shape or shape_of(chunks), self.cache.spec
        return batches.make_batch(chunks, self._absorbs(chunks), step_shape, spec, self.device)

    def first_rows(self, chunks: list[Chunk]) -> list[int]:
        return batches.first_rows(chunks, self._absorbs(chunks))

    def _absorbs(self, chunks: list[Chunk]) -> list[bool]:
        """Drafts always do, as they would in a graph."""
        absorbs = self.model.absorbs
        return [absorbs(len(c.tokens) - c.drafted, c.start + len(c.tokens)) for c in chunks]

    def _forward(self, chunks: list[Chunk], step_shape: StepShape) -> Tensor | None:
        if self.graphs and self.graphs.suit(step_shape):
            return self.graphs.run(chunks, step_shape, self._resolve)
        batch = self.make_batch(chunks, step_shape)
        self._resolve(batch.tokens)
        return self.model.forward(batch, self.cache)

    def _resolve(self, tokens: Tensor) -> None:
        """Puts in the tokens that the step before drew, which the scheduler has not seen yet."""
        ids = tokens.numpy()
        for row in np.flatnonzero(ids < 0):
            ids[row] = token.id if (token := self._latest[~ids[row]]) else 0

    def _once_done(self, collect: Collect) -> Collect:
        return collect
