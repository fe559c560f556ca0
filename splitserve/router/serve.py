"""Puts a router together and runs it.

A router listens at once, and reports healthy when a decode worker has joined. When it is told to
leave it turns new requests away, finishes those that it has, and returns.
"""

import asyncio
import socket
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

import prometheus_client

from splitserve.config import RouterConfig, RoutingConfig, Timeouts
from splitserve.errors import UserError
from splitserve.router.accounts import Accounts
from splitserve.router.membership import Membership
from splitserve.router.placement import Placer
from splitserve.router.redis_store import RedisStore
from splitserve.router.registry import Registry
from splitserve.router.service import RouterService
from splitserve.router.store import MemoryStore
from splitserve.rpc.channels import ChannelPool
from splitserve.rpc.counted_service import add_counted_service
from splitserve.rpc.lifecycle import Supervisor, run_until_first
from splitserve.rpc.multiplex import MultiplexService
from splitserve.rpc.network import is_loopback, join_address, local_name
from splitserve.rpc.probes import serving_probes
from splitserve.rpc.security import warn_if_open
from splitserve.rpc.server import Server
from splitserve.telemetry.traces import tracing
from splitserve.text.jsonfile import read_text
from splitserve.text.template import ChatTemplate
from splitserve.v1 import multiplex_pb2, router_pb2
from splitserve.v1.registry_pb2_grpc import add_RegistryServicer_to_server
from splitserve.v1.router_pb2 import GenerateRequest

_DRAIN_POLL_SECONDS = 0.05
# A drained router stays this long, so that its last replies leave.
_FLUSH_SECONDS = 0.1


async def run_router(config: RouterConfig, supervisor: Supervisor) -> None:
    """Serves until the router has drained, or until it is cancelled."""
    routing = _with_template_source(config.routing)
    timeouts = config.timeouts
    _check_keys(config)
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

    async with AsyncExitStack() as stack:
        probes = await stack.enter_async_context(serving_probes(config.host, config.metrics_port))
        tracer = await stack.enter_async_context(tracing("router", config.logs))
        channels = ChannelPool(config.security, timeouts)
        stack.push_async_callback(channels.close)
        store = MemoryStore()
        if routing.redis:
            store = RedisStore(routing.redis, routing.redis_namespace, timeouts)
            stack.push_async_callback(store.close)

        services = ["Router", "Registry"]
        server = Server(config.host, config.grpc_port, services, config.security, timeouts)
        membership = Membership(
            store, channels, replace(config, routing=routing), server.set_serving
        )
        stack.push_async_callback(membership.close)
        # The server stops first, so that callers see a lost router and not one that lost its
        # workers, and resume elsewhere.
        stack.push_async_callback(server.stop)
        summary = _listen_on_inner_port(server, config.inner_host, config.inner_port) or "router"
        warn_if_open(config.security, config.host, "--api-key", "--secret")

        placer = Placer(store, routing.routing_policy, config.targets)
        accounts = Accounts(server.keyring)
        name = f"{socket.gethostname()}:{server.port}"
        service = RouterService(membership, placer, channels, accounts, config, name, tracer)
        probes.is_ready = lambda: membership.is_serving
        probes.metrics = service.metric_families
        stack.callback(service.note_stopping)
        add_RegistryServicer_to_server(Registry(store, membership), server.grpc)
        add_counted_service(service, router_pb2.DESCRIPTOR.services_by_name["Router"], server.grpc)
        multiplexed = MultiplexService(service.Generate, GenerateRequest)
        multiplex = multiplex_pb2.DESCRIPTOR.services_by_name["Multiplex"]
        add_counted_service(multiplexed, multiplex, server.grpc)
        await server.set_serving(False)
        await server.grpc.start()

        told_to_leave = asyncio.Event()
        supervisor.on_terminate(told_to_leave.set)
        supervisor.ready(join_address(local_name(config.host), server.port), summary)
        routines = [_drain_when_told(told_to_leave, membership, service, timeouts)]
        if isinstance(store, RedisStore):
            store.on_remote_member = membership.consider_remote
            routines.append(store.run())
        await run_until_first(*routines)


def _with_template_source(routing: RoutingConfig) -> RoutingConfig:
    """Replaces a --chat-template that names a file with what the file holds."""
    given = routing.chat_template
    if given is None:
        return routing
    source = given if "{" in given else read_text(Path(given).expanduser())
    # A syntax error should stop the start, and not the first request.
    ChatTemplate(source, {})
    return replace(routing, chat_template=source)


def _check_keys(config: RouterConfig) -> None:
    if config.security.api_key and not (config.security.secret or is_loopback(config.host)):
        raise UserError(
            "Beyond loopback, --api-key needs --secret too, or anyone could join as a worker and "
            "be sent the prompts. Give every service the same one."
        )


def _listen_on_inner_port(server: Server, host: str, port: int | None) -> str | None:
    """Returns the inner address, which the launcher reads from the router's summary."""
    if port is None:
        return None
    bound_port = server.grpc.add_insecure_port(join_address(host, port))
    return join_address(host, bound_port)


async def _drain_when_told(
    told_to_leave: asyncio.Event, membership: Membership, service: RouterService, timeouts: Timeouts
) -> None:
    """Gateways resume through another router whatever still runs when this returns."""
    await told_to_leave.wait()
    membership.is_leaving = True
    await membership.update_health()
    deadline = time.monotonic() + timeouts.drain_timeout
    while service.counts["running"] and time.monotonic() < deadline:
        await asyncio.sleep(_DRAIN_POLL_SECONDS)
    await asyncio.sleep(_FLUSH_SECONDS)
