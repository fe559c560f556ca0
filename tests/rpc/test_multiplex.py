"""Multiplexed calls, over real gRPC."""

import asyncio
import contextlib

import grpc
import pytest

from splitserve.config import Security, Timeouts
from splitserve.rpc.channels import open_channel
from splitserve.rpc.multiplex import WINDOW, Caller, MultiplexService
from splitserve.rpc.server import Server
from splitserve.v1.decode_pb2 import DecodeReply, DecodeRequest
from splitserve.v1.multiplex_pb2_grpc import add_MultiplexServicer_to_server


class Counting:
    """Counts to a request's first token, and then ends as its id says."""

    def __init__(self):
        self.written, self.ended = {}, []

    async def __call__(self, request, context):
        try:
            for number in range(request.prompt[0]):
                await context.write(DecodeReply(tokens=[number]))
                self.written[request.request_id] = number + 1
            if request.request_id == "refused":
                await context.abort(grpc.StatusCode.NOT_FOUND, "why", [("key", "value")])
            assert request.request_id != "faulty"
        finally:
            self.ended.append(request.request_id)


@contextlib.asynccontextmanager
async def connected(handler):
    server = Server("127.0.0.1", 0, [], Security(), Timeouts())
    add_MultiplexServicer_to_server(MultiplexService(handler, DecodeRequest), server.grpc)
    await server.grpc.start()
    async with (
        asyncio.timeout(60),
        open_channel(f"127.0.0.1:{server.port}", Security(), Timeouts()) as channel,
    ):
        caller = Caller(channel, (), DecodeReply)
        yield server, lambda name, n: caller.call(DecodeRequest(request_id=name, prompt=[n]))
    await server.grpc.stop(None)


async def tokens(call):
    return [reply.tokens[0] async for reply in call]


def test_an_unread_call_stops_at_its_window_and_holds_up_no_other():
    async def check():
        async with connected(handler := Counting()) as (_, call):
            unread = call("unread", 1000)
            others = await asyncio.gather(*(tokens(call(str(n), n)) for n in range(0, 300, 7)))
            assert others == [list(range(n)) for n in range(0, 300, 7)]
            assert handler.written["unread"] == WINDOW
            assert await tokens(unread) == list(range(1000))

    asyncio.run(check())


def test_each_call_ends_by_itself_and_all_end_with_the_server():
    async def check():
        async with connected(handler := Counting()) as (server, call):
            lost, cancelled = call("lost", 1000), call("cancelled", 1000)
            cancelled.cancel()
            with pytest.raises(grpc.aio.AioRpcError, match="why") as refusal:
                await tokens(call("refused", 3))
            assert refusal.value.trailing_metadata()["key"] == "value"
            with pytest.raises(grpc.aio.AioRpcError, match="INTERNAL"):
                await tokens(call("faulty", 0))
            assert sorted(handler.ended) == ["cancelled", "faulty", "refused"]
            await server.grpc.stop(None)
            for late in (lost, call("later", 1)):
                with pytest.raises(grpc.aio.AioRpcError, match="UNAVAILABLE"):
                    await tokens(late)
            assert "lost" in handler.ended

    asyncio.run(check())
