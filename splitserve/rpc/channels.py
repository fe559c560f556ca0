"""gRPC channels, set up the same way for every service."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2, health_pb2_grpc

from splitserve.config import Security, Timeouts
from splitserve.rpc.lifecycle import cancel_and_wait
from splitserve.rpc.multiplex import Call, Caller, Reply

_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.max_receive_message_length", 256 << 20),  # a tokenizer, or a snapshot of a large cache
    # Pings find a frozen peer. Both sides must allow them, or quiet calls are cut for pinging.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
]


def _keepalive(interval: float, timeout: float) -> list[tuple[str, Any]]:
    return [
        ("grpc.keepalive_time_ms", round(1000 * interval)),
        ("grpc.keepalive_timeout_ms", round(1000 * timeout)),
        ("grpc.http2.ping_timeout_ms", round(1000 * timeout)),
    ]


def server_options(timeouts: Timeouts) -> list[tuple[str, Any]]:
    return [*_OPTIONS, *_keepalive(2 * timeouts.ping_interval, timeouts.server_ping)]


def channel_options(timeouts: Timeouts) -> list[tuple[str, Any]]:
    return [
        *_OPTIONS,
        *_keepalive(timeouts.ping_interval, timeouts.caller_ping),
        ("grpc.enable_http_proxy", 0),
        ("grpc.min_reconnect_backoff_ms", 3000),  # despite its name, the time allowed to connect
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", max(100, round(1000 * timeouts.reconnect))),
        # Otherwise the services of one process would share their connections to a peer.
        ("grpc.use_local_subchannel_pool", 1),
    ]


def open_channel(address: str, security: Security, timeouts: Timeouts) -> grpc.aio.Channel:
    if security.ssl_ca_certs is None:
        return grpc.aio.insecure_channel(address, channel_options(timeouts))
    trust = grpc.ssl_channel_credentials(security.ssl_ca_certs.read_bytes())
    return grpc.aio.secure_channel(address, trust, channel_options(timeouts))


class ChannelPool:
    """Shares a channel among the calls to one address, and closes it once it has lain unused."""

    IDLE_SECONDS = 60.0

    def __init__(self, security: Security, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        # For every call. A worker is never shown the clients' key.
        self.metadata = replace(security, api_key=None).metadata
        self._security = security
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._callers: dict[str, Caller[Any]] = {}
        self._users: Counter[str] = Counter()
        self._timers: dict[str, asyncio.Task[None]] = {}
        self._is_closed = False

    @contextmanager
    def use(self, address: str) -> Iterator[grpc.aio.Channel]:
        if timer := self._timers.pop(address, None):
            timer.cancel()
        if address not in self._channels:
            self._channels[address] = open_channel(address, self._security, self._timeouts)
        self._users[address] += 1
        try:
            yield self._channels[address]
        finally:
            self._users[address] -= 1
            if not self._users[address] and not self._is_closed:
                self._timers[address] = asyncio.create_task(self._close_later(address))

    @contextmanager
    def call(self, address: str, request: Message, kind: type[Reply]) -> Iterator[Call[Reply]]:
        """Starts a multiplexed call, whose replies are of this kind."""
        with self.use(address) as channel:
            if address not in self._callers:
                self._callers[address] = Caller(channel, self.metadata, kind)
            yield self._callers[address].call(request)

    async def close(self) -> None:
        self._is_closed = True
        await cancel_and_wait(self._timers.values())
        for caller in list(self._callers.values()):
            await caller.close()
        for channel in list(self._channels.values()):
            await channel.close(None)

    async def _close_later(self, address: str) -> None:
        await asyncio.sleep(self.IDLE_SECONDS)
        del self._timers[address], self._users[address]
        self._callers.pop(address, None)
        await self._channels.pop(address).close(None)


async def is_serving(channel: grpc.aio.Channel, timeout: float = 2) -> bool | None:
    """None if it does not answer."""
    stub: Any = health_pb2_grpc.HealthStub(channel)
    try:
        reply = await stub.Check(health_pb2.HealthCheckRequest(), timeout=timeout)
    except grpc.aio.AioRpcError:
        return None
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)
