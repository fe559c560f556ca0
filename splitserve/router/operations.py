"""What an operator can do to one worker: drain it, or give it the other role."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from splitserve.router.membership import LAST_DECODE_WARNING, Membership
from splitserve.router.store import Member, Store
from splitserve.rpc.calls import CallError
from splitserve.rpc.channels import ChannelPool
from splitserve.rpc.messages import ROLE_CODES
from splitserve.v1.registry_pb2 import ROLE_DECODE
from splitserve.v1.worker_pb2 import DrainWorkerRequest, SetWorkerRoleRequest
from splitserve.v1.worker_pb2_grpc import WorkerStub

_CALL_SECONDS = 5


class WorkerOperations:
    """Its methods raise CallError."""

    def __init__(self, store: Store, membership: Membership, channels: ChannelPool) -> None:
        self._store = store
        self._membership = membership
        self._channels = channels
        # Two switches at once could each count on the other worker to stay a decode worker.
        self._switching = asyncio.Lock()

    async def drain(self, worker_id: str) -> str:
        """Returns a warning, or an empty string."""
        first = self._replicas_of(worker_id)[0]
        with self._calling(first) as worker:
            await worker.Drain(
                DrainWorkerRequest(), timeout=_CALL_SECONDS, metadata=self._channels.metadata
            )
        await self._membership.note_drain(worker_id)
        was_last = first.info.role == ROLE_DECODE and not self._membership.can_decode
        return LAST_DECODE_WARNING if was_last else ""

    async def set_role(self, worker_id: str, role: str) -> None:
        """Repeating a call that failed half way brings all the worker's replicas to the role."""
        if role not in ROLE_CODES:
            message = f"The role should be prefill or decode, not {role[:100]!r}."
            raise CallError(grpc.StatusCode.INVALID_ARGUMENT, message)
        request = SetWorkerRoleRequest(worker_id=worker_id, role=ROLE_CODES[role])
        async with self._switching:
            replicas = self._replicas_of(worker_id)
            if reason := self._why_not_switch(replicas, role):
                message = f"{worker_id} keeps its role, as {reason}."
                raise CallError(grpc.StatusCode.FAILED_PRECONDITION, message)
            for member in replicas:
                with self._calling(member) as worker:
                    load = await worker.SetRole(
                        request, timeout=_CALL_SECONDS, metadata=self._channels.metadata
                    )
                await self._membership.check_for_changes(member, load)

    def _why_not_switch(self, replicas: list[Member], role: str) -> str | None:
        if any(member.load.draining for member in replicas):
            return "it is draining"
        if len(replicas) < replicas[0].info.replicas:
            return "not all of its replicas have joined"
        if role == "decode" or all(member.info.role != ROLE_DECODE for member in replicas):
            return None
        others = [each for each in self._membership.ready_decode_members() if each not in replicas]
        if not others:
            return "it is the last decode worker. Start another, or switch one to decode first"
        longest = replicas[0].info.max_model_len
        has_answers = any(member.booked.requests for member in replicas)
        if has_answers and all(other.info.max_model_len < longest for other in others):
            return f"no other decode worker takes {longest:,} tokens, which its answers may need"
        return None

    def _replicas_of(self, worker_id: str) -> list[Member]:
        if replicas := self._membership.replicas_of(worker_id):
            return replicas
        known = ", ".join(sorted({replica.worker for replica in self._store.members})) or "none"
        message = f"There is no worker {worker_id[:100]!r}. The workers are: {known}."
        raise CallError(grpc.StatusCode.NOT_FOUND, message)

    @contextmanager
    def _calling(self, member: Member) -> Iterator[Any]:
        try:
            with self._channels.use(member.info.address) as channel:
                yield WorkerStub(channel)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                raise CallError(error.code(), error.details() or "") from None
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                message = f"{member.id.worker} is of a release that cannot do this. Upgrade it."
                raise CallError(grpc.StatusCode.FAILED_PRECONDITION, message) from None
            message = f"The worker does not answer: {error.details()}"
            raise CallError(grpc.StatusCode.UNAVAILABLE, message) from None
