"""The gateway's connections to its routers. It keeps each open stream's token ids, and nothing
else, so that it can resume the stream through another router."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import grpc
from google.protobuf.message import Message

from splitserve.gateway.errors import ApiError
from splitserve.rpc import is_serving, open_channel
from splitserve.v1.router_pb2 import GenerateReply, GenerateRequest, Resume
from splitserve.v1.router_pb2_grpc import RouterStub

RESUME_WAIT_SECONDS = 15  # long enough for a lone router to be restarted
MOST_RESUMES = 5

_ASK_SECONDS = 15
_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


class Routers:
    """Keeps to one router until that fails, then goes on to the next."""

    def __init__(self, addresses: Sequence[str]) -> None:
        self._channels = [open_channel(address) for address in addresses]
        self._stubs = [RouterStub(channel) for channel in self._channels]

    async def any_serving(self) -> bool:
        checks = [asyncio.create_task(is_serving(channel)) for channel in self._channels]
        try:
            for check in asyncio.as_completed(checks):  # a frozen router must not delay the answer
                if await check:
                    return True
            return False
        finally:
            for task in checks:
                task.cancel()

    async def ask(self, method: str, request: Message) -> Any:
        for stub in list(self._stubs):
            try:
                return await getattr(stub, method)(request, timeout=_ASK_SECONDS)
            except grpc.aio.AioRpcError as error:
                failure = ApiError.from_rpc(error)
                if error.code() in _LOST:
                    self._demote(stub)
        raise failure

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateReply]:
        """Ends after the reply that has the usage, or raises ApiError."""
        if not request.HasField("seed"):  # chosen here, so that every router uses the same
            request.seed = secrets.randbits(63)
        sent, untried, deadline = Resume(), list(self._stubs), 0.0
        while True:
            stub = untried.pop(0)
            call, is_fruitful = stub.Generate(request), False
            try:
                async for reply in call:
                    is_fruitful = True
                    _note(sent, reply)
                    yield reply
                    if reply.HasField("usage"):
                        return
                raise ApiError(503, "The router ended the answer early.")
            except grpc.aio.AioRpcError as error:
                if error.code() not in _LOST:
                    raise ApiError.from_rpc(error) from None
                failure = ApiError.from_rpc(error)
            finally:
                call.cancel()
            self._demote(stub)
            if is_fruitful:
                sent.failovers += 1
                request.resume.CopyFrom(sent)
                untried, deadline = list(self._stubs), time.monotonic() + RESUME_WAIT_SECONDS
            if sent.failovers > MOST_RESUMES or not (untried or time.monotonic() < deadline):
                raise failure
            if not untried:
                await asyncio.sleep(0.5)
                untried = list(self._stubs)

    def _demote(self, stub: Any) -> None:
        self._stubs.remove(stub)
        self._stubs.append(stub)


def _note(sent: Resume, reply: GenerateReply) -> None:
    if reply.model:
        sent.cached_tokens = reply.cached_tokens
    answer = sent.answers[reply.index]
    answer.token_ids.extend(reply.token_ids)
    answer.is_finished = bool(reply.finish_reason)
