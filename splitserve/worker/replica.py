"""An attention replica: what its gRPC service and its reports to routers work with."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import grpc

from splitserve.engine.engine import Engine
from splitserve.errors import InvalidRequestError
from splitserve.executor.replica_executor import ReplicaExecutor
from splitserve.kvcache.blocks import BlockHashes
from splitserve.rpc.security import Security
from splitserve.rpc.validation import check_token_ids
from splitserve.text.files import TextFiles
from splitserve.v1.common_pb2 import BlockCounts, ExpertCounts, WorkerCounters
from splitserve.v1.registry_pb2 import ModelText, ReplicaInfo, ReplicaLoad
from splitserve.v1.worker_pb2 import (
    CountExpertsRequest,
    DrainWorkerReply,
    DrainWorkerRequest,
    ProbeReply,
    ProbeRequest,
)
from splitserve.v1.worker_pb2_grpc import WorkerServicer

_SCHEDULERS_COUNTERS = (
    "computed_tokens",
    "preemptions",
    "prompt_tokens",
    "hit_tokens",
    "drafted_tokens",
    "accepted_tokens",
)

Context = grpc.aio.ServicerContext[Any, Any]


@dataclass
class Replica:
    info: ReplicaInfo
    engine: Engine
    executor: ReplicaExecutor
    text: TextFiles
    security: Security
    block_bytes: tuple[int, ...]  # on all its ranks together; then of any window block
    transport: str  # what carried the latest hand-off
    is_draining: bool = False
    counters: WorkerCounters = field(default_factory=WorkerCounters)

    def load(self) -> ReplicaLoad:
        scheduler = self.engine.scheduler
        for name in _SCHEDULERS_COUNTERS:
            setattr(self.counters, name, getattr(scheduler, name))
        self.counters.late_compiles = self.executor.late_compiles
        return ReplicaLoad(
            running=len(scheduler.active),
            waiting=len(scheduler.waiting),
            kv_blocks=BlockCounts(**asdict(scheduler.pool.counts())),
            transport=self.transport,
            counters=self.counters,
            draining=self.is_draining,
        )

    def hashes(self, salt: str) -> BlockHashes:
        return BlockHashes(self.info.block_size, salt, self.info.hash_lookahead)

    async def check_identity(self, worker_id: str, context: Context) -> None:
        if worker_id != self.info.worker_id:
            message = f"This is {self.info.worker_id}, not {worker_id[:100]}."
            await context.abort(grpc.StatusCode.NOT_FOUND, message)

    def check_fits(self, tokens: Sequence[int], room: int) -> None:
        """A sequence that can never get its blocks would hold up all behind it."""
        if not tokens or len(tokens) + room > self.info.max_model_len:
            raise InvalidRequestError(
                f"{len(tokens)} tokens and {room} more do not fit this worker, which takes "
                f"1 to {self.info.max_model_len}."
            )
        check_token_ids(tokens, self.info.vocab_size, "prompt")


class WorkerService(WorkerServicer):
    def __init__(self, replica: Replica, text: ModelText, drain: Callable[[], None]) -> None:
        self._replica = replica
        self._text = text
        self._drain = drain

    async def Probe(self, request: ProbeRequest, context: Context) -> ProbeReply:
        await self._replica.check_identity(request.worker_id, context)
        return ProbeReply(
            load=self._replica.load(), text=self._text if request.wants_text else None
        )

    async def Drain(self, request: DrainWorkerRequest, context: Context) -> DrainWorkerReply:
        self._drain()
        return DrainWorkerReply()

    async def CountExperts(self, request: CountExpertsRequest, context: Context) -> ExpertCounts:
        counts = await self._replica.executor.expert_counts()
        return ExpertCounts(layers={i: ExpertCounts.Layer(tokens=n) for i, n in counts.items()})
