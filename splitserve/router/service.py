"""The Router service.

A request is checked and tokenized, placed on workers, and streamed back as text. However it ends,
it has one outcome, which is counted and logged: finished, rejected, cancelled or failed.
"""

import logging
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import grpc

from splitserve.config import RouterConfig
from splitserve.errors import InvalidRequestError, PromptTooLongError
from splitserve.router import hits
from splitserve.router.accounts import Account, Accounts
from splitserve.router.generation import Generation
from splitserve.router.membership import LAST_DECODE_WARNING, Membership
from splitserve.router.metrics import Metrics
from splitserve.router.model import Model
from splitserve.router.placement import Placer
from splitserve.router.request import prepare
from splitserve.router.reset import reset_prefix_caches
from splitserve.router.status import describe_workers, sum_expert_load
from splitserve.router.tokenizing import detokenize, tokenize
from splitserve.rpc.calls import (
    RETRIES_KEY,
    CallError,
    TooLongError,
    TurnedAwayError,
)
from splitserve.rpc.channels import ChannelPool
from splitserve.rpc.idle_timeout import idle_timeout
from splitserve.rpc.messages import has_progress, to_json
from splitserve.rpc.offload import on_thread
from splitserve.rpc.server import CallerGoneError, send
from splitserve.rpc.sizes import check_counts
from splitserve.telemetry.logs import log_request
from splitserve.v1 import router_pb2
from splitserve.v1.registry_pb2 import ROLE_DECODE
from splitserve.v1.router_pb2 import GenerateReply, GenerateRequest, StatusReply, StatusRequest
from splitserve.v1.router_pb2_grpc import RouterServicer
from splitserve.v1.worker_pb2 import DrainWorkerRequest
from splitserve.v1.worker_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)

# Below this size, a thread costs more than the tokenizing.
_PREPARE_INLINE_BYTES = 2048
_MAX_REQUEST_ID_CHARACTERS = 200
# A status message travels in trailing metadata, whose size is limited.
_MAX_ERROR_CHARACTERS = 1000
_DRAIN_CALL_SECONDS = 5
_REJECTIONS = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
)

Context = grpc.aio.ServicerContext[Any, Any]
Reply = TypeVar("Reply")
TextRequest = TypeVar("TextRequest", GenerateRequest, router_pb2.DetokenizeRequest)


@dataclass(eq=False)
class _OpenRequest:
    request: GenerateRequest
    arrived_at: float
    account: Account | None = None
    generation: Generation | None = None


class RouterService(RouterServicer):
    def __init__(
        self,
        membership: Membership,
        placer: Placer,
        channels: ChannelPool,
        accounts: Accounts,
        config: RouterConfig,
        name: str,
    ) -> None:
        # The keys are the fields of RequestCounts.
        self.counts: Counter[str] = Counter()
        self._is_stopping = False
        self._membership = membership
        self._placer = placer
        self._store = placer.store
        self._channels = channels
        self._accounts = accounts
        self._routing = config.routing
        self._timeouts = config.timeouts
        # These requests have no token yet.
        self._queued: set[_OpenRequest] = set()
        self._metrics = Metrics(name, self._status, accounts)

    def note_stopping(self) -> None:
        """From now on, a call that ends early was cut by this router and not by its client."""
        self._is_stopping = True

    async def Generate(self, request: GenerateRequest, context: Context) -> None:  # type: ignore[override]
        request.request_id = request.request_id[:_MAX_REQUEST_ID_CHARACTERS] or secrets.token_hex(8)
        open_request = _OpenRequest(request, arrived_at=time.monotonic())
        failure = None
        self.counts.update(["received", "running"])
        try:
            await self._generate(open_request, context)
        except CallerGoneError:
            pass
        except Exception as error:
            failure = self._as_call_error(error)
        finally:
            self._queued.discard(open_request)
            is_retried = isinstance(failure, TurnedAwayError) and _caller_retries(context)
            if is_retried or self._is_stopping:
                # The request gets its outcome from another router, or from the caller.
                self.counts.subtract(["received", "running"])
            else:
                self._record_outcome(open_request, failure)
            # The two refer to each other, which would keep the tokens until a full collection.
            open_request.generation = None
        if failure:
            message = str(failure)[:_MAX_ERROR_CHARACTERS]
            await context.abort(failure.code, message, failure.trailing_metadata)

    async def Status(self, request: StatusRequest, context: Context) -> StatusReply:
        return self._status()

    async def Metrics(
        self, request: router_pb2.MetricsRequest, context: Context
    ) -> router_pb2.MetricsReply:
        return router_pb2.MetricsReply(text=self._metrics.text())

    async def Tokenize(
        self, request: GenerateRequest, context: Context
    ) -> router_pb2.TokenizeReply:
        reply = await self._with_model(tokenize, request, context)
        reply.max_model_len = self._membership.max_model_len
        return reply

    async def Detokenize(
        self, request: router_pb2.DetokenizeRequest, context: Context
    ) -> router_pb2.DetokenizeReply:
        return await self._with_model(detokenize, request, context)

    async def _with_model(
        self, work: Callable[[TextRequest, Model], Reply], request: TextRequest, context: Context
    ) -> Reply:
        """Runs `work` on a thread, with the model that the request names."""
        try:
            model = self._model(request.model)
            return await on_thread(request.ByteSize(), partial(work, request, model))
        except Exception as error:
            failure = self._as_call_error(error)
        await context.abort(failure.code, str(failure)[:_MAX_ERROR_CHARACTERS])

    def _status(self) -> StatusReply:
        store = self._store
        model = self._membership.model
        reply = StatusReply(
            workers=describe_workers(store.members.values()),
            queued_requests=len(self._queued),
            requests=router_pb2.RequestCounts(**self.counts),
            prefix_cache=hits.describe(store.hit_counts),
        )
        if model:
            reply.model.name = model.name
            reply.model.other_names.extend(model.other_names)
            reply.model.fingerprint = model.weights.fingerprint
            reply.model.max_model_len = self._membership.max_model_len
        return reply

    async def ExpertLoad(
        self, request: router_pb2.ExpertLoadRequest, context: Context
    ) -> router_pb2.ExpertLoadReply:
        try:
            healthy = [member for member in self._store.members.values() if member.is_healthy]
            return await sum_expert_load(healthy, self._channels)
        except grpc.aio.AioRpcError as error:
            await context.abort(
                grpc.StatusCode.UNAVAILABLE, f"A worker gave no counts: {error.details()}"
            )

    async def Drain(
        self, request: router_pb2.DrainRequest, context: Context
    ) -> router_pb2.DrainReply:
        members = self._store.members.values()
        replicas = [member for member in members if member.id.worker == request.worker_id]
        if not replicas:
            known = ", ".join(sorted({member.id.worker for member in members})) or "none"
            message = f"There is no worker {request.worker_id[:100]!r}. The workers are: {known}."
            await context.abort(grpc.StatusCode.NOT_FOUND, message[:2000])
        try:
            with self._channels.use(replicas[0].info.address) as channel:
                await WorkerStub(channel).Drain(
                    DrainWorkerRequest(),
                    timeout=_DRAIN_CALL_SECONDS,
                    metadata=self._channels.metadata,
                )
        except grpc.aio.AioRpcError as error:
            await context.abort(
                grpc.StatusCode.UNAVAILABLE, f"The worker does not answer: {error.details()}"
            )
        await self._membership.note_drain(request.worker_id)
        was_last = replicas[0].info.role == ROLE_DECODE and not self._membership.can_decode
        return router_pb2.DrainReply(warning=LAST_DECODE_WARNING if was_last else "")

    async def ResetPrefixCache(
        self, request: router_pb2.ResetPrefixCacheRequest, context: Context
    ) -> router_pb2.ResetPrefixCacheReply:
        try:
            await reset_prefix_caches(list(self._store.members.values()), self._channels)
        except CallError as error:
            await context.abort(error.code, str(error)[:_MAX_ERROR_CHARACTERS])
        return router_pb2.ResetPrefixCacheReply()

    async def _generate(self, open_request: _OpenRequest, context: Context) -> None:
        account, is_trusted = self._accounts.of(dict(context.invocation_metadata() or ()))
        open_request.account = account
        check_counts(open_request.request)
        is_new = not has_progress(open_request.request.resume)
        self._check_admission(is_new)
        self._queued.add(open_request)
        # One deadline covers a worker that makes no token and a client that takes none.
        async with idle_timeout(self._routing.stall_timeout) as stall:

            async def pass_on(reply: GenerateReply) -> None:
                if open_request in self._queued:
                    self._queued.remove(open_request)
                    if is_new:
                        waited = time.monotonic() - open_request.arrived_at
                        self._metrics.time_to_first_token.observe(waited)
                        account.count_prompt(usage)
                account.count_answer_tokens(len(reply.token_ids))
                stall.renew()
                await send(context, reply)

            generation = await self._prepare(open_request.request, account, pass_on)
            open_request.generation = generation
            usage = generation.usage
            # A stream that a gateway resumes was let in and paid for where it began.
            is_paid = is_trusted and not is_new
            with account.serving(generation.open_answers, usage, is_paid):
                await generation.run()

    def _check_admission(self, is_new: bool) -> None:
        if self._membership.is_leaving:
            raise TurnedAwayError("This router is shutting down.")
        if is_new and len(self._queued) >= self._routing.max_queued_requests:
            raise CallError(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"{len(self._queued)} requests are waiting, which is --max-queued-requests. "
                "Try again shortly.",
            )

    def _model(self, name: str) -> Model:
        """The served model, if a request that asks for this name can be served now."""
        model = self._membership.model
        if not (model and self._membership.max_model_len):
            raise TurnedAwayError("No decode worker is ready.")
        if name not in ("", model.name, *model.other_names):
            message = f"The model {name[:200]!r} is not served here; {model.name!r} is."
            raise CallError(grpc.StatusCode.NOT_FOUND, message)
        return model

    async def _prepare(
        self,
        request: GenerateRequest,
        account: Account,
        send_reply: Callable[[GenerateReply], Awaitable[None]],
    ) -> Generation:
        self._membership.check_weights(request.resume.fingerprint)
        model = self._model(request.model)
        max_model_len = self._membership.max_model_len

        def make_generation() -> Generation:
            return Generation(
                prepare(request, model, max_model_len, account),
                placer=self._placer,
                channels=self._channels,
                metrics=self._metrics,
                timeouts=self._timeouts,
                send=send_reply,
            )

        size = request.ByteSize()
        may_need_grammar = request.json_schema or request.tools or request.HasField("text_format")
        if size < _PREPARE_INLINE_BYTES and not may_need_grammar:
            return make_generation()
        return await on_thread(size, make_generation)

    def _as_call_error(self, error: Exception) -> CallError:
        match error:
            case CallError():
                return error
            case PromptTooLongError():
                return TooLongError(error)
            case InvalidRequestError():
                return CallError(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            case TimeoutError():
                waited = f"{self._routing.stall_timeout:g} s (--stall-timeout)"
                return CallError(
                    grpc.StatusCode.DEADLINE_EXCEEDED, f"No token passed for {waited}."
                )
        log.error("A request failed unexpectedly.", exc_info=error)
        return CallError(grpc.StatusCode.INTERNAL, "The router failed; its log has the cause.")

    def _record_outcome(self, open_request: _OpenRequest, failure: CallError | None) -> None:
        """The log line has no text of the request's, and no message that might quote some."""
        generation = open_request.generation
        seconds = time.monotonic() - open_request.arrived_at
        facts: dict[str, object] = {"seconds": round(seconds, 3)}
        if failure:
            outcome = "rejected" if failure.code in _REJECTIONS else "failed"
            facts["code"] = failure.code.name
        else:
            # A caller that hangs up on the last reply has not cancelled anything.
            outcome = "finished" if generation and generation.is_complete else "cancelled"
        if generation:
            facts |= to_json(generation.usage) | {
                "prefill": generation.trace.prefill_worker or "none",
                "decode": generation.trace.decode_worker or "none",
                "failovers": generation.trace.failovers,
            }
        if account := open_request.account:
            account.outcomes[outcome] += 1
            if account.name:
                facts["tenant"] = account.name
        self.counts["running"] -= 1
        self.counts[outcome] += 1
        if generation and outcome == "finished":
            self._metrics.count_finished(generation.trace, seconds)
        log_request(log, open_request.request.request_id, outcome=outcome, **facts)


def _caller_retries(context: Context) -> bool:
    return RETRIES_KEY in dict(context.invocation_metadata() or ())
