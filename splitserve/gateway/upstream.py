"""The gateway's connections to its routers.

The gateway keeps to one router until that fails, and then goes on to the next. Of each open stream
it keeps the token ids and the weights' fingerprint. That is enough to resume the stream through
another router that has the same weights.
"""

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
from splitserve.rpc.calls import (
    RETRIES_KEY,
    VERDICT_ELSEWHERE,
    VERDICT_KEY,
    OpenCalls,
    OtherWeightsError,
)
from splitserve.rpc.channels import is_serving, open_channel
from splitserve.rpc.lifecycle import cancel_and_wait
from splitserve.rpc.messages import has_seed, note_progress
from splitserve.rpc.multiplex import MultiplexCaller, MultiplexedCall
from splitserve.rpc.security import TENANT_KEY
from splitserve.rpc.signature import are_other_weights
from splitserve.telemetry.logs import log_request
from splitserve.v1.router_pb2 import GenerateReply, GenerateRequest, Resume
from splitserve.v1.router_pb2_grpc import RouterStub

log = logging.getLogger(__name__)

# A request may itself be what kills its routers, so it is resumed only this many times.
MAX_RESUMES = 5

_ROUTER_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
# A router that is tokenizing a long text is busy and not lost, so it gets more time for one.
_SLOWEST_BYTES_PER_SECOND = 50_000
_WEIGHTS_CHANGED = "weights_changed"
_WILL_RETRY = ((RETRIES_KEY, "1"),)


class _Router:
    def __init__(self, address: str, security: Security, timeouts: Timeouts) -> None:
        self.calls = OpenCalls()
        self._timeouts = timeouts
        self._metadata = security.metadata
        self._channel = open_channel(address, security, timeouts)
        self._stub = RouterStub(self._channel)
        # The stream repeats the calls' metadata, for routers that read only the stream's.
        stream_metadata = (*self._metadata, *_WILL_RETRY)
        self._caller = MultiplexCaller(self._channel, stream_metadata, GenerateReply)
        self._probing: asyncio.Task[None] | None = None

    async def is_serving(self) -> bool | None:
        """The result is None if the router does not answer."""
        return await is_serving(self._channel, self._timeouts.probe)

    async def ask(self, method: str, request: Message, timeout: float) -> Any:
        return await getattr(self._stub, method)(request, timeout=timeout, metadata=self._metadata)

    def generate(self, request: GenerateRequest, tenant: str) -> MultiplexedCall[GenerateReply]:
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._probe_while_in_use())
        on_behalf = [(TENANT_KEY, tenant)] if tenant else []
        return self._caller.call(request, metadata=(*_WILL_RETRY, *on_behalf))

    async def close(self) -> None:
        if self._probing:
            await cancel_and_wait([self._probing])
        await self._caller.close()
        await self._channel.close(None)

    async def _probe_while_in_use(self) -> None:
        while self.calls:
            await asyncio.sleep(self._timeouts.probe_interval)
            self.calls.note_probe(was_answered=await self.is_serving() is not None)


class _RouterSearch:
    """One request's search for a router that will serve it.

    Every router is tried once. Further rounds follow only if the search has a deadline, and until
    that passes.
    """

    def __init__(self, routers: Sequence[_Router], timeouts: Timeouts) -> None:
        # This is the gateway's own list, whose order changes as routers fail.
        self._routers = routers
        self._timeouts = timeouts
        self._untried = list(routers)
        self._deadline: float | None = None
        self.failure = ApiError(503, "No router was tried.")

    @property
    def is_exhausted(self) -> bool:
        has_time = self._deadline is not None and time.monotonic() < self._deadline
        return not self._untried and not has_time

    def note(self, failure: ApiError) -> None:
        """Keeps the latest failure, except that other weights say more than any later loss."""
        if self.failure.code != _WEIGHTS_CHANGED:
            self.failure = failure

    def wait_for_restart(self, lost_at: float) -> None:
        """Allows time for a router that was lost then to come back, unless a deadline is set."""
        if self._deadline is None:
            self._deadline = lost_at + self._timeouts.spare_router

    async def next_router(self) -> _Router:
        if not self._untried:
            await asyncio.sleep(self._timeouts.router_retry_interval)
            self._untried = list(self._routers)
        return self._untried.pop(0)


class Routers:
    def __init__(self, addresses: Sequence[str], security: Security, timeouts: Timeouts) -> None:
        self.timeouts = timeouts
        # The router to try first is at the front.
        self._routers = [_Router(address, security, timeouts) for address in addresses]
        # This is when a router was first lost with none answering since, or None outside an outage.
        # New requests wait only early in an outage, and not at all until a router has been reached.
        self._outage_began: float | None = -math.inf

    async def any_serving(self) -> bool:
        checks = [asyncio.create_task(router.is_serving()) for router in self._routers]
        try:
            # Answers are taken as they come, so that a frozen router does not delay the result.
            for check in asyncio.as_completed(checks):
                if await check:
                    self._outage_began = None
                    return True
            return False
        finally:
            for task in checks:
                task.cancel()

    async def ask(self, method: str, request: Message) -> Any:
        """Calls a unary method of the Router service on each router, until one succeeds."""
        refusals = []
        losses = []
        timeout = self.timeouts.router_call + request.ByteSize() / _SLOWEST_BYTES_PER_SECOND
        for router in list(self._routers):
            try:
                return await router.ask(method, request, timeout)
            except grpc.aio.AioRpcError as error:
                if error.code() in (*_ROUTER_LOST, grpc.StatusCode.DEADLINE_EXCEEDED):
                    self._demote(router)
                    losses.append(ApiError.from_rpc(error))
                else:
                    refusals.append(ApiError.from_rpc(error))
        # One router's refusal says more than the loss of another.
        raise refusals[0] if refusals else losses[-1]

    async def ask_all(self, method: str, request: Message, timeout: float) -> list[Any]:
        """Returns the replies of the routers that answer in time."""
        calls = [router.ask(method, request, timeout) for router in self._routers]
        replies = await asyncio.gather(*calls, return_exceptions=True)
        return [reply for reply in replies if not isinstance(reply, BaseException)]

    async def generate(
        self, request: GenerateRequest, tenant: str = ""
    ) -> AsyncGenerator[GenerateReply]:
        """Ends after the reply that has the usage, or raises ApiError."""
        # The seed is chosen here, so that every router that serves the request uses the same.
        if not has_seed(request):
            request.seed = secrets.randbits(63)
        progress = Resume()
        search = _RouterSearch(self._routers, self.timeouts)
        while True:
            router = await search.next_router()
            call = router.generate(request, tenant)
            has_replied = False
            try:
                with router.calls.holding(call):
                    async for reply in call:
                        has_replied = True
                        self._outage_began = None
                        note_progress(reply, progress)
                        yield reply
                        if reply.HasField("usage"):
                            return
                raise ApiError(503, "The router ended the answer early.")
            except grpc.aio.AioRpcError as error:
                failure = _as_api_error(error)
                if not _may_go_elsewhere(error, progress):
                    raise failure from None
                self._note_failure(router, error)

            if has_replied:
                # The stream was cut, so it resumes from its tokens, with a search of its own.
                progress.failovers += 1
                request.resume.CopyFrom(progress)
                search = _RouterSearch(self._routers, self.timeouts)
                search.wait_for_restart(lost_at=time.monotonic())
            elif self._outage_began is not None:
                search.wait_for_restart(lost_at=self._outage_began)
            search.note(failure)
            if progress.failovers > MAX_RESUMES or search.is_exhausted:
                log_request(log, request.request_id, outcome="failed", code="UNAVAILABLE")
                raise search.failure

    async def close(self) -> None:
        for router in list(self._routers):
            await router.close()

    def _note_failure(self, router: _Router, error: grpc.aio.AioRpcError) -> None:
        # Such a router is as good as any for new requests.
        if _has_other_weights(error):
            return
        self._demote(router)
        # A router that gave a verdict is alive, and only turned the request away.
        if _verdict(error) is None and self._outage_began is None:
            self._outage_began = time.monotonic()

    def _demote(self, router: _Router) -> None:
        self._routers.remove(router)
        self._routers.append(router)


def _verdict(error: grpc.aio.AioRpcError) -> str | bytes | None:
    return error.trailing_metadata().get(VERDICT_KEY)


def _has_other_weights(error: grpc.aio.AioRpcError) -> bool:
    return error.code() == grpc.StatusCode.FAILED_PRECONDITION


def _as_api_error(error: grpc.aio.AioRpcError) -> ApiError:
    if _has_other_weights(error):
        return ApiError(503, error.details() or "", code=_WEIGHTS_CHANGED)
    return ApiError.from_rpc(error)


def _may_go_elsewhere(error: grpc.aio.AioRpcError, progress: Resume) -> bool:
    if _has_other_weights(error) and progress.answers and not progress.fingerprint:
        # No router could tell that the answer began on other weights than its own.
        return False
    verdict = _verdict(error)
    return verdict == VERDICT_ELSEWHERE or (verdict is None and error.code() in _ROUTER_LOST)


def check_same_weights(fingerprint: str, reply: GenerateReply) -> None:
    """Raises ApiError for a reply that other weights made than those that began the request."""
    if are_other_weights(fingerprint, reply.fingerprint):
        message = str(OtherWeightsError(fingerprint, reply.fingerprint))
        raise ApiError(503, message, code=_WEIGHTS_CHANGED)
