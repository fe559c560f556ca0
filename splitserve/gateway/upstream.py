"""Sends requests to the routers, and moves them to another when one fails.

Of each open stream the gateway keeps the token ids and the weights' fingerprint. That is enough to
resume the stream through another router that has the same weights.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from splitserve.config import Security, Timeouts
from splitserve.gateway.discovery import Discovery
from splitserve.gateway.errors import ApiError
from splitserve.gateway.fleet import Statuses, distinct, serving_model, unknown_model
from splitserve.gateway.router_link import RouterLink
from splitserve.gateway.spreading import Spreader
from splitserve.rpc.calls import (
    VERDICT_ELSEWHERE,
    VERDICT_KEY,
    OtherWeightsError,
)
from splitserve.rpc.messages import has_seed, note_progress
from splitserve.rpc.multiplex.frames import Metadata
from splitserve.rpc.security import TENANT_KEY
from splitserve.rpc.signature import are_other_weights
from splitserve.telemetry.logs import log_request
from splitserve.telemetry.spans import TraceParent, metadata_of
from splitserve.v1.router_pb2 import GenerateReply, GenerateRequest, Resume, StatusRequest

log = logging.getLogger(__name__)

# A request may itself be what kills its routers, so it is resumed only this many times.
MAX_RESUMES = 5

_ROUTER_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
# A router that is tokenizing a long text is busy and not lost, so it gets more time for one.
_SLOWEST_BYTES_PER_SECOND = 50_000
_WEIGHTS_CHANGED = "weights_changed"
_NOT_FOUND = 404


@dataclass
class Origin:
    """What all the prompts of one HTTP request share."""

    tenant: str = ""
    trace_parent: TraceParent | None = None
    # They go to this router while it serves, so that all are answered by the same weights.
    router: RouterLink | None = None

    @property
    def metadata(self) -> Metadata:
        on_behalf = [(TENANT_KEY, self.tenant)] if self.tenant else []
        return (*on_behalf, *metadata_of(self.trace_parent))


class _RouterSearch:
    """One request's search for a router that will serve it.

    Every router is tried once. Further rounds follow only if the search has a deadline, and until
    that passes.
    """

    def __init__(self, list_routers: Callable[[], list[RouterLink]], timeouts: Timeouts) -> None:
        self._list_routers = list_routers
        self._timeouts = timeouts
        self._untried = list_routers()
        self._deadline: float | None = None
        self.failures: list[ApiError] = []

    @property
    def is_exhausted(self) -> bool:
        has_time = self._deadline is not None and time.monotonic() < self._deadline
        return not self._untried and not has_time

    def wait_for_restart(self, lost_at: float) -> None:
        """Allows time for a router that was lost then to come back, unless a deadline is set."""
        deadline = lost_at + self._timeouts.spare_router
        if self._deadline is None and deadline > time.monotonic():
            self._deadline = deadline

    async def next_router(self) -> RouterLink:
        if not self._untried:
            await asyncio.sleep(self._timeouts.router_retry_interval)
            self._untried = self._list_routers()
        return self._untried.pop(0)


class Routers:
    def __init__(self, targets: Sequence[str], security: Security, timeouts: Timeouts) -> None:
        self.timeouts = timeouts
        self.discovery = Discovery(targets, security, timeouts)
        self._spreader = Spreader()

    @property
    def is_any_known_to_serve(self) -> bool:
        return any(link.is_serving for link in self.discovery.links)

    async def any_serving(self) -> bool:
        checks = [asyncio.create_task(link.check_health()) for link in self.discovery.links]
        try:
            # Answers are taken as they come, so that a frozen router does not delay the result.
            for check in asyncio.as_completed(checks):
                if await check:
                    return True
            return False
        finally:
            for task in checks:
                task.cancel()

    async def ask(
        self, method: str, request: Message, among: Iterable[RouterLink] | None = None
    ) -> Any:
        """Calls a unary method of the Router service on each router, until one succeeds."""
        model = getattr(request, "model", None)
        if among is None:
            among = self.discovery.links if model is None else self._candidates(model)
        refusals = []
        losses = []
        timeout = self.timeouts.router_call + request.ByteSize() / _SLOWEST_BYTES_PER_SECOND
        for link in sorted(among, key=lambda link: link.is_serving is None):
            try:
                return await link.ask(method, request, timeout)
            except grpc.aio.AioRpcError as error:
                if error.code() in (*_ROUTER_LOST, grpc.StatusCode.DEADLINE_EXCEEDED):
                    link.is_serving = None
                    losses.append(ApiError.from_rpc(error))
                else:
                    refusals.append(ApiError.from_rpc(error))
        if model is not None:
            raise self._most_telling([*losses, *refusals], model)
        # One router's refusal says more than the loss of another, or than its not knowing a worker.
        refusals.sort(key=lambda refusal: refusal.status == _NOT_FOUND)
        raise refusals[0] if refusals else losses[-1]

    async def ask_all(
        self, method: str, request: Message, among: Iterable[RouterLink] | None = None
    ) -> dict[RouterLink, Any]:
        """Returns the replies of the routers that answer in time."""
        links = list(self.discovery.links if among is None else among)
        calls = [link.ask(method, request, self.timeouts.router_metrics) for link in links]
        replies = zip(links, await asyncio.gather(*calls, return_exceptions=True), strict=True)
        return {link: reply for link, reply in replies if not isinstance(reply, BaseException)}

    async def statuses(self, model: str = "") -> Statuses:
        """Those of all routers, or of one model's. It raises ApiError if there are none."""
        links = self.discovery.links
        answering = [link for link in links if link.is_serving is not None]
        statuses: Statuses = await self.ask_all("Status", StatusRequest(), answering)
        if not statuses:
            # This waits longer, and fails with the cause.
            await self.ask("Status", StatusRequest())
            statuses = await self.ask_all("Status", StatusRequest())
        for link, status in statuses.items():
            link.note_status(status)
        chosen = [link for link in distinct(statuses) if not model or model in link.model_names]
        if not chosen:
            raise unknown_model(model, links) if model else ApiError(503, "No router answers.")
        return {link: statuses[link] for link in chosen}

    async def generate(
        self, request: GenerateRequest, origin: Origin
    ) -> AsyncGenerator[GenerateReply]:
        """Ends after the reply that has the usage, or raises ApiError."""
        # The seed is chosen here, so that every router that serves the request uses the same.
        if not has_seed(request):
            request.seed = secrets.randbits(63)
        progress = Resume()
        list_routers = partial(self._in_order, request, origin, progress)
        search = _RouterSearch(list_routers, self.timeouts)
        while True:
            link = await search.next_router()
            call = link.generate(request, origin.metadata)
            has_replied = False
            try:
                with link.calls.holding(call):
                    async for reply in call:
                        if not has_replied:
                            has_replied = True
                            link.note_serving()
                        note_progress(reply, progress)
                        yield reply
                        if reply.HasField("usage"):
                            return
                raise ApiError(503, "The router ended the answer early.")
            except grpc.aio.AioRpcError as error:
                failure = _as_api_error(error)
                if not _may_go_elsewhere(error, progress):
                    raise failure from None
                _note_failure(link, error)

            if has_replied:
                # The stream was cut, so it resumes from its tokens, with a search of its own.
                progress.failovers += 1
                request.resume.CopyFrom(progress)
                search = _RouterSearch(list_routers, self.timeouts)
                search.wait_for_restart(lost_at=time.monotonic())
            elif link.outage_began is not None and link.may_serve(request.model):
                search.wait_for_restart(lost_at=link.outage_began)
            search.failures.append(failure)
            if progress.failovers > MAX_RESUMES or search.is_exhausted:
                failure = self._most_telling(search.failures, request.model)
                if failure.status != _NOT_FOUND:
                    log_request(log, request.request_id, outcome="failed", code="UNAVAILABLE")
                raise failure

    async def close(self) -> None:
        await self.discovery.close()

    def _candidates(self, model: str) -> list[RouterLink]:
        """If no router is known to have a model, any may have got it since it was last asked."""
        links = self.discovery.links
        known = serving_model(links, model)
        return known + [link for link in links if not link.model_names] if known else links

    def _in_order(
        self, request: GenerateRequest, origin: Origin, progress: Resume
    ) -> list[RouterLink]:
        links = self.discovery.links
        if len(links) == 1:
            return links
        # An answer that named no model resumes by its weights alone.
        if request.model or not progress.fingerprint:
            links = self._candidates(request.model)
        if not progress.fingerprint:
            ready = distinct(
                link for link in serving_model(links, request.model) if link.is_serving
            )
            if ready and origin.router not in ready:
                origin.router = self._spreader.choose(ready, request, origin.tenant)
        first = origin.router

        def order(link: RouterLink) -> tuple[bool, ...]:
            """Routers with other weights come last, and only say why they cannot go on."""
            return (
                are_other_weights(progress.fingerprint, link.status.model.fingerprint),
                link.is_serving is None,
                not link.is_serving,
                link is not first,
                first is None or not link.shares_workers_with(first),
            )

        return sorted(links, key=order)

    def _most_telling(self, failures: list[ApiError], model: str) -> ApiError:
        """Other weights say more than a later loss, and a refusal more than any loss."""
        links = self.discovery.links
        others = [failure for failure in failures if failure.status != _NOT_FOUND]
        if len(others) < len(failures) and not (others and serving_model(links, model)):
            is_several = len({link.model_names for link in links if link.model_names}) > 1
            not_found = next(failure for failure in failures if failure.status == _NOT_FOUND)
            return unknown_model(model, links) if is_several else not_found
        changes = [failure for failure in others if failure.code == _WEIGHTS_CHANGED]
        return changes[0] if changes else others[-1]


def _note_failure(link: RouterLink, error: grpc.aio.AioRpcError) -> None:
    # Such a router is as good as any for other requests.
    if _has_other_weights(error) or error.code() == grpc.StatusCode.NOT_FOUND:
        return
    # A router that gave a verdict is alive, and only turned the request away.
    link.is_serving = None if _verdict(error) is None else False
    if link.is_serving is None and link.outage_began is None:
        link.outage_began = time.monotonic()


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
    if error.code() == grpc.StatusCode.NOT_FOUND:
        return True
    verdict = _verdict(error)
    return verdict == VERDICT_ELSEWHERE or (verdict is None and error.code() in _ROUTER_LOST)


def check_same_weights(fingerprint: str, reply: GenerateReply) -> None:
    """Raises ApiError for a reply that other weights made than those that began the request."""
    if are_other_weights(fingerprint, reply.fingerprint):
        message = str(OtherWeightsError(fingerprint, reply.fingerprint))
        raise ApiError(503, message, code=_WEIGHTS_CHANGED)
