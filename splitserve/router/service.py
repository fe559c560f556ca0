"""The Router service.

A request is checked and tokenized, placed on workers, and streamed back as text. However it ends,
it has one outcome, which is counted and logged: finished, rejected, cancelled or failed.
"""

import logging
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import grpc
from prometheus_client.core import Metric

from splitserve.config import RouterConfig
from splitserve.errors import InvalidRequestError, PromptTooLongError
from splitserve.router import hits
from splitserve.router.accounts import Account, Accounts
from splitserve.router.generation import Generation
from splitserve.router.membership import Membership
from splitserve.router.metrics import Metrics
from splitserve.router.model import Model
from splitserve.router.operations import WorkerOperations
from splitserve.router.outcome import OpenRequest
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
from splitserve.rpc.messages import has_progress
from splitserve.rpc.offload import on_thread
from splitserve.rpc.server import CallerGoneError, send
from splitserve.rpc.sizes import check_counts
from splitserve.telemetry.metrics import exposition
from splitserve.telemetry.spans import TraceParent
from splitserve.telemetry.traces import NO_TRACES, Tracer
from splitserve.v1 import router_pb2
from splitserve.v1.router_pb2 import GenerateReply, GenerateRequest, StatusReply, StatusRequest
from splitserve.v1.router_pb2_grpc import RouterServicer

log = logging.getLogger(__name__)

# Below this size, a thread costs more than the tokenizing.
_PREPARE_INLINE_BYTES = 2048
_MAX_REQUEST_ID_CHARACTERS = 200
# A status message travels in trailing metadata, whose size is limited.
_MAX_ERROR_CHARACTERS = 1000

Context = grpc.aio.ServicerContext[Any, Any]
Reply = TypeVar("Reply")
TextRequest = TypeVar("TextRequest", GenerateRequest, router_pb2.DetokenizeRequest)


class RouterService(RouterServicer):
    def __init__(
        self,
        membership: Membership,
        placer: Placer,
        channels: ChannelPool,
        accounts: Accounts,
        config: RouterConfig,
        name: str,
        tracer: Tracer = NO_TRACES,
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
        self._queued: set[OpenRequest] = set()
        self._id = secrets.token_hex(8)
        self._tracer = tracer
        self._operations = WorkerOperations(placer.store, membership, channels)
        self._metrics = Metrics(name, accounts)

    def metric_families(self) -> list[Metric]:
        return self._metrics.families(self._status(), self._placer.needed_workers())

    def note_stopping(self) -> None:
        """From now on, a call that ends early was cut by this router and not by its client."""
        self._is_stopping = True

    async def Generate(self, request: GenerateRequest, context: Context) -> None:  # type: ignore[override]
        request.request_id = request.request_id[:_MAX_REQUEST_ID_CHARACTERS] or secrets.token_hex(8)
        parent = TraceParent.of_call(context)
        root = None if parent else self._tracer.name_span(None)
        open_request = OpenRequest(request, parent, root)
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
        status = self._status()
        needs = self._placer.needed_workers()
        text = exposition(self._metrics.families(status, needs)).decode()
        return router_pb2.MetricsReply(text=text, status=status, needs=needs)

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
            router_id=self._id,
            cluster_name=self._routing.cluster_name,
            shares_prefix_cache_counts=bool(self._routing.redis),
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
        warning = await _or_abort(self._operations.drain(request.worker_id), context)
        return router_pb2.DrainReply(warning=warning)

    async def SetRole(
        self, request: router_pb2.SetRoleRequest, context: Context
    ) -> router_pb2.SetRoleReply:
        await _or_abort(self._operations.set_role(request.worker_id, request.role), context)
        return router_pb2.SetRoleReply()

    async def ResetPrefixCache(
        self, request: router_pb2.ResetPrefixCacheRequest, context: Context
    ) -> router_pb2.ResetPrefixCacheReply:
        members = list(self._store.members.values())
        await _or_abort(reset_prefix_caches(members, self._channels), context)
        return router_pb2.ResetPrefixCacheReply()

    async def _generate(self, open_request: OpenRequest, context: Context) -> None:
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
                    open_request.first_token_seconds = open_request.seconds
                    if is_new:
                        self._metrics.time_to_first_token.observe(open_request.first_token_seconds)
                        account.count_prompt(usage)
                account.count_answer_tokens(len(reply.token_ids))
                stall.renew()
                await send(context, reply)

            generation = await self._prepare(open_request, account, pass_on)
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
            self._placer.offered.note_unread_request()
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
        open_request: OpenRequest,
        account: Account,
        send_reply: Callable[[GenerateReply], Awaitable[None]],
    ) -> Generation:
        request = open_request.request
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
                tracer=self._tracer,
                trace_parent=open_request.trace_parent,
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

    def _record_outcome(self, open_request: OpenRequest, failure: CallError | None) -> None:
        outcome = open_request.outcome(failure)
        if account := open_request.account:
            account.outcomes[outcome] += 1
        self.counts["running"] -= 1
        self.counts[outcome] += 1
        if open_request.generation and outcome == "finished":
            self._metrics.count_finished(open_request.generation.trace, open_request.seconds)
        model = self._membership.model
        open_request.report(failure, model.name if model else "", self._tracer)


async def _or_abort(work: Awaitable[Reply], context: Context) -> Reply:
    try:
        return await work
    except CallError as error:
        await context.abort(error.code, str(error)[:_MAX_ERROR_CHARACTERS])


def _caller_retries(context: Context) -> bool:
    return RETRIES_KEY in dict(context.invocation_metadata() or ())
