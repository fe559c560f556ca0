"""gRPC servers and channels, set up the same way for every service."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from splitserve.errors import UserError
from splitserve.rpc.multiplex import Call, Caller, Reply
from splitserve.rpc.network import join_address, listen
from splitserve.rpc.security import Security

_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.max_receive_message_length", 256 << 20),  # a tokenizer, or a snapshot of a large cache
    # Pings find a frozen peer. Both sides must allow them, or quiet calls are cut for pinging.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
]


def _keepalive(period_ms: int, patience_ms: int) -> list[tuple[str, Any]]:
    timeouts = ["grpc.keepalive_timeout_ms", "grpc.http2.ping_timeout_ms"]
    return [("grpc.keepalive_time_ms", period_ms), *((name, patience_ms) for name in timeouts)]


KEEPALIVE_MS = 1000
# A caller has a stream to rescue. A server only has memory to free, and its clients may be far.
_SERVER_OPTIONS = [*_OPTIONS, *_keepalive(2 * KEEPALIVE_MS, 8000)]
CHANNEL_OPTIONS: list[tuple[str, Any]] = [
    *_OPTIONS,
    *_keepalive(KEEPALIVE_MS, 3000),
    ("grpc.enable_http_proxy", 0),
    ("grpc.min_reconnect_backoff_ms", 3000),  # despite its name, the time allowed to connect
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


def open_channel(address: str, security: Security) -> grpc.aio.Channel:
    if security.ssl_ca_certs is None:
        return grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
    trust = grpc.ssl_channel_credentials(security.ssl_ca_certs.read_bytes())
    return grpc.aio.secure_channel(address, trust, CHANNEL_OPTIONS)


class CallError(Exception):
    """Ends a call with this status."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class TurnedAwayError(CallError):
    """This router cannot take a request now, though another might."""

    def __init__(self, message: str) -> None:
        super().__init__(grpc.StatusCode.UNAVAILABLE, message)


# In trailing metadata, it tells a router's own errors from its death: "final" or "elsewhere".
VERDICT_KEY = "splitserve-verdict"
# In a call's metadata, it says that the caller tries other routers, and logs it if none will do.
RETRIES_KEY = "splitserve-retries"


class OpenCalls:
    """The calls to one peer. gRPC answers pings for a process whose Python hangs, so whoever
    finds that out by other means cuts them."""

    MOST_MISSED_PROBES = 4

    def __init__(self) -> None:
        self._is_cut: dict[Call[Any], bool] = {}
        self._missed = 0

    def __bool__(self) -> bool:
        return bool(self._is_cut)

    @contextmanager
    def holding(self, call: Call[Any]) -> Iterator[None]:
        """Cancels the call on the way out. One that was cut raises UNAVAILABLE."""
        self._is_cut[call] = False
        try:
            yield
        except asyncio.CancelledError:
            task, nothing = asyncio.current_task(), grpc.aio.Metadata()
            if not self._is_cut[call] or (task and task.cancelling()):
                raise
            code = grpc.StatusCode.UNAVAILABLE
            raise grpc.aio.AioRpcError(code, nothing, nothing, "It stopped answering.") from None
        finally:
            del self._is_cut[call]
            call.cancel()

    def note_probe(self, was_answered: bool) -> None:
        self._missed = 0 if was_answered else self._missed + 1
        if self._missed >= self.MOST_MISSED_PROBES:
            for call in self._is_cut:
                self._is_cut[call] = True
                call.cancel()


class CallerGoneError(Exception):
    """The other end left an instant before gRPC would have cancelled the handler."""


async def send(context: grpc.aio.ServicerContext[Any, Any], message: Message) -> None:
    try:
        await context.write(message)
    except (grpc.aio.InternalError, grpc.aio.UsageError):
        raise CallerGoneError from None


class ChannelPool:
    """Shares a channel among the calls to one address, and closes it once it has lain unused."""

    IDLE_SECONDS = 60.0

    def __init__(self, security: Security) -> None:
        # For every call. A worker is never shown the clients' key.
        self.metadata = replace(security, api_key=None).metadata
        self._security = security
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._callers: dict[str, Caller[Any]] = {}
        self._users: Counter[str] = Counter()
        self._timers: dict[str, asyncio.Task[None]] = {}

    @contextmanager
    def use(self, address: str) -> Iterator[grpc.aio.Channel]:
        if timer := self._timers.pop(address, None):
            timer.cancel()
        if address not in self._channels:
            self._channels[address] = open_channel(address, self._security)
        self._users[address] += 1
        try:
            yield self._channels[address]
        finally:
            self._users[address] -= 1
            if not self._users[address]:
                self._timers[address] = asyncio.create_task(self._close_later(address))

    @contextmanager
    def call(self, address: str, request: Message, kind: type[Reply]) -> Iterator[Call[Reply]]:
        """Starts a multiplexed call, whose replies are of this kind."""
        with self.use(address) as channel:
            if address not in self._callers:
                self._callers[address] = Caller(channel, self.metadata, kind)
            yield self._callers[address].call(request)

    async def _close_later(self, address: str) -> None:
        await asyncio.sleep(self.IDLE_SECONDS)
        del self._timers[address], self._users[address]
        self._callers.pop(address, None)
        await self._channels.pop(address).close(None)


class _Guard(grpc.aio.ServerInterceptor):
    """Health is open to all, and the Router service and reflection to holders of the API key."""

    def __init__(self, security: Security, has_clients: bool) -> None:
        self._security = security
        public = "/splitserve.v1.Router/", "/splitserve.v1.Multiplex/", "/grpc.reflection."
        self._public = public * has_clients

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        method, metadata = handler_call_details.method, handler_call_details.invocation_metadata
        is_public = method.startswith(self._public)
        key = dict(metadata or ()).get("authorization")
        if method.startswith("/grpc.health.") or self._security.admits(key, is_public):
            return await continuation(handler_call_details)

        async def refuse(requests: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
            flag = "--api-key" if is_public else "--secret"
            message = f"This call needs the server's {flag}, as 'authorization: Bearer KEY'."
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)

        return grpc.stream_stream_rpc_method_handler(refuse)


class Server:
    """Offers health checking and reflection beside the named services."""

    def __init__(self, host: str, port: int, services: list[str], security: Security) -> None:
        listen(host, port, "--grpc-port").close()  # gRPC's own error does not say why
        is_guarded = bool(security.api_key or security.secret)
        self.grpc = grpc.aio.server(
            interceptors=[_Guard(security, "Router" in services)] * is_guarded,
            # Sharing a port would let a second server take half of the first one's calls.
            options=[*_SERVER_OPTIONS, ("grpc.so_reuseport", 0)],
        )
        address, chain = join_address(host, port), security.ssl_certfile
        try:
            if chain:
                pair = (security.ssl_keyfile or chain).read_bytes(), chain.read_bytes()
                self.port = self.grpc.add_secure_port(address, grpc.ssl_server_credentials([pair]))
            else:
                self.port = self.grpc.add_insecure_port(address)
        except RuntimeError:
            raise UserError(f"Cannot listen on {address}.") from None
        self._services = [f"splitserve.v1.{name}" for name in services]
        self._health: Any = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        names = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.grpc)

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ["", *self._services]:
            await self._health.set(service, statuses.SERVING if serving else statuses.NOT_SERVING)


async def is_serving(channel: grpc.aio.Channel, timeout: float = 2) -> bool | None:
    """None if it does not answer."""
    stub: Any = health_pb2_grpc.HealthStub(channel)
    try:
        reply = await stub.Check(health_pb2.HealthCheckRequest(), timeout=timeout)
    except grpc.aio.AioRpcError:
        return None
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)
