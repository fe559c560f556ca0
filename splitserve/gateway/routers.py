"""The gateway's connections to its routers."""

import asyncio
from collections.abc import AsyncGenerator, Sequence

import grpc

from splitserve.gateway.errors import ApiError
from splitserve.rpc import is_serving, open_channel
from splitserve.v1.router_pb2 import GenerateReply, GenerateRequest, StatusReply, StatusRequest
from splitserve.v1.router_pb2_grpc import RouterStub

_STATUS_SECONDS = 5


class Routers:
    """Uses the first router that can take a call."""

    def __init__(self, addresses: Sequence[str]) -> None:
        self._channels = [open_channel(address) for address in addresses]
        self._stubs = [RouterStub(channel) for channel in self._channels]

    async def any_serving(self) -> bool:
        return any(await asyncio.gather(*map(is_serving, self._channels)))

    async def status(self) -> StatusReply:
        for stub in self._stubs:
            try:
                return await stub.Status(StatusRequest(), timeout=_STATUS_SECONDS)
            except grpc.aio.AioRpcError as error:
                reason = error.details()
        raise ApiError(503, f"No router answers: {reason}")

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateReply]:
        """Ends after the reply that has the usage, or raises ApiError."""
        for stub in self._stubs:
            call, begun = stub.Generate(request), False
            try:
                async for reply in call:
                    begun = True
                    yield reply
                    if reply.HasField("usage"):
                        return
                raise ApiError(503, "The router ended the answer early.")
            except grpc.aio.AioRpcError as error:
                if begun or error.code() != grpc.StatusCode.UNAVAILABLE or stub is self._stubs[-1]:
                    raise ApiError.from_rpc(error) from None
            finally:
                call.cancel()
