"""The Router service.

A request is checked and tokenized, placed on workers, and streamed back as text. However it ends,
it has one outcome, which is counted and logged: finished, rejected, cancelled or failed.
"""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import grpc

from splitserve.config import RouterConfig
from splitserve.errors import InvalidRequestError
from splitserve.router.chat import read_tools
from splitserve.router.generation import Generation
from splitserve.router.membership import Membership
from splitserve.router.metrics import Metrics
from splitserve.router.placement import Placer
from splitserve.router.request import Job, Model, make_prompt, prepare
from splitserve.router.status import describe_workers, sum_expert_load
from splitserve.rpc.calls import RETRIES_KEY, VERDICT_KEY, CallError, TurnedAwayError
from splitserve.rpc.channels import ChannelPool
from splitserve.rpc.idle_timeout import idle_timeout
from splitserve.rpc.messages import to_json
from splitserve.rpc.server import CallerGoneError, send
from splitserve.rpc.validation import check_token_ids
from splitserve.telemetry.logs import log_request
from splitserve.v1 import router_pb2
from splitserve.v1.router_pb2 import GenerateReply, GenerateRequest, StatusReply, StatusRequest
from splitserve.v1.router_pb2_grpc import RouterServicer
from splitserve.v1.worker_pb2 import DrainWorkerRequest
from splitserve.v1.worker_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)

_PREPARE_INLINE_BYTES = 2048  # below this, a thread costs more than the tokenizing
_MOST_TOKENIZED = 1 << 20  # clients count tokens to learn that a prompt is too long
_Code = grpc.StatusCode
_REJECTIONS = (_Code.INVALID_ARGUMENT, _Code.NOT_FOUND, _Code.RESOURCE_EXHAUSTED)

Context = grpc.aio.ServicerContext[Any, Any]
Reply = TypeVar("Reply")


@dataclass(eq=False)
class _Call:
    request: GenerateRequest
    began: float
    generation: Generation | None = None


class RouterService(RouterServicer):
    def __init__(
        self,
        membership: Membership,
        placer: Placer,
        channels: ChannelPool,
        config: RouterConfig,
        name: str,
    ) -> None:
        self.counts: Counter[str] = Counter()
        self._membership = membership
        self._placer = placer
        self._store = placer.store
        self._channels = channels
        self._limits = config.routing
        self._timeouts = config.timeouts
        self._queued: set[_Call] = set()  # those that have no token yet
        self._metrics = Metrics(name, self._status)

    async def Generate(self, request: GenerateRequest, context: Context) -> None:  # type: ignore[override]
        request.request_id = request.request_id[:200] or secrets.token_hex(8)
        call, failure = _Call(request, time.monotonic()), None
        self.counts.update(["received", "running"])
        try:
            await self._generate(call, context)
        except CallerGoneError:
            pass
        except Exception as error:
            failure = self._explain(error)
        finally:
            self._queued.discard(call)
            is_turned_away = isinstance(failure, TurnedAwayError)
            if is_turned_away and RETRIES_KEY in dict(context.invocation_metadata() or ()):
                self.counts.subtract(["received", "running"])  # its outcome comes elsewhere
            else:
                self._account(call, failure, time.monotonic() - call.began)
        if failure:
            verdict = VERDICT_KEY, "elsewhere" if is_turned_away else "final"
            await context.abort(failure.code, str(failure)[:1000], (verdict,))

    async def Status(self, request: StatusRequest, context: Context) -> StatusReply:
        return self._status()

    async def Metrics(
        self, request: router_pb2.MetricsRequest, context: Context
    ) -> router_pb2.MetricsReply:
        return router_pb2.MetricsReply(text=self._metrics.text())

    async def Tokenize(
        self, request: GenerateRequest, context: Context
    ) -> router_pb2.TokenizeReply:
        def tokenize(model: Model, limit: int) -> router_pb2.TokenizeReply:
            tools = read_tools(request, model.chat).offered
            tokens, _ = make_prompt(request, model, tools, _MOST_TOKENIZED)
            return router_pb2.TokenizeReply(token_ids=tokens, max_model_len=limit)

        return await self._with_model(request.model, tokenize, context)

    async def Detokenize(
        self, request: router_pb2.DetokenizeRequest, context: Context
    ) -> router_pb2.DetokenizeReply:
        def detokenize(model: Model, limit: int) -> router_pb2.DetokenizeReply:
            check_token_ids(request.token_ids, model.vocab_size, "tokens")
            text = model.tokenizer.decode(list(request.token_ids), skip_special_tokens=False)
            return router_pb2.DetokenizeReply(text=text)

        return await self._with_model(request.model, detokenize, context)

    async def _with_model(
        self, name: str, work: Callable[[Model, int], Reply], context: Context
    ) -> Reply:
        try:
            return await asyncio.to_thread(work, *self._model(name))
        except Exception as error:
            failure = self._explain(error)
        await context.abort(failure.code, str(failure)[:1000])

    def _status(self) -> StatusReply:
        store, model = self._store, self._membership.model
        reply = StatusReply(
            workers=describe_workers(store.members.values()),
            queued_requests=len(self._queued),
            requests=router_pb2.RequestCounts(**self.counts),
            prefix_cache=router_pb2.PrefixCacheCounts(
                prompt_tokens=store.prompt_tokens, hit_tokens=store.hit_tokens
            ),
        )
        if model:
            reply.model.name, reply.model.max_model_len = model.name, self._membership.max_model_len
        return reply

    async def ExpertLoad(
        self, request: router_pb2.ExpertLoadRequest, context: Context
    ) -> router_pb2.ExpertLoadReply:
        try:
            healthy = [member for member in self._store.members.values() if member.is_healthy]
            return await sum_expert_load(healthy, self._channels)
        except grpc.aio.AioRpcError as error:
            await context.abort(_Code.UNAVAILABLE, f"A worker gave no counts: {error.details()}")

    async def Drain(
        self, request: router_pb2.DrainRequest, context: Context
    ) -> router_pb2.DrainReply:
        members = self._store.members.values()
        replicas = [member for member in members if member.id.worker == request.worker_id]
        if not replicas:
            known = ", ".join(sorted({member.id.worker for member in members})) or "none"
            message = f"There is no worker {request.worker_id[:100]!r}. The workers are: {known}."
            await context.abort(_Code.NOT_FOUND, message[:2000])
        try:
            with self._channels.use(replicas[0].info.address) as channel:
                await WorkerStub(channel).Drain(
                    DrainWorkerRequest(), timeout=5, metadata=self._channels.metadata
                )
        except grpc.aio.AioRpcError as error:
            await context.abort(_Code.UNAVAILABLE, f"The worker does not answer: {error.details()}")
        for member in replicas:
            member.load.draining = True
        return router_pb2.DrainReply()

    async def _generate(self, call: _Call, context: Context) -> None:
        limits = self._limits
        if self._membership.is_leaving:
            raise TurnedAwayError("This router is shutting down.")
        if len(self._queued) >= limits.max_queued_requests and not call.request.HasField("resume"):
            raise CallError(
                _Code.RESOURCE_EXHAUSTED,
                f"{len(self._queued)} requests are waiting, which is --max-queued-requests. "
                "Try again shortly.",
            )
        self._queued.add(call)
        # One deadline covers a worker that makes no token and a client that takes none.
        async with idle_timeout(limits.stall_timeout) as stall:

            async def pass_on(reply: GenerateReply) -> None:
                if call in self._queued and not call.request.HasField("resume"):
                    self._metrics.first_token.observe(time.monotonic() - call.began)
                self._queued.discard(call)
                stall.renew()
                await send(context, reply)

            job = await self._prepare(call.request)
            begin = partial(
                Generation,
                job,
                self._placer,
                self._channels,
                self._metrics,
                pass_on,
                self._timeouts,
            )
            # Resuming turns all the earlier tokens into text again.
            call.generation = await asyncio.to_thread(begin) if job.is_resumed else begin()
            await call.generation.run()

    def _model(self, name: str) -> tuple[Model, int]:
        model, limit = self._membership.model, self._membership.max_model_len
        if not (model and limit):
            raise TurnedAwayError("No decode worker is ready.")
        if name not in ("", model.name):
            message = f"The model {name[:200]!r} is not served here; {model.name!r} is."
            raise CallError(_Code.NOT_FOUND, message)
        return model, limit

    async def _prepare(self, request: GenerateRequest) -> Job:
        model, limit = self._model(request.model)
        if request.ByteSize() < _PREPARE_INLINE_BYTES and not (
            request.json_schema or request.tools
        ):
            return prepare(request, model, limit)
        return await asyncio.to_thread(prepare, request, model, limit)

    def _explain(self, error: Exception) -> CallError:
        match error:
            case CallError():
                return error
            case InvalidRequestError():
                return CallError(_Code.INVALID_ARGUMENT, str(error))
            case TimeoutError():
                waited = f"{self._limits.stall_timeout:g} s (--stall-timeout)"
                return CallError(_Code.DEADLINE_EXCEEDED, f"No token passed for {waited}.")
        log.error("A request failed unexpectedly.", exc_info=error)
        return CallError(_Code.INTERNAL, "The router failed; its log has the cause.")

    def _account(self, call: _Call, failure: CallError | None, seconds: float) -> None:
        """The line has no text of the request's, and no message that might quote some."""
        generation = call.generation
        facts: dict[str, object] = {"seconds": round(seconds, 3)}
        if failure:
            outcome = "rejected" if failure.code in _REJECTIONS else "failed"
            facts["code"] = failure.code.name
        else:  # a caller may hang up on the last reply
            outcome = "finished" if generation and generation.is_complete else "cancelled"
        if generation:
            facts |= to_json(generation.usage) | {
                "prefill": generation.trace.prefill_worker or "none",
                "decode": generation.trace.decode_worker or "none",
                "failovers": generation.trace.failovers,
            }
        self.counts["running"] -= 1
        self.counts[outcome] += 1
        if generation and outcome == "finished":
            self._metrics.count_finished(generation.trace, seconds)
        log_request(log, call.request.request_id, outcome=outcome, **facts)
