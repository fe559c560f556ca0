"""A decode worker's replica that has no model: it answers every step with random tokens."""

import asyncio
import math
import random
from collections.abc import Callable

from splitserve.bench.workloads import FIRST_TOKEN
from splitserve.config import WorkerConfig
from splitserve.engine.executor import ExecutorTraits
from splitserve.engine.sampling_params import SampledToken, Samples
from splitserve.engine.step import Chunk
from splitserve.kvcache.blocks import blocks_for
from splitserve.kvcache.spec import FULL, CacheSpec
from splitserve.kvcache.tiers.tier import Bytes, Rows
from splitserve.kvtransfer.endpoint import ReadResult, Source
from splitserve.kvtransfer.transport import TransferError
from splitserve.rpc.lifecycle import Supervisor
from splitserve.text.files import TextFiles
from splitserve.worker.drain import LoneDrain
from splitserve.worker.replica import LoadedReplica

WORKER_ID = "decode-no-model"

_NO_CACHE = "a worker with no model has no cache entries"


class NoModel:
    """An executor without a model. Pass its `load_replica` to `run_worker`."""

    traits = ExecutorTraits()
    peers_need_step = False
    late_compiles = 0

    def __init__(self, text: TextFiles, vocab_size: int) -> None:
        # Steps are delayed so that tokens come no faster than this.
        self.tokens_per_s = math.inf
        self.sources: list[Source] = []
        self._text = text
        self._vocab_size = vocab_size
        self._tokens: Samples = [SampledToken(token) for token in range(FIRST_TOKEN, vocab_size)]
        self._step_due = 0.0

    async def load_replica(self, config: WorkerConfig, supervisor: Supervisor) -> LoadedReplica:
        engine = config.engine
        assert engine.max_model_len
        blocks = engine.max_num_seqs * blocks_for(engine.max_model_len, engine.block_size)
        return LoadedReplica(
            worker_id=WORKER_ID,
            advertised_host=config.host,
            fingerprint="no-model",
            model_name="none",
            text=self._text,
            vocab_size=self._vocab_size,
            context_length=engine.max_model_len,
            signature={},
            engine_config=engine,
            cache=CacheSpec.of([], engine.block_size, layer_count=0),
            blocks={FULL: blocks},
            executor=self,
            drain=LoneDrain(),
            kernels="no",
            transport="none",
            ranks=[],
        )

    async def start(self, chunks: list[Chunk]) -> asyncio.Future[Samples]:
        loop = asyncio.get_running_loop()
        tokens = random.choices(self._tokens, k=sum(1 for chunk in chunks if chunk.sample))
        samples: asyncio.Future[Samples] = loop.create_future()
        self._step_due = max(loop.time(), self._step_due + len(tokens) / self.tokens_per_s)
        loop.call_at(self._step_due, samples.set_result, tokens)
        return samples

    def when_peers_need_step(self, callback: Callable[[], None]) -> None:
        """No other replica ever waits for this one."""

    async def expert_counts(self) -> dict[int, list[int]]:
        return {}

    async def checksums(self, group: str, blocks: list[int]) -> list[int]:
        raise TransferError(_NO_CACHE)

    async def read(
        self, group: str, sources: list[Source], theirs: list[int], ours: list[int]
    ) -> ReadResult:
        raise TransferError(_NO_CACHE)

    def allocate_host(self, size: int) -> Bytes:
        raise TransferError(_NO_CACHE)

    async def copy_out(self, group: str, blocks: list[int], rows: Rows) -> list[int]:
        raise TransferError(_NO_CACHE)

    async def copy_in(self, group: str, blocks: list[int], rows: Rows) -> list[list[int]]:
        raise TransferError(_NO_CACHE)
