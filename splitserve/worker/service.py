"""The Worker service, which routers call on either role: probes, drains and expert counts."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import grpc

from splitserve.engine.engine import Engine
from splitserve.engine.messages import costs_to_message
from splitserve.kvtransfer.endpoint import TransferStats
from splitserve.rpc.validation import check_identity
from splitserve.telemetry.output import dropped_lines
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
from splitserve.worker.replica import LoadedReplica

Context = grpc.aio.ServicerContext[Any, Any]


class WorkerService(WorkerServicer):
    def __init__(
        self, info: ReplicaInfo, replica: LoadedReplica, engine: Engine, transfers: TransferStats
    ) -> None:
        self.info = info
        self.text = ModelText(
            tokenizer_json=replica.text.tokenizer_json,
            chat_template=replica.text.chat_template,
            special_tokens=replica.text.special_tokens,
            eos_token_ids=replica.text.eos_token_ids,
            sampling_defaults=replica.text.sampling_defaults,
        )
        # This lets routers hear of a drain at once.
        self.on_drain: Callable[[], None] = lambda: None
        self._replica = replica
        self._engine = engine
        self._transfers = transfers

    def begin_drain(self) -> None:
        self._replica.drain.request()
        self.on_drain()

    def load(self) -> ReplicaLoad:
        stats = self._engine.stats()
        counters = WorkerCounters(
            computed_tokens=stats.computed_tokens,
            preemptions=stats.preemptions,
            prompt_tokens=stats.prompt_tokens,
            hit_tokens=stats.hit_tokens,
            drafted_tokens=stats.drafted_tokens,
            accepted_tokens=stats.accepted_tokens,
            handoffs=self._transfers.handoffs,
            failed_handoffs=self._transfers.failed_handoffs,
            checksum_failures=self._transfers.checksum_failures,
            transferred_bytes=self._transfers.transferred_bytes,
            dropped_log_lines=dropped_lines(),
            late_compiles=self._replica.executor.late_compiles,
        )
        return ReplicaLoad(
            running=stats.running,
            waiting=stats.waiting,
            kv_blocks=BlockCounts(**asdict(self._engine.block_counts())),
            transport=self._transfers.transport,
            counters=counters,
            draining=self._replica.drain.is_requested,
            costs=costs_to_message(self._engine.costs),
            begun_prompt_seconds=self._engine.begun_prompt_seconds(),
            step_seconds_left=self._engine.step_seconds_left(),
        )

    async def Probe(self, request: ProbeRequest, context: Context) -> ProbeReply:
        await check_identity(self.info, request.worker_id, context)
        return ProbeReply(load=self.load(), text=self.text if request.wants_text else None)

    async def Drain(self, request: DrainWorkerRequest, context: Context) -> DrainWorkerReply:
        self.begin_drain()
        return DrainWorkerReply()

    async def CountExperts(self, request: CountExpertsRequest, context: Context) -> ExpertCounts:
        counts = await self._replica.executor.expert_counts()
        layers = {layer: ExpertCounts.Layer(tokens=tokens) for layer, tokens in counts.items()}
        return ExpertCounts(layers=layers)
