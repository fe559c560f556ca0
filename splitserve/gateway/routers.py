"""The gateway's connections to its routers."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import grpc
from google.protobuf.message import Message

from splitserve.gateway.errors import ApiError
from splitserve.rpc import is_serving, open_channel
from splitserve.v1.router_pb2 import GenerateReply, GenerateRequest
from splitserve.v1.router_pb2_grpc import RouterStub

_ASK_SECONDS = 15


class Routers:
    """Uses the first router that can take a call."""

    def __init__(self, addresses: Sequence[str]) -> None:
        self._channels = [open_channel(address) for address in addresses]
        self._stubs = [RouterStub(channel) for channel in self._channels]

    async def any_serving(self) -> bool:
        return any(await asyncio.gather(*map(is_serving, self._channels)))

    async def ask(self, method: str, request: Message) -> Any:
        for stub in self._stubs:
            try:
                return await getattr(stub, method)(request, timeout=_ASK_SECONDS)
            except grpc.aio.AioRpcError as error:
                failure = ApiError.from_rpc(error)
        raise failure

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
