"""What `run_worker` needs of a loaded model. It needs no torch, so tests can make up their own."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from splitserve.config import EngineConfig, WorkerConfig
from splitserve.engine.executor import Executor
from splitserve.kvcache.spec import CacheSpec
from splitserve.kvtransfer.endpoint import BlockMemory
from splitserve.rpc.lifecycle import Supervisor
from splitserve.text.files import TextFiles
from splitserve.v1.common_pb2 import RankStatus
from splitserve.worker.drain import Drain


class WorkerExecutor(Executor, BlockMemory, Protocol):
    """Runs steps, holds the cache's memory, and counts what operators ask about."""

    @property
    def late_compiles(self) -> int:
        """The kernels that had to be compiled while serving."""

    async def expert_counts(self) -> dict[int, list[int]]:
        """The tokens routed to each expert so far, by layer."""


@dataclass(frozen=True)
class LoadedReplica:
    """One attention replica of a worker, ready to compute."""

    worker_id: str
    # Other hosts reach this replica by this name or address.
    advertised_host: str
    model_name: str
    # This names the weights, so that an answer is resumed only on the same ones.
    fingerprint: str
    text: TextFiles
    vocab_size: int
    context_length: int
    # Another worker can use this one's blocks only if its signature is the same.
    signature: Mapping[str, str]
    # These settings have the backend's defaults applied.
    engine_config: EngineConfig
    cache: CacheSpec
    # The number of blocks that sequences can be given, by cache group.
    blocks: Mapping[str, int]
    executor: WorkerExecutor
    drain: Drain
    # The rest is for status reports.
    kernels: str
    transport: str
    ranks: list[RankStatus]
    # This is logged if a read takes TCP. It is empty if nothing faster is to be expected.
    tcp_warning: str = ""
    # If a prefill worker has no room to turn to decode, this says so, with the remedy.
    why_not_decode: str | None = None


ReplicaLoader = Callable[[WorkerConfig, Supervisor], Awaitable[LoadedReplica]]
