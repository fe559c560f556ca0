"""Queues steps on a GPU without waiting for it. Under Triton's interpreter it runs on a CPU."""

import contextlib

import numpy as np
import torch
from torch import Tensor

from splitserve.engine.device_sampler import start_sampling
from splitserve.engine.graphs import DecodeGraphs
from splitserve.engine.runner import Collect, Runner, draws_of, round_of, upload
from splitserve.engine.sampling import Token
from splitserve.engine.sequence import Chunk
from splitserve.kernels.gpu.backend import TritonKernels
from splitserve.model.batch import Round
from splitserve.model.cache import KvCache
from splitserve.model.deepseek import DeepSeek


class DeviceRunner(Runner):
    """Every tensor-parallel rank samples, so each has the tokens that the next step takes in."""

    is_asynchronous = True

    def __init__(self, model: DeepSeek, cache: KvCache) -> None:
        super().__init__(model, cache)
        assert isinstance(model.kernels, TritonKernels)
        self.graphs: DecodeGraphs | None = None
        self._kernels = model.kernels
        self._is_gpu = self.device.type == "cuda"
        self._side_stream = torch.cuda.Stream(self.device) if self._is_gpu else None
        self._drawn = torch.zeros(1, dtype=torch.int64, device=self.device)
        model.collectives.shares_logits = True

    def start(self, chunks: list[Chunk], round: Round | None = None) -> Collect:
        """The result waits until all the step's writes are done, and gives its tokens."""
        collect: Collect = list
        self.model.collectives.pulse += 1
        with torch.inference_mode():
            logits = self._forward(chunks, round or round_of(chunks))
            if logits is not None and (draws := draws_of(chunks)):
                self._drawn, collect = start_sampling(self._kernels, logits, draws)
        self.late_compiles = self._kernels.launch.late_compiles
        if not self._is_gpu:
            return collect
        done = torch.cuda.Event(blocking=True)  # sleeps, where the default would spin a core
        done.record(torch.cuda.current_stream(self.device))

        def wait() -> list[Token | None]:
            done.synchronize()
            return collect()

        return wait

    def checksums(self, blocks: list[int]) -> list[int]:
        """These blocks are complete, so it need not queue behind the steps."""
        with torch.cuda.stream(self._side_stream) if self._is_gpu else contextlib.nullcontext():
            return super().checksums(blocks)

    def _forward(self, chunks: list[Chunk], round: Round) -> Tensor | None:
        if not self.graphs or round.has_prompts or not round.wants_logits:
            batch = self.make_batch(chunks, round)
            self._resolve(batch.tokens)
            return self.model.forward(batch, self.cache)
        logits = self.graphs.run(chunks, round, self._resolve)
        rows = [row for row, chunk in enumerate(chunks) if chunk.draws]
        if logits is None or len(rows) == len(chunks):
            return logits
        return logits[upload(rows, np.int64, self.device)]

    def _resolve(self, tokens: Tensor) -> None:
        """Puts in the tokens that the host has not seen yet."""
        tokens.copy_(torch.where(tokens < 0, self._drawn[(~tokens).clamp(min=0)], tokens))
