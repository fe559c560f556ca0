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
from splitserve.rpc.security import OPERATORS_ONLY, Authorization, Keyring

_HEALTH_METHODS = "/grpc.health."
# On a router, the API key opens these methods. A worker has no public methods.
_PUBLIC_METHODS = ("/splitserve.v1.Router/", "/splitserve.v1.Multiplex/", "/grpc.reflection.")
# Of those, a tenant may not call these. The metrics have every tenant's usage.
_OPERATOR_METHODS = (
    "/splitserve.v1.Router/Drain",
    "/splitserve.v1.Router/Metrics",
    "/splitserve.v1.Router/ResetPrefixCache",
    "/splitserve.v1.Router/SetRole",
)


class CallerGoneError(Exception):
    """The other end left an instant before gRPC would have cancelled the handler."""


async def send(context: grpc.aio.ServicerContext[Any, Any], message: Message) -> None:
    try:
        await context.write(message)
    except (grpc.aio.InternalError, grpc.aio.UsageError):
        raise CallerGoneError from None


class _Authenticator(grpc.aio.ServerInterceptor):
    """Health checks need no key, public methods need the API key, and the rest need the secret."""

    def __init__(self, keyring: Keyring, is_router: bool) -> None:
        self._keyring = keyring
        self._is_router = is_router

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        metadata = dict(handler_call_details.invocation_metadata or ())
        refusal = self._refusal(handler_call_details.method, metadata.get("authorization"))
        if refusal is None:
            return await continuation(handler_call_details)

        async def refuse(requests: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
            await context.abort(*refusal)

        return grpc.stream_stream_rpc_method_handler(refuse)

    def _refusal(
        self, method: str, authorization: Authorization
    ) -> tuple[grpc.StatusCode, str] | None:
        if method.startswith(_HEALTH_METHODS):
            return None
        if not (self._is_router and method.startswith(_PUBLIC_METHODS)):
            return None if self._keyring.admits_service(authorization) else _lacking("--secret")
        caller = self._keyring.identify(authorization)
        if caller is None:
            return _lacking("--api-key")
        if caller.tenant and method in _OPERATOR_METHODS:
            return grpc.StatusCode.PERMISSION_DENIED, OPERATORS_ONLY
        return None


def _lacking(flag: str) -> tuple[grpc.StatusCode, str]:
    message = f"This call needs the server's {flag}, as 'authorization: Bearer KEY'."
    return grpc.StatusCode.UNAUTHENTICATED, message


class Server:
    """Offers health checking and reflection beside the named services."""

    def __init__(
        self, host: str, port: int, services: list[str], security: Security, timeouts: Timeouts
    ) -> None:
        # The port is tried first, because gRPC's own error does not say why it cannot be had.
        listen(host, port, "--grpc-port").close()
        interceptors = []
        self.keyring = Keyring(security)
        if self.keyring.guards_clients or self.keyring.guards_services:
            interceptors.append(_Authenticator(self.keyring, is_router="Router" in services))
        # Sharing a port would let a second server take half of the first one's calls.
        options = [*server_options(timeouts), ("grpc.so_reuseport", 0)]
        self.grpc = grpc.aio.server(interceptors=interceptors, options=options)
        self.port = self._bind(join_address(host, port), security)

        self._services = [f"splitserve.v1.{name}" for name in services]
        self._health: Any = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        reflected = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(reflected, self.grpc)

    async def stop(self) -> None:
        """Ends every call at once, and frees the port."""
        await self.grpc.stop(None)

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        status = statuses.SERVING if serving else statuses.NOT_SERVING
        # The empty name stands for the server as a whole.
        for service in ["", *self._services]:
            await self._health.set(service, status)

    def _bind(self, address: str, security: Security) -> int:
        try:
            if not security.ssl_certfile:
                return self.grpc.add_insecure_port(address)
            private_key = (security.ssl_keyfile or security.ssl_certfile).read_bytes()
            certificates = security.ssl_certfile.read_bytes()
            credentials = grpc.ssl_server_credentials([(private_key, certificates)])
            return self.grpc.add_secure_port(address, credentials)
        except RuntimeError:
            raise UserError(f"Cannot listen on {address}.") from None
