"""Admits workers, probes their health, and learns the served model from the first of them.

A worker is a member while it reports to this router. One that only other routers know of is a
member while it answers probes, whatever Redis says.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import grpc

from splitserve.errors import UserError
from splitserve.router.request import Model
from splitserve.router.status import describe_workers
from splitserve.router.store import Member, ReplicaId, Store
from splitserve.rpc.channels import ChannelPool
from splitserve.rpc.signature import first_difference
from splitserve.text.chat import ChatFormat
from splitserve.text.files import TextFiles
from splitserve.text.template import ChatTemplate
from splitserve.text.tokenizer import Tokenizer
from splitserve.v1.registry_pb2 import ROLE_DECODE, ModelText, ReplicaInfo
from splitserve.v1.worker_pb2 import ProbeReply, ProbeRequest
from splitserve.v1.worker_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)

PROBE_SECONDS = 0.5
_PROBE_PATIENCE_SECONDS = 2
_REMEMBER_SILENT_SECONDS = 60
_REFUSAL_SECONDS = 60


@dataclass(frozen=True)
class ModelOverrides:
    name: str | None = None
    chat_template: str | None = None


class Membership:
    def __init__(
        self,
        store: Store,
        channels: ChannelPool,
        overrides: ModelOverrides,
        awaited_workers: int,
        set_serving: Callable[[bool], Awaitable[None]],
    ) -> None:
        self.model: Model | None = None
        self.is_leaving = False
        self._store = store
        self._channels = channels
        self._overrides = overrides
        self._awaited_workers = awaited_workers
        self._set_serving = set_serving
        self._is_serving = False
        self._admitting = asyncio.Lock()
        self._strangers: set[ReplicaId] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def max_model_len(self) -> int:
        """0 while there is no decode worker."""
        infos = (member.info for member in self._store.members.values())
        return max((info.max_model_len for info in infos if info.role == ROLE_DECODE), default=0)

    async def admit(self, member: Member, text: ModelText) -> None:
        info = member.info
        if not (info.worker_id and info.block_size):
            raise UserError("A worker's first report must describe it.")
        async with self._admitting:
            if other := next(iter(self._store.members.values()), None):
                if difference := first_difference(other.info.signature, info.signature):
                    raise UserError(
                        f"{info.worker_id} cannot join: it differs from {other.info.worker_id} in "
                        f"{difference}. Start all workers with the same checkpoint and flags."
                    )
            else:
                self.model = await asyncio.to_thread(self._load_model, info, text)
            if member.is_direct or member.id not in self._store.members:
                self._store.join(member)
                self._spawn(self._watch(member))
        await self.update_health()

    async def remove(self, member: Member) -> None:
        self._store.leave(member)
        await self.update_health()

    def meet(self, info: ReplicaInfo) -> None:
        """Takes on a worker that another router has, if it answers."""
        if (replica := ReplicaId(info.worker_id, info.replica)) not in self._strangers:
            self._strangers.add(replica)
            self._spawn(self._meet(replica, info))

    async def update_health(self) -> None:
        members = self._store.members.values()
        if self._awaited_workers:
            workers = describe_workers(member for member in members if member.is_direct)
            if sum(worker.state == "ready" for worker in workers) >= self._awaited_workers:
                self._awaited_workers = 0  # from now on, one decode worker is enough
        can_decode = any(member.is_ready and member.info.role == ROLE_DECODE for member in members)
        self._is_serving = can_decode and not self._awaited_workers and not self.is_leaving
        await self._set_serving(self._is_serving)

    async def _meet(self, replica: ReplicaId, info: ReplicaInfo) -> None:
        pause = PROBE_SECONDS
        try:
            if reply := await self._probe(info, wants_text=True):
                await self.admit(Member(info, reply.load, is_direct=False), reply.text)
        except UserError as error:
            log.warning("%s Give other models their own --redis-namespace.", error)
            pause = _REFUSAL_SECONDS
        await asyncio.sleep(pause)
        self._strangers.remove(replica)

    async def _watch(self, member: Member) -> None:
        heard_at = time.monotonic()
        while self._store.members.get(member.id) is member or member.calls:
            await asyncio.sleep(PROBE_SECONDS)
            reply = await self._probe(member.info)
            member.is_healthy = reply is not None
            member.calls.note_probe(reply is not None)
            if reply:
                heard_at = time.monotonic()
            if not member.is_direct:
                is_recent = time.monotonic() - heard_at < _REMEMBER_SILENT_SECONDS
                if reply:
                    member.load = reply.load
                elif not (is_recent and self._store.is_vouched_for(member)):
                    await self.remove(member)
            if member.is_ready != self._is_serving:
                await self.update_health()

    async def _probe(self, info: ReplicaInfo, wants_text: bool = False) -> ProbeReply | None:
        request = ProbeRequest(worker_id=info.worker_id, wants_text=wants_text)
        with self._channels.use(info.address) as channel:
            try:
                return await WorkerStub(channel).Probe(
                    request, timeout=_PROBE_PATIENCE_SECONDS, metadata=self._channels.metadata
                )
            except grpc.aio.AioRpcError:
                return None

    def _load_model(self, info: ReplicaInfo, text: ModelText) -> Model:
        template = self._overrides.chat_template or text.chat_template
        special, defaults = dict(text.special_tokens), dict(text.sampling_defaults)
        files = TextFiles(
            text.tokenizer_json, template, special, list(text.eos_token_ids), defaults
        )
        return Model(
            self._overrides.name or info.model_name,
            Tokenizer(files),
            ChatFormat(ChatTemplate(template, special)),
            info.vocab_size,
            info.block_size,
            defaults,
            info.hash_lookahead,
        )

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
