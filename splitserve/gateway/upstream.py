"""The gateway's connections to its routers. It keeps each open stream's token ids, and nothing
else, so that it can resume the stream through another router."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import grpc
from google.protobuf.message import Message

from splitserve.config import Security, Timeouts
from splitserve.gateway.errors import ApiError
from splitserve.rpc.calls import RETRIES_KEY, VERDICT_KEY, OpenCalls
from splitserve.rpc.channels import is_serving, open_channel
from splitserve.rpc.lifecycle import cancel_and_wait
from splitserve.rpc.multiplex import MultiplexCaller, MultiplexedCall
from splitserve.telemetry.logs import log_request
from splitserve.v1.router_pb2 import GenerateReply, GenerateRequest, Resume
from splitserve.v1.router_pb2_grpc import RouterStub

log = logging.getLogger(__name__)

MOST_RESUMES = 5

_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


class _Router:
    def __init__(self, address: str, security: Security, timeouts: Timeouts) -> None:
        self.channel, self.metadata = open_channel(address, security, timeouts), security.metadata
        self.stub = RouterStub(self.channel)
        self.calls = OpenCalls()
        self._timeouts = timeouts
        self._caller = MultiplexCaller(
            self.channel, (*self.metadata, (RETRIES_KEY, "1")), GenerateReply
        )
        self._watching: asyncio.Task[None] | None = None

    async def ask(self, method: str, request: Message, seconds: float) -> Any:
        return await getattr(self.stub, method)(request, timeout=seconds, metadata=self.metadata)

    def generate(self, request: GenerateRequest) -> MultiplexedCall[GenerateReply]:
        if self._watching is None or self._watching.done():
            self._watching = asyncio.create_task(self._watch())
        return self._caller.call(request, metadata=[(RETRIES_KEY, "1")])

    async def _watch(self) -> None:
        while self.calls:
            await asyncio.sleep(self._timeouts.probe_interval)
            self.calls.note_probe(await is_serving(self.channel, self._timeouts.probe) is not None)

    async def close(self) -> None:
        if self._watching:
            await cancel_and_wait([self._watching])
        await self._caller.close()
        await self.channel.close(None)


class Routers:
    """Keeps to one router until that fails, then goes on to the next."""

    def __init__(self, addresses: Sequence[str], security: Security, timeouts: Timeouts) -> None:
        self._routers = [_Router(address, security, timeouts) for address in addresses]
        self._outage_began: float | None = -math.inf  # none was ever reached
        self.timeouts = timeouts

    async def close(self) -> None:
        for router in list(self._routers):
            await router.close()

    async def any_serving(self) -> bool:
        checks = [
            asyncio.create_task(is_serving(router.channel, self.timeouts.probe))
            for router in self._routers
        ]
        try:
            for check in asyncio.as_completed(checks):  # a frozen router must not delay the answer
                if await check:
                    self._outage_began = None
                    return True
            return False
        finally:
            for task in checks:
                task.cancel()

    async def ask(self, method: str, request: Message) -> Any:
        refusal = None  # says more than the loss of another router
        for router in list(self._routers):
            try:
                return await router.ask(method, request, self.timeouts.router_call)
            except grpc.aio.AioRpcError as error:
                failure = ApiError.from_rpc(error)
                if error.code() in (*_LOST, grpc.StatusCode.DEADLINE_EXCEEDED):
                    self._demote(router)
                else:
                    refusal = refusal or failure
        raise refusal or failure

    async def ask_all(self, method: str, request: Message) -> list[Any]:
        """The replies of those that answer soon."""
        asking = (
            router.ask(method, request, self.timeouts.router_metrics) for router in self._routers
        )
        replies = await asyncio.gather(*asking, return_exceptions=True)
        return [reply for reply in replies if not isinstance(reply, BaseException)]

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateReply]:
        """Ends after the reply that has the usage, or raises ApiError."""
        if not request.HasField("seed"):  # chosen here, so that every router uses the same
            request.seed = secrets.randbits(63)
        sent, untried, deadline = Resume(), list(self._routers), None
        while True:
            router = untried.pop(0)
            call, is_fruitful = router.generate(request), False
            try:
                with router.calls.holding(call):
                    async for reply in call:
                        is_fruitful, self._outage_began = True, None
                        _note(sent, reply)
                        yield reply
                        if reply.HasField("usage"):
                            return
                raise ApiError(503, "The router ended the answer early.")
            except grpc.aio.AioRpcError as error:
                verdict, failure = (
                    error.trailing_metadata().get(VERDICT_KEY),
                    ApiError.from_rpc(error),
                )
                if verdict == "final" or error.code() not in _LOST:
                    raise failure from None
            self._demote(router)
            now = time.monotonic()
            if verdict is None and self._outage_began is None:
                self._outage_began = now
            if is_fruitful:
                sent.failovers += 1
                request.resume.CopyFrom(sent)
                untried, deadline = list(self._routers), now + self.timeouts.spare_router
            elif deadline is None and self._outage_began is not None:
                deadline = self._outage_began + self.timeouts.spare_router
            if sent.failovers > MOST_RESUMES or not (untried or now < (deadline or 0)):
                log_request(log, request.request_id, outcome="failed", code="UNAVAILABLE")
                raise failure
            if not untried:
                await asyncio.sleep(self.timeouts.router_retry_interval)
                untried = list(self._routers)

    def _demote(self, router: _Router) -> None:
        self._routers.remove(router)
        self._routers.append(router)


def _note(sent: Resume, reply: GenerateReply) -> None:
    if reply.model:
        sent.cached_tokens = reply.cached_tokens
    answer = sent.answers[reply.index]
    answer.token_ids.extend(reply.token_ids)
    answer.is_finished = bool(reply.finish_reason)
