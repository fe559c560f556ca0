"""Runs a step's chunks through the model on this rank's device."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from splitserve.config import EngineConfig
from splitserve.distributed.step_shape import StepShape
from splitserve.engine.sampling_params import Samples
from splitserve.engine.step import Chunk
from splitserve.executor.batches import BatchLayout, lay_out, sample_requests_of, shape_of
from splitserve.executor.block_tables import BlockTables
from splitserve.executor.drafter import MtpDrafter, QueuedStep
from splitserve.executor.graphs import DecodeGraphs
from splitserve.executor.sampler import make_sampler
from splitserve.kernels.memory import upload
from splitserve.kvcache.storage import KvCache
from splitserve.models.batch import Batch
from splitserve.models.decoder import Decoder

_WORD_BYTES = 4


class ModelRunner:
    def __init__(
        self,
        model: Decoder,
        cache: KvCache,
        graphs: DecodeGraphs | None = None,
        drafter: MtpDrafter | None = None,
        max_num_seqs: int = EngineConfig.max_num_seqs,
    ) -> None:
        self.model = model
        self.cache = cache
        self.device = model.kernels.device
        self._graphs = graphs
        self._drafter = drafter
        self._runtime = model.kernels.runtime
        self._sampler = make_sampler(self._runtime, max_num_seqs, model.config.vocab_size)
        self._tables = BlockTables(self.device, max_num_seqs)

    def run(self, chunks: list[Chunk], shape: StepShape | None = None) -> Samples:
        """Runs a step to its end. Only the last stage's first rank gets any tokens."""
        return self.start(chunks, shape)()

    def start(self, chunks: list[Chunk], shape: StepShape | None = None) -> Callable[[], Samples]:
        """Queues a step. The result waits until all its writes are done, and gives its tokens."""
        shape = shape or shape_of(chunks)
        self.model.collectives.pulse += 1
        with torch.inference_mode(), self._runtime.running_step():
            step, logits = self._forward(chunks, shape)
            collect = self._with_drafts(step, self._sample(logits, chunks))
        # The other ranks sample only to have the tokens on their devices.
        return self._after_device(list if self.model.coords.tp_index else collect)

    def checksums(self, group: str, blocks: list[int]) -> list[int]:
        """This rank's terms of the checksums of some complete blocks."""
        runs = self.cache.runs(group)
        pool = self.cache.pools[group].view(-1, len(runs[0]))
        # No step writes to these blocks any more, so this need not queue behind the steps.
        with self._runtime.beside_steps():
            first_rows = upload(blocks, np.int64, self.device) * len(runs)
            terms = [
                self.model.kernels.checksums(pool, first_rows + number, run.start // _WORD_BYTES)
                for number, run in enumerate(runs)
            ]
            return torch.stack(terms).sum(0).tolist()

    def make_batch(self, chunks: list[Chunk]) -> Batch:
        return lay_out(chunks, self.model).batch(shape_of(chunks), self.cache.spec, self.device)

    def _forward(self, chunks: list[Chunk], shape: StepShape) -> tuple[QueuedStep, Tensor | None]:
        if self._graphs and self._graphs.can_run(shape):
            layout = BatchLayout(chunks)
            self._fill_pending(self._graphs.load(chunks, shape), layout)
            return QueuedStep(layout, shape, None), self._graphs.replay(layout, shape)
        layout = lay_out(chunks, self.model)
        batch = layout.batch(shape, self.cache.spec, self.device, self._tables)
        self._fill_pending(batch.tokens, layout)
        return QueuedStep(layout, shape, batch), self.model.forward(batch, self.cache)

    def _fill_pending(self, tokens: Tensor, layout: BatchLayout) -> None:
        rows = layout.pending_rows()
        if rows:
            self._sampler.fill_pending(tokens, rows)

    def _sample(self, logits: Tensor | None, chunks: list[Chunk]) -> Callable[[], Samples]:
        requests = sample_requests_of(chunks)
        if logits is None or not requests:
            return list
        return self._sampler.start(logits, requests)

    def _with_drafts(
        self, step: QueuedStep, collect: Callable[[], Samples]
    ) -> Callable[[], Samples]:
        if self._drafter is None:
            return collect
        add_drafts = self._drafter.follow(step, self._sampler, self._tables, self._graphs)
        return lambda: add_drafts(collect())

    def _after_device(self, collect: Callable[[], Samples]) -> Callable[[], Samples]:
        """Makes `collect` wait for all that has been queued on the device so far."""
        wait = self._runtime.fence()

        def wait_and_collect() -> Samples:
            wait()
            return collect()

        return wait_and_collect
