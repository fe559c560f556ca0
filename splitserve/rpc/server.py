"""gRPC servers, set up the same way for every service."""

from typing import Any

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from splitserve.config import Security, Timeouts
from splitserve.errors import UserError
from splitserve.rpc.channels import server_options
from splitserve.rpc.network import join_address, listen
from splitserve.rpc.security import admits


class CallerGoneError(Exception):
    """The other end left an instant before gRPC would have cancelled the handler."""


async def send(context: grpc.aio.ServicerContext[Any, Any], message: Message) -> None:
    try:
        await context.write(message)
    except (grpc.aio.InternalError, grpc.aio.UsageError):
        raise CallerGoneError from None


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
        if method.startswith("/grpc.health.") or admits(self._security, key, is_public):
            return await continuation(handler_call_details)

        async def refuse(requests: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
            flag = "--api-key" if is_public else "--secret"
            message = f"This call needs the server's {flag}, as 'authorization: Bearer KEY'."
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)

        return grpc.stream_stream_rpc_method_handler(refuse)


class Server:
    """Offers health checking and reflection beside the named services."""

    def __init__(
        self, host: str, port: int, services: list[str], security: Security, timeouts: Timeouts
    ) -> None:
        listen(host, port, "--grpc-port").close()  # gRPC's own error does not say why
        is_guarded = bool(security.api_key or security.secret)
        self.grpc = grpc.aio.server(
            interceptors=[_Guard(security, "Router" in services)] * is_guarded,
            # Sharing a port would let a second server take half of the first one's calls.
            options=[
                *server_options(timeouts),
                ("grpc.so_reuseport", 0),
            ],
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

    async def stop(self) -> None:
        """Ends every call at once, and frees the port."""
        await self.grpc.stop(None)

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ["", *self._services]:
            await self._health.set(service, statuses.SERVING if serving else statuses.NOT_SERVING)
