"""The Router service.

A request is checked and tokenized, placed on workers, and streamed back as text. However it ends,
it has one outcome: finished, rejected, cancelled or failed.
"""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc

from splitserve.errors import InvalidRequestError
from splitserve.lifecycle import Listener
from splitserve.network import join_address, local_name
from splitserve.router.generation import Generation
from splitserve.router.placement import Placer, UnavailableError
from splitserve.router.policy import PolicyName
from splitserve.router.registry import ModelOverrides, Registry
from splitserve.router.request import Job, prepare
from splitserve.router.status import describe_workers, sum_expert_load
from splitserve.router.store import MemoryStore, Store
from splitserve.rpc import CallerGoneError, ChannelPool, Server, send
from splitserve.v1 import router_pb2
from splitserve.v1.registry_pb2_grpc import add_RegistryServicer_to_server
from splitserve.v1.router_pb2 import GenerateReply, GenerateRequest, StatusReply, StatusRequest
from splitserve.v1.router_pb2_grpc import RouterServicer, add_RouterServicer_to_server

log = logging.getLogger(__name__)

_PREPARE_INLINE_BYTES = 2048  # below this, a thread costs more than the tokenizing

Context = grpc.aio.ServicerContext[GenerateRequest, GenerateReply]


class UnknownModelError(Exception):
    pass


class RouterService(RouterServicer):
    def __init__(self, store: Store, registry: Registry, policy: PolicyName) -> None:
        self._store = store
        self._registry = registry
        self._placer = Placer(store, policy)
        self._channels = ChannelPool()
        self._counts: Counter[str] = Counter()

    async def Generate(self, request: GenerateRequest, context: Context) -> None:  # type: ignore[override]
        self._counts.update(["received", "running"])
        outcome = "cancelled"
        try:
            job = await self._prepare(request)
            with self._placer.place(job) as placement:
                generation = Generation(job, placement, self._channels, partial(send, context))
                try:
                    await generation.run()
                finally:
                    if generation.is_complete:  # even if the caller hangs up on the last reply
                        outcome = "finished"
        except CallerGoneError:
            pass
        except Exception as error:
            if outcome != "finished":
                outcome, code, message = _explain(error)
                await context.abort(code, message)
        finally:
            self._counts["running"] -= 1
            self._counts[outcome] += 1

    async def Status(self, request: StatusRequest, context: object) -> StatusReply:
        store, model = self._store, self._registry.model
        reply = StatusReply(
            workers=describe_workers(store.members.values()),
            requests=router_pb2.RequestCounts(**self._counts),
            prefix_cache=router_pb2.PrefixCacheCounts(
                prompt_tokens=store.prompt_tokens, hit_tokens=store.hit_tokens
            ),
        )
        if model:
            reply.model.name, reply.model.max_model_len = model.name, self._registry.max_model_len
        return reply

    async def ExpertLoad(
        self, request: router_pb2.ExpertLoadRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> router_pb2.ExpertLoadReply:
        try:
            return await sum_expert_load(list(self._store.members.values()), self._channels)
        except grpc.aio.AioRpcError as error:
            message = f"A worker did not give its counts: {error.details()}"
            await context.abort(grpc.StatusCode.UNAVAILABLE, message)

    async def _prepare(self, request: GenerateRequest) -> Job:
        model, limit = self._registry.model, self._registry.max_model_len
        if not (model and limit):
            raise UnavailableError("No decode worker is ready.")
        if request.model not in ("", model.name):
            raise UnknownModelError(
                f"The model {request.model[:200]!r} is not served here; {model.name!r} is."
            )
        if request.ByteSize() < _PREPARE_INLINE_BYTES:
            return prepare(request, model, limit)
        return await asyncio.to_thread(prepare, request, model, limit)


def _explain(error: Exception) -> tuple[str, grpc.StatusCode, str]:
    """The outcome, and what the caller is told."""
    match error:
        case InvalidRequestError():
            return "rejected", grpc.StatusCode.INVALID_ARGUMENT, str(error)[:1000]
        case UnknownModelError():
            return "rejected", grpc.StatusCode.NOT_FOUND, str(error)
        case UnavailableError():
            return "failed", grpc.StatusCode.UNAVAILABLE, str(error)
        case grpc.aio.AioRpcError():
            is_fault = error.code() in (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)
            code = grpc.StatusCode.INTERNAL if is_fault else grpc.StatusCode.UNAVAILABLE
            return "failed", code, f"The decode worker failed: {error.details()}"
    log.error("A request failed unexpectedly.", exc_info=error)
    return "failed", grpc.StatusCode.INTERNAL, "The router failed; its log has the cause."


@dataclass(frozen=True)
class RouterSettings:
    host: str
    grpc_port: int
    policy: PolicyName
    overrides: ModelOverrides
    awaited_workers: int


async def serve_router(settings: RouterSettings, listener: Listener) -> None:
    server = Server(settings.host, settings.grpc_port, ["Router", "Registry"])
    store = MemoryStore()
    registry = Registry(store, settings.overrides, settings.awaited_workers, server.set_serving)
    add_RegistryServicer_to_server(registry, server.grpc)
    add_RouterServicer_to_server(RouterService(store, registry, settings.policy), server.grpc)
    await server.set_serving(False)
    await server.grpc.start()
    listener.ready(join_address(local_name(settings.host), server.port), "router")
    await server.grpc.wait_for_termination()
