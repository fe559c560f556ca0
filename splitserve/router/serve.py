"""Puts a router together, and runs it until it is told to leave."""

import asyncio
import socket
import time
from dataclasses import dataclass

import prometheus_client

from splitserve.errors import UserError
from splitserve.router.membership import Membership, ModelOverrides
from splitserve.router.placement import Placer
from splitserve.router.policy import PolicyName
from splitserve.router.redis_store import RedisStore
from splitserve.router.registry import Registry
from splitserve.router.service import RequestLimits, RouterService
from splitserve.router.store import MemoryStore
from splitserve.rpc.lifecycle import DRAIN_SECONDS, Supervisor, run_together
from splitserve.rpc.multiplex import MultiplexService
from splitserve.rpc.network import is_loopback, join_address, local_name
from splitserve.rpc.security import Security
from splitserve.rpc.server import ChannelPool, Server
from splitserve.v1.multiplex_pb2_grpc import add_MultiplexServicer_to_server
from splitserve.v1.registry_pb2_grpc import add_RegistryServicer_to_server
from splitserve.v1.router_pb2 import GenerateRequest
from splitserve.v1.router_pb2_grpc import add_RouterServicer_to_server


@dataclass(frozen=True)
class RouterSettings:
    host: str
    grpc_port: int
    policy: PolicyName
    overrides: ModelOverrides
    limits: RequestLimits
    awaited_workers: int
    redis: str | None
    redis_namespace: str
    security: Security
    inner_port: int | None  # plain, on loopback, for the services that `up` starts


async def serve_router(settings: RouterSettings, supervisor: Supervisor) -> None:
    if settings.security.api_key and not (settings.security.secret or is_loopback(settings.host)):
        raise UserError(
            "Beyond loopback, --api-key needs --secret too, or anyone could join as a worker and "
            "be sent the prompts. Give every service the same one."
        )
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    server = Server(settings.host, settings.grpc_port, ["Router", "Registry"], settings.security)
    inner = None
    if settings.inner_port is not None:
        inner = server.grpc.add_insecure_port(f"127.0.0.1:{settings.inner_port}")
    settings.security.warn_if_open(settings.host, "--api-key", "--secret")
    shared = RedisStore(settings.redis, settings.redis_namespace) if settings.redis else None
    store, channels = shared or MemoryStore(), ChannelPool(settings.security)
    membership = Membership(
        store, channels, settings.overrides, settings.awaited_workers, server.set_serving
    )
    placer, name = Placer(store, settings.policy), f"{socket.gethostname()}:{server.port}"
    service = RouterService(membership, placer, channels, settings.limits, name)
    add_RegistryServicer_to_server(Registry(store, membership), server.grpc)
    add_RouterServicer_to_server(service, server.grpc)
    add_MultiplexServicer_to_server(
        MultiplexService(service.Generate, GenerateRequest), server.grpc
    )
    await server.set_serving(False)
    await server.grpc.start()
    supervisor.ready(
        join_address(local_name(settings.host), server.port),
        f"127.0.0.1:{inner}" if inner else "router",
    )

    async def leave_when_told() -> None:
        told = asyncio.Event()
        supervisor.on_terminate(told.set)
        await told.wait()
        membership.is_leaving = True
        await membership.update_health()
        deadline = time.monotonic() + DRAIN_SECONDS  # then gateways resume the rest elsewhere
        while service.counts["running"] and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.1)  # for the last replies to leave
        supervisor.leave()

    if shared:
        shared.on_stranger = membership.meet
    await run_together(leave_when_told(), *([shared.run()] if shared else []))
