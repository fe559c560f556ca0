"""gRPC channels, set up the same way for every service."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2, health_pb2_grpc

from splitserve.config import Security, Timeouts
from splitserve.rpc.lifecycle import cancel_and_wait
from splitserve.rpc.multiplex.caller import MultiplexCaller, MultiplexedCall, Reply
from splitserve.rpc.multiplex.frames import Metadata
from splitserve.rpc.multiplex.sharing import SharedPart

GrpcOptions = list[tuple[str, Any]]

_SHARED_OPTIONS: GrpcOptions = [
    # One message may hold a tokenizer, or a snapshot of a large cache.
    ("grpc.max_receive_message_length", 256 << 20),
    # Pings find a frozen peer. Both sides must allow them, or quiet calls are cut for pinging.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
]
_CONNECT_MS = 3000
# This is also the shortest pause that gRPC accepts.
_FIRST_RECONNECT_MS = 100
_IDLE_CHANNEL_SECONDS = 60


def _keepalive_options(interval: float, timeout: float) -> GrpcOptions:
    return [
        ("grpc.keepalive_time_ms", round(1000 * interval)),
        ("grpc.keepalive_timeout_ms", round(1000 * timeout)),
        ("grpc.http2.ping_timeout_ms", round(1000 * timeout)),
    ]


def server_options(timeouts: Timeouts) -> GrpcOptions:
    keepalive = _keepalive_options(2 * timeouts.ping_interval, timeouts.server_ping)
    return [*_SHARED_OPTIONS, *keepalive]


def channel_options(timeouts: Timeouts) -> GrpcOptions:
    longest_reconnect_ms = max(_FIRST_RECONNECT_MS, round(1000 * timeouts.reconnect))
    return [
        *_SHARED_OPTIONS,
        *_keepalive_options(timeouts.ping_interval, timeouts.caller_ping),
        ("grpc.enable_http_proxy", 0),
        # Despite its name, this option is the time that is allowed to connect.
        ("grpc.min_reconnect_backoff_ms", _CONNECT_MS),
        ("grpc.initial_reconnect_backoff_ms", _FIRST_RECONNECT_MS),
        ("grpc.max_reconnect_backoff_ms", longest_reconnect_ms),
        # Otherwise a peer that has moved is looked for at its old address for 30 s.
        ("grpc.dns_min_time_between_resolutions_ms", longest_reconnect_ms),
        # Otherwise the services of one process would share their connections to a peer.
        ("grpc.use_local_subchannel_pool", 1),
    ]


def open_channel(
    address: str, security: Security, timeouts: Timeouts, name: str | None = None
) -> grpc.aio.Channel:
    """If the address was looked up, `name` is the HOST:PORT that a certificate must be for."""
    options = channel_options(timeouts)
    if name:
        options += [("grpc.default_authority", name), ("grpc.ssl_target_name_override", name)]
    if security.ssl_ca_certs is None:
        return grpc.aio.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(security.ssl_ca_certs.read_bytes())
    return grpc.aio.secure_channel(address, credentials, options)


@dataclass
class _PooledChannel:
    channel: grpc.aio.Channel
    users: int = 0
    caller: MultiplexCaller[Any] | None = None
    # This task runs while the channel has no users, and ends by closing it.
    closing: asyncio.Task[None] | None = None


class ChannelPool:
    """Shares a channel among the calls to one address, and closes it once it has lain unused."""

    def __init__(self, security: Security, timeouts: Timeouts) -> None:
        # Every call must send this metadata. A worker is never shown the clients' key.
        self.metadata = replace(security, api_key=None).metadata
        self._security = security
        self._timeouts = timeouts
        self._pooled: dict[str, _PooledChannel] = {}
        self._is_closed = False

    @contextmanager
    def use(self, address: str) -> Iterator[grpc.aio.Channel]:
        pooled = self._pooled.get(address)
        if pooled is None:
            pooled = _PooledChannel(open_channel(address, self._security, self._timeouts))
            self._pooled[address] = pooled
        if pooled.closing:
            pooled.closing.cancel()
            pooled.closing = None
        pooled.users += 1
        try:
            yield pooled.channel
        finally:
            pooled.users -= 1
            if not pooled.users and not self._is_closed:
                pooled.closing = asyncio.create_task(self._close_when_idle(address))

    @contextmanager
    def call(
        self,
        address: str,
        request: Message,
        reply_type: type[Reply],
        *,
        metadata: Metadata = (),
        timeout: float | None = None,
        shared: SharedPart | None = None,
    ) -> Iterator[MultiplexedCall[Reply]]:
        """Starts a multiplexed call. All such calls to one address must have one reply type."""
        with self.use(address) as channel:
            pooled = self._pooled[address]
            if pooled.caller is None:
                pooled.caller = MultiplexCaller(channel, self.metadata, reply_type)
            yield pooled.caller.call(request, metadata=metadata, timeout=timeout, shared=shared)

    async def close(self) -> None:
        self._is_closed = True
        all_pooled = list(self._pooled.values())
        await cancel_and_wait(pooled.closing for pooled in all_pooled if pooled.closing)
        for pooled in all_pooled:
            if pooled.caller:
                await pooled.caller.close()
            await pooled.channel.close(None)

    async def _close_when_idle(self, address: str) -> None:
        await asyncio.sleep(_IDLE_CHANNEL_SECONDS)
        await self._pooled.pop(address).channel.close(None)


async def is_serving(channel: grpc.aio.Channel, timeout: float = Timeouts.probe) -> bool | None:
    """Asks a service's health check. The result is None if the service does not answer."""
    stub: Any = health_pb2_grpc.HealthStub(channel)
    try:
        reply = await stub.Check(health_pb2.HealthCheckRequest(), timeout=timeout)
    except grpc.aio.AioRpcError:
        return None
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)
