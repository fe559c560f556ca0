"""The Worker service, which either role offers: probes, drains, roles, loans, resets and counts."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import grpc

from splitserve.engine.engine import Engine
from splitserve.engine.messages import costs_to_message
from splitserve.errors import UserError
from splitserve.kvcache.tiers.tier import TierError
from splitserve.kvtransfer.endpoint import TransferStats
from splitserve.kvtransfer.lender import Lender
from splitserve.kvtransfer.tiers import Tiers
from splitserve.kvtransfer.transport import TransferError
from splitserve.rpc.messages import ROLE_NAMES
from splitserve.rpc.server import CallerGoneError, send
from splitserve.rpc.validation import check_identity, check_lease
from splitserve.telemetry.output import dropped_lines
from splitserve.v1.common_pb2 import BlockCounts, ExpertCounts, WorkerCounters
from splitserve.v1.prefill_pb2 import HandoffRequest
from splitserve.v1.registry_pb2 import ModelText, ReplicaInfo, ReplicaLoad
from splitserve.v1.worker_pb2 import (
    CountExpertsRequest,
    DrainWorkerReply,
    DrainWorkerRequest,
    ProbeReply,
    ProbeRequest,
    ResetCacheReply,
    ResetCacheRequest,
    SetWorkerRoleRequest,
)
from splitserve.v1.worker_pb2_grpc import WorkerServicer
from splitserve.worker.replica import LoadedReplica
from splitserve.worker.role import RoleSwitch

Context = grpc.aio.ServicerContext[Any, Any]


class WorkerService(WorkerServicer):
    def __init__(
        self,
        info: ReplicaInfo,
        replica: LoadedReplica,
        engine: Engine,
        transfers: TransferStats,
        lender: Lender,
        tiers: Tiers,
        role: RoleSwitch,
    ) -> None:
        self.info = info
        self.text = ModelText(
            tokenizer_json=replica.text.tokenizer_json,
            chat_template=replica.text.chat_template,
            special_tokens=replica.text.special_tokens,
            eos_token_ids=replica.text.eos_token_ids,
            sampling_defaults=replica.text.sampling_defaults,
        )
        # This lets routers hear of a drain or a new role at once.
        self.on_news: Callable[[], None] = lambda: None
        self._replica = replica
        self._engine = engine
        self._transfers = transfers
        self._lender = lender
        self._tiers = tiers
        self._role = role

    def begin_drain(self) -> None:
        self._replica.drain.request()
        self.on_news()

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
            tcp_fallbacks=self._transfers.tcp_fallbacks,
            pulls=self._transfers.pulls,
            failed_pulls=self._transfers.failed_pulls,
            saved_blocks=self._transfers.saved_blocks,
            unsaved_blocks=self._transfers.unsaved_blocks,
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
            read_seconds_per_token=self._transfers.speed.seconds_per_token,
            role_switches=self._role.switches,
            role=self.info.role,
        )

    async def Probe(self, request: ProbeRequest, context: Context) -> ProbeReply:
        await check_identity(self.info, request.worker_id, context)
        return ProbeReply(load=self.load(), text=self.text if request.wants_text else None)

    async def Drain(self, request: DrainWorkerRequest, context: Context) -> DrainWorkerReply:
        self.begin_drain()
        return DrainWorkerReply()

    async def SetRole(self, request: SetWorkerRoleRequest, context: Context) -> ReplicaLoad:
        await check_identity(self.info, request.worker_id, context)
        if request.role not in ROLE_NAMES:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The role is missing.")
        try:
            self._role.switch_to(request.role)
        except UserError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        self.on_news()
        return self.load()

    async def CountExperts(self, request: CountExpertsRequest, context: Context) -> ExpertCounts:
        counts = await self._replica.executor.expert_counts()
        layers = {layer: ExpertCounts.Layer(tokens=tokens) for layer, tokens in counts.items()}
        return ExpertCounts(layers=layers)

    async def Lend(  # type: ignore[override]
        self, request_iterator: AsyncIterator[HandoffRequest], context: Context
    ) -> None:
        request = (await anext(request_iterator, HandoffRequest())).open
        await check_lease(self.info, request, context)
        hashes = request.block_hashes[: self.info.max_model_len // self.info.block_size]
        reply = partial(send, context)
        try:
            with suppress(CallerGoneError):
                await self._lender.lend(hashes, request.first_token, request_iterator, reply)
        except TransferError as error:
            await context.abort(grpc.StatusCode.INTERNAL, str(error))

    async def ResetCache(self, request: ResetCacheRequest, context: Context) -> ResetCacheReply:
        try:
            # A caller that leaves must not stop the reset half way.
            await asyncio.shield(self._reset_cache())
        except TierError as error:
            await context.abort(grpc.StatusCode.INTERNAL, str(error))
        return ResetCacheReply()

    async def _reset_cache(self) -> None:
        # Memory is emptied first, or a saver could copy its blocks to a tier that was just emptied.
        self._engine.reset_prefix_cache()
        await self._tiers.clear()
