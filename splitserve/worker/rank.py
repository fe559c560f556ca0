"""One rank: the model, its cache and its transport, each worked from a thread of its own."""

import asyncio
import ctypes
import sys
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from splitserve.engine.runner import Runner
from splitserve.engine.sampling import Draw, Sampling, Token
from splitserve.engine.sequence import Chunk
from splitserve.errors import UserError
from splitserve.kernels.select import select_kernels
from splitserve.kvtransfer.choose import choose_transport
from splitserve.kvtransfer.transport import Peer
from splitserve.model.cache import KvCache
from splitserve.model.checkpoint import Checkpoint
from splitserve.model.deepseek import DeepSeek
from splitserve.model.weights import CheckpointReader, Progress
from splitserve.worker.settings import WorkerSettings
from splitserve.worker.sizing import Sizing


class Rank:
    def __init__(
        self,
        name: str,
        settings: WorkerSettings,
        checkpoint: Checkpoint,
        sizing: Sizing,
        advertised_host: str,
        progress: Progress,
    ) -> None:
        choice = choose_transport(settings.transport, settings.host, settings.ucx_devices)
        kernels = select_kernels(settings.kernels, getattr(torch, sizing.dtype), sizing.threads)
        cache = KvCache(sizing.cache, sizing.blocks)
        self.kernels_name, self.transport_kind = kernels.name, choice.kind
        self.transport = choice.open(name, cache.memory, settings.host, advertised_host)
        read = CheckpointReader(checkpoint, progress)
        model = DeepSeek(checkpoint.config, kernels, read, sizing.context_length)
        _keep_freed_memory()
        self._runner = Runner(model, cache)
        self._steps = ThreadPoolExecutor(1, "step")
        self._checksums = ThreadPoolExecutor(1, "checksum")
        trial = Chunk([0], 0, [0], Draw(Sampling(max_tokens=1), 1, 1, []))
        if self._steps.submit(self._runner.run, [trial]).result() == [None]:
            raise UserError(
                f"The weights in {checkpoint.folder} give NaN, so they are damaged. "
                "Download or copy the checkpoint again."
            )

    def execute(self, chunks: list[Chunk]) -> asyncio.Future[list[Token | None]]:
        return asyncio.wrap_future(self._steps.submit(self._runner.run, chunks))

    def checksums(self, blocks: list[int]) -> asyncio.Future[list[int]]:
        return asyncio.wrap_future(self._checksums.submit(self._runner.checksums, blocks))

    def read(self, peer: Peer, theirs: list[int], ours: list[int]) -> Future[None]:
        size = self._runner.cache.spec.block_bytes
        spans = np.array([(a, b, 1) for a, b in zip(theirs, ours, strict=True)], np.int64) * size
        return self.transport.read(peer, spans)


def _keep_freed_memory() -> None:
    """Stops glibc from returning each step's activations, only to fault them in again."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(trim_threshold, 256 << 20)
        libc.mallopt(mmap_threshold, 32 << 20)
