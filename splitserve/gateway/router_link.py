"""The gateway's connection to one router, and what it last heard from it."""

import asyncio
import math
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import Message

from splitserve.config import Security, Timeouts
from splitserve.rpc.calls import RETRIES_KEY, OpenCalls
from splitserve.rpc.channels import is_serving, open_channel
from splitserve.rpc.lifecycle import cancel_and_wait
from splitserve.rpc.multiplex import MultiplexCaller, MultiplexedCall
from splitserve.rpc.multiplex.frames import Metadata
from splitserve.v1.router_pb2 import (
    GenerateReply,
    GenerateRequest,
    ServedModel,
    StatusReply,
    StatusRequest,
)
from splitserve.v1.router_pb2_grpc import RouterStub

_WILL_RETRY = ((RETRIES_KEY, "1"),)


def names_of(model: ServedModel) -> tuple[str, ...]:
    """A router that has no model yet gives an empty name."""
    return tuple(filter(None, [model.name, *model.other_names]))


class RouterLink:
    def __init__(self, address: str, target: str, security: Security, timeouts: Timeouts) -> None:
        """`target` is the --router that gave this address."""
        self.address = address
        self.calls = OpenCalls()
        # The router's model and workers are remembered while it is away.
        self.status = StatusReply()
        self.model_names: tuple[str, ...] = ()
        self.decode_workers: frozenset[str] = frozenset()
        # This is None if the router did not answer, and False if it takes no requests.
        self.is_serving: bool | None = False
        # This is when a request first lost the router, or None if it has served since. New requests
        # wait only early in an outage, and not at all for a router that has never been reached.
        self.outage_began: float | None = -math.inf
        self._timeouts = timeouts
        self._metadata = security.metadata
        self._channel = open_channel(address, security, timeouts, name=target)
        self._stub = RouterStub(self._channel)
        # The stream repeats the calls' metadata, for routers that read only the stream's.
        stream_metadata = (*self._metadata, *_WILL_RETRY)
        self._caller = MultiplexCaller(self._channel, stream_metadata, GenerateReply)
        self._probing: asyncio.Task[None] | None = None

    @property
    def id(self) -> str:
        """This is the same under all of a router's addresses, unless it is too old to say."""
        return self.status.router_id or self.address

    def may_serve(self, model: str) -> bool:
        return not (model and self.model_names) or model in self.model_names

    def shares_workers_with(self, other: "RouterLink") -> bool:
        return self is other or not self.decode_workers.isdisjoint(other.decode_workers)

    def note_status(self, status: StatusReply) -> None:
        if not status.HasField("model"):
            # A router that has restarted will soon have the same workers again.
            status = StatusReply(model=self.status.model, router_id=status.router_id)
        self.status = status
        self.model_names = names_of(status.model)
        self.decode_workers = frozenset(
            worker.id
            for worker in status.workers
            if worker.role == "decode" and worker.state == "ready"
        )

    async def check_health(self) -> bool | None:
        self.is_serving = await is_serving(self._channel, self._timeouts.probe)
        if self.is_serving:
            self.note_serving()
        return self.is_serving

    def note_serving(self) -> None:
        self.is_serving = True
        self.outage_began = None

    async def follow(self) -> None:
        """Keeps what is known of the router fresh, until it is cancelled."""
        while True:
            with suppress(grpc.aio.AioRpcError):
                self.note_status(await self.ask("Status", StatusRequest(), self._timeouts.probe))
            await self.check_health()
            await asyncio.sleep(self._timeouts.router_discovery)

    async def ask(self, method: str, request: Message, timeout: float) -> Any:
        return await getattr(self._stub, method)(request, timeout=timeout, metadata=self._metadata)

    def generate(
        self, request: GenerateRequest, metadata: Metadata
    ) -> MultiplexedCall[GenerateReply]:
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._probe_while_in_use())
        return self._caller.call(request, metadata=(*_WILL_RETRY, *metadata))

    async def close(self) -> None:
        if self._probing:
            await cancel_and_wait([self._probing])
        await self._caller.close()
        await self._channel.close(None)

    async def _probe_while_in_use(self) -> None:
        while self.calls:
            await asyncio.sleep(self._timeouts.probe_interval)
            answer = await is_serving(self._channel, self._timeouts.probe)
            self.calls.note_probe(was_answered=answer is not None)
