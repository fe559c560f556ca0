"""Queues steps on a GPU without waiting for it. Under Triton's interpreter it runs on a CPU."""

import contextlib

import torch
from torch import Tensor

from splitserve.engine.sampling_params import Token
from splitserve.engine.sequence import Chunk
from splitserve.executor.batches import draws_of
from splitserve.executor.device_sampler import start_sampling
from splitserve.executor.runner import Collect, ModelRunner
from splitserve.kernels.gpu.backend import TritonKernels
from splitserve.kvcache.storage import KvCache
from splitserve.models.decoder import Decoder


class DeviceModelRunner(ModelRunner):
    """Every tensor-parallel rank samples, so each has the tokens that the next step takes in."""

    is_asynchronous = True

    def __init__(self, model: Decoder, cache: KvCache) -> None:
        super().__init__(model, cache)
        assert isinstance(model.kernels, TritonKernels)
        self._kernels = model.kernels
        self._is_gpu = self.device.type == "cuda"
        self._side_stream = torch.cuda.Stream(self.device) if self._is_gpu else None
        self._drawn = torch.zeros(1, dtype=torch.int64, device=self.device)
        model.collectives.shares_logits = True

    def sample(self, logits: Tensor | None, chunks: list[Chunk]) -> Collect:
        collect: Collect = list
        if logits is not None and (draws := draws_of(chunks)):
            self._drawn, collect = start_sampling(self._kernels, logits, draws)
        return self._once_done(collect)

    def _once_done(self, collect: Collect) -> Collect:
        self.late_compiles = self._kernels.launch.late_compiles
        if not self._is_gpu:
            return collect
        done = torch.cuda.Event(blocking=True)  # sleeps, where the default would spin a core
        done.record(torch.cuda.current_stream(self.device))

        def wait() -> list[Token | None]:
            done.synchronize()
            return collect()

        return wait

    def checksums(self, blocks: list[int], is_window: bool = False) -> list[int]:
        """These blocks are complete, so it need not queue behind the steps."""
        with torch.cuda.stream(self._side_stream) if self._is_gpu else contextlib.nullcontext():
            return super().checksums(blocks, is_window)

    def _resolve(self, tokens: Tensor) -> None:
        tokens.copy_(torch.where(tokens < 0, self._drawn[(~tokens).clamp(min=0)], tokens))
