"""Puts a router together, and runs it until it is told to leave."""

import asyncio
import socket
import time
from pathlib import Path

import prometheus_client

from splitserve.config import RouterConfig
from splitserve.errors import UserError
from splitserve.router.membership import Membership, ModelOverrides
from splitserve.router.placement import Placer
from splitserve.router.redis_store import RedisStore
from splitserve.router.registry import Registry
from splitserve.router.service import RequestLimits, RouterService
from splitserve.router.store import MemoryStore
from splitserve.rpc.channels import ChannelPool
from splitserve.rpc.lifecycle import Supervisor, run_together
from splitserve.rpc.multiplex import MultiplexService
from splitserve.rpc.network import is_loopback, join_address, local_name
from splitserve.rpc.security import warn_if_open
from splitserve.rpc.server import Server
from splitserve.text.jsonfile import read_text
from splitserve.text.template import ChatTemplate
from splitserve.v1.multiplex_pb2_grpc import add_MultiplexServicer_to_server
from splitserve.v1.registry_pb2_grpc import add_RegistryServicer_to_server
from splitserve.v1.router_pb2 import GenerateRequest
from splitserve.v1.router_pb2_grpc import add_RouterServicer_to_server


async def run_router(config: RouterConfig, supervisor: Supervisor) -> None:
    routing = config.routing
    overrides = ModelOverrides(routing.served_model_name, _template(routing.chat_template))
    limits = RequestLimits(routing.max_queued_requests, routing.stall_timeout)
    if config.security.api_key and not (config.security.secret or is_loopback(config.host)):
        raise UserError(
            "Beyond loopback, --api-key needs --secret too, or anyone could join as a worker and "
            "be sent the prompts. Give every service the same one."
        )
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    server = Server(
        config.host, config.grpc_port, ["Router", "Registry"], config.security, config.timeouts
    )
    inner = None
    if config.inner_port is not None:
        inner = server.grpc.add_insecure_port(f"127.0.0.1:{config.inner_port}")
    warn_if_open(config.security, config.host, "--api-key", "--secret")
    shared = (
        RedisStore(config.routing.redis, config.routing.redis_namespace)
        if config.routing.redis
        else None
    )
    store, channels = shared or MemoryStore(), ChannelPool(config.security, config.timeouts)
    membership = Membership(store, channels, overrides, config.wait_for_workers, server.set_serving)
    placer, name = (
        Placer(store, config.routing.routing_policy),
        f"{socket.gethostname()}:{server.port}",
    )
    service = RouterService(membership, placer, channels, limits, name)
    add_RegistryServicer_to_server(Registry(store, membership), server.grpc)
    add_RouterServicer_to_server(service, server.grpc)
    add_MultiplexServicer_to_server(
        MultiplexService(service.Generate, GenerateRequest), server.grpc
    )
    await server.set_serving(False)
    await server.grpc.start()
    supervisor.ready(
        join_address(local_name(config.host), server.port),
        f"127.0.0.1:{inner}" if inner else "router",
    )

    async def leave_when_told() -> None:
        told = asyncio.Event()
        supervisor.on_terminate(told.set)
        await told.wait()
        membership.is_leaving = True
        await membership.update_health()
        deadline = (
            time.monotonic() + config.timeouts.drain
        )  # then gateways resume the rest elsewhere
        while service.counts["running"] and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.1)  # for the last replies to leave
        supervisor.leave()

    if shared:
        shared.on_stranger = membership.meet
    await run_together(leave_when_told(), *([shared.run()] if shared else []))


def _template(given: str | None) -> str | None:
    if given is None:
        return None
    source = given if "{" in given else read_text(Path(given).expanduser())
    ChatTemplate(source, {})  # a syntax error should stop the start, not the first request
    return source
