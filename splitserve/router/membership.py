"""Admits workers, probes their health, and learns the served model from the first of them.

Each replica of a worker is one member. A direct member reports to this router, and is a member for
as long as that call lasts. A remote member is known only through Redis, from other routers. It is
a member while it answers probes, whatever Redis says.
"""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any

import grpc

from splitserve.config import RouterConfig
from splitserve.errors import UserError
from splitserve.router.model import Model
from splitserve.router.status import describe_workers
from splitserve.router.store import Member, ReplicaId, Store
from splitserve.router.weights import Weights
from splitserve.rpc.calls import OtherWeightsError
from splitserve.rpc.channels import ChannelPool
from splitserve.rpc.lifecycle import cancel_and_wait
from splitserve.rpc.messages import ROLE_NAMES
from splitserve.rpc.signature import are_other_weights, first_difference
from splitserve.text.chat import ChatFormat
from splitserve.text.control_markers import NO_MARKERS
from splitserve.text.files import TextFiles
from splitserve.text.template import ChatTemplate
from splitserve.text.tokenizer import Tokenizer
from splitserve.v1.registry_pb2 import ROLE_DECODE, ModelText, ReplicaInfo, ReplicaLoad
from splitserve.v1.worker_pb2 import ProbeReply, ProbeRequest
from splitserve.v1.worker_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)

LAST_DECODE_WARNING = (
    "The last decode worker is draining. New requests are refused until another one joins."
)


class Membership:
    def __init__(
        self,
        store: Store,
        channels: ChannelPool,
        config: RouterConfig,
        set_serving: Callable[[bool], Awaitable[None]],
    ) -> None:
        """`config.routing.chat_template` must be a template's source, and not a file's name."""
        self.model: Model | None = None
        self.is_leaving = False
        self._store = store
        self._channels = channels
        self._routing = config.routing
        self._timeouts = config.timeouts
        self._awaited_workers = config.wait_for_workers
        self._set_serving = set_serving
        self._is_serving = False
        self._admitting = asyncio.Lock()
        # These remote replicas are being probed, or were just now, and are not tried again yet.
        self._remote_candidates: set[ReplicaId] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def max_model_len(self) -> int:
        """The longest sequence that a decode worker takes, or 0 while there is none."""
        infos = (member.info for member in self._store.members.values())
        return max((info.max_model_len for info in infos if info.role == ROLE_DECODE), default=0)

    @property
    def can_decode(self) -> bool:
        return bool(self.ready_decode_members())

    @property
    def is_serving(self) -> bool:
        return self._is_serving

    def replicas_of(self, worker_id: str) -> list[Member]:
        return [member for member in self._store.members.values() if member.id.worker == worker_id]

    def check_weights(self, fingerprint: str) -> None:
        """Raises if an answer that began on these weights cannot go on here."""
        served = self.model.weights.fingerprint if self.model and self._store.members else ""
        if are_other_weights(fingerprint, served):
            raise OtherWeightsError(fingerprint, served)

    async def admit(self, member: Member, text: ModelText) -> None:
        """Raises UserError for a worker that does not match those that are here."""
        info = member.info
        if not (info.worker_id and info.block_size):
            raise UserError("A worker's first report must describe it.")
        async with self._admitting:
            if self.model and self._store.members:
                self._check_signature(info)
                self.model = _with_fingerprint(self.model, info)
            else:
                self.model = await asyncio.to_thread(self._load_model, info, text)
            if member.is_direct or member.id not in self._store.members:
                is_new = not self.replicas_of(info.worker_id)
                self._store.join(member)
                if is_new:
                    role = ROLE_NAMES.get(info.role)
                    log.info("%s has joined for %s, at %s.", info.worker_id, role, info.address)
                self._follow_role(member, member.load)
                self._spawn(self._watch(member))
        await self.update_health()

    async def remove(self, member: Member) -> None:
        was_member = self._store.members.get(member.id) is member
        self._store.leave(member)
        if was_member and not self.replicas_of(member.id.worker):
            ending = "has left" if member.load.draining else "has gone without draining"
            log.info("%s %s.", member.id.worker, ending)
        await self.update_health()

    async def note_drain(self, worker_id: str) -> None:
        """Takes a worker out of service at once, without waiting for its replicas to report."""
        could_decode = self.can_decode
        replicas = self.replicas_of(worker_id)
        if not all(member.load.draining for member in replicas):
            log.info("%s is draining.", worker_id)
        for member in replicas:
            member.load.draining = True
        if could_decode and not self.can_decode:
            log.warning(LAST_DECODE_WARNING)
        await self.update_health()

    async def check_for_changes(self, member: Member, load: ReplicaLoad) -> None:
        """Takes note of a drain or a new role. Call this before `load` replaces the member's."""
        if self._follow_role(member, load):
            await self.update_health()
        if load.draining and not member.load.draining:
            await self.note_drain(member.id.worker)
        # A report that was on its way when the drain began does not undo it.
        load.draining = member.load.draining

    def consider_remote(self, info: ReplicaInfo) -> None:
        """Admits a replica that another router has, if it answers a probe."""
        replica = ReplicaId(info.worker_id, info.replica)
        if replica not in self._remote_candidates:
            self._remote_candidates.add(replica)
            self._spawn(self._admit_remote(replica, info))

    async def update_health(self) -> None:
        members = self._store.members.values()
        if self._awaited_workers:
            workers = describe_workers(member for member in members if member.is_direct)
            ready_workers = [worker for worker in workers if worker.state == "ready"]
            if len(ready_workers) >= self._awaited_workers:
                # From now on, one decode worker is enough.
                self._awaited_workers = 0
        self._is_serving = self.can_decode and not self._awaited_workers and not self.is_leaving
        await self._set_serving(self._is_serving)

    async def close(self) -> None:
        """Stops all probing."""
        await cancel_and_wait(self._tasks)

    def _follow_role(self, member: Member, load: ReplicaLoad) -> bool:
        """Returns whether the load had news of a switch."""
        if load.role_switches <= member.role_switches:
            return False
        if load.role != member.info.role and member.id.replica == 0:
            log.info("%s has switched to %s.", member.id.worker, ROLE_NAMES.get(load.role))
        member.role_switches = load.role_switches
        member.info.role = load.role
        return True

    def _check_signature(self, info: ReplicaInfo) -> None:
        present = next(iter(self._store.members.values())).info
        difference = first_difference(present.signature, info.signature)
        if difference:
            raise UserError(
                f"{info.worker_id} cannot join: it differs from {present.worker_id} in "
                f"{difference}. Start all workers with the same checkpoint and flags."
            )

    async def _admit_remote(self, replica: ReplicaId, info: ReplicaInfo) -> None:
        pause = self._timeouts.probe_interval
        try:
            with suppress(grpc.aio.AioRpcError):
                reply = await self._probe(info, wants_text=True)
                await self.admit(Member(info, reply.load, is_direct=False), reply.text)
        except UserError as error:
            log.warning("%s Give other models their own --redis-namespace.", error)
            pause = self._timeouts.refused_remote_member
        await asyncio.sleep(pause)
        self._remote_candidates.remove(replica)

    async def _watch(self, member: Member) -> None:
        """Probes a member until it has left and its last call has ended."""
        heard_at = time.monotonic()
        while self._store.members.get(member.id) is member or member.calls:
            # Probes at a fixed interval could all miss the pauses of a worker that is throttled.
            await asyncio.sleep(random.uniform(0.5, 1) * self._timeouts.probe_interval)
            reply = await self._check_health(member)
            if not member.is_direct:
                if reply is not None:
                    heard_at = time.monotonic()
                    await self.check_for_changes(member, reply.load)
                    member.load = reply.load
                elif self._is_gone(member, heard_at):
                    await self.remove(member)
            if member.is_ready != self._is_serving:
                await self.update_health()

    async def _check_health(self, member: Member) -> ProbeReply | None:
        sent_at = time.monotonic()
        try:
            reply = await self._probe(member.info)
        except grpc.aio.AioRpcError as error:
            member.calls.note_probe(was_answered=False)
            # A worker that answers pings, and is only late with a probe, may have a busy event
            # loop. Requests go to others if they can, and otherwise wait for it.
            is_late = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            is_last_decode = self.ready_decode_members() == [member]
            if not is_late or member.calls.is_peer_hung or not is_last_decode:
                member.is_healthy = False
            return None
        member.calls.note_probe(was_answered=True)
        member.is_healthy = True
        member.probed_at = sent_at
        member.note_probe_time(time.monotonic() - sent_at)
        return reply

    def ready_decode_members(self) -> list[Member]:
        members = self._store.members.values()
        return [member for member in members if member.is_ready and member.info.role == ROLE_DECODE]

    def _is_gone(self, silent_member: Member, heard_at: float) -> bool:
        is_recent = time.monotonic() - heard_at < self._timeouts.silent_remote_member
        return not (is_recent and self._store.is_vouched_for(silent_member))

    async def _probe(self, info: ReplicaInfo, wants_text: bool = False) -> ProbeReply:
        request = ProbeRequest(worker_id=info.worker_id, wants_text=wants_text)
        with self._channels.use(info.address) as channel:
            return await WorkerStub(channel).Probe(
                request, timeout=self._timeouts.probe, metadata=self._channels.metadata
            )

    def _load_model(self, info: ReplicaInfo, text: ModelText) -> Model:
        template = self._routing.chat_template or text.chat_template
        special_tokens = dict(text.special_tokens)
        defaults = dict(text.sampling_defaults)
        eos_tokens = list(text.eos_token_ids)
        files = TextFiles(text.tokenizer_json, template, special_tokens, eos_tokens, defaults)
        tokenizer = Tokenizer(files)
        control = NO_MARKERS if self._routing.allow_control_tokens else tokenizer.control_markers
        given_names = dict.fromkeys(filter(None, self._routing.served_model_name or []))
        name, *other_names = given_names or [info.model_name]
        return Model(
            name=name,
            other_names=tuple(other_names),
            tokenizer=tokenizer,
            chat=ChatFormat(ChatTemplate(template, special_tokens), control),
            vocab_size=info.vocab_size,
            block_size=info.block_size,
            defaults=defaults,
            hash_lookahead=info.hash_lookahead,
            weights=Weights.of(info),
            template_defaults=self._routing.template_defaults,
        )

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _with_fingerprint(model: Model, info: ReplicaInfo) -> Model:
    """The first worker that names its weights names the model's. Later ones must agree."""
    served = model.weights.fingerprint
    if are_other_weights(served, info.fingerprint):
        raise UserError(
            f"{info.worker_id} cannot join: its weights have the fingerprint {info.fingerprint}, "
            f"and those served here {served}. Start all workers with the same checkpoint."
        )
    return model if served else replace(model, weights=Weights.of(info))
