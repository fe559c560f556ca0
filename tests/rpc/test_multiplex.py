"""Multiplexed calls, over real gRPC."""

import asyncio
import contextlib
import gc
import weakref

import grpc
import pytest

from splitserve.config import Security, Timeouts
from splitserve.rpc.channels import open_channel
from splitserve.rpc.multiplex import MultiplexCaller, MultiplexService, SharedPart
from splitserve.rpc.multiplex.frames import MAX_UNREAD_REPLIES
from splitserve.rpc.server import Server
from splitserve.v1.decode_pb2 import DecodeReply, DecodeRequest
from splitserve.v1.multiplex_pb2 import Frame, Frames
from splitserve.v1.multiplex_pb2_grpc import MultiplexStub, add_MultiplexServicer_to_server

SECRET = ("authorization", "Bearer secret")


class CountingHandler:
    """Counts up to a request's first token, and then ends as the request's id says."""

    def __init__(self):
        self.written = {}
        self.metadata = {}
        self.time_remaining = {}
        self.shared_parts = weakref.WeakValueDictionary()
        self.ended = []

    async def __call__(self, request, context):
        name = request.request_id
        self.metadata[name] = list(context.invocation_metadata())
        self.time_remaining[name] = context.time_remaining()
        if context.shared_part:
            self.shared_parts[name] = context.shared_part
        try:
            for number in range(request.prompt[0]):
                await context.write(DecodeReply(tokens=[number]))
                self.written[name] = number + 1
            if name == "refused":
                await context.abort(grpc.StatusCode.NOT_FOUND, "why", [("key", "value")])
            if name == "faulty":
                raise TimeoutError("The handler's own timeout is not the call's deadline.")
            if name == "endless":
                await asyncio.Event().wait()
        finally:
            self.ended.append(name)


class ServiceWithoutCallOptions(MultiplexService):
    """A server that does not know of a call's metadata or timeout."""

    async def Calls(self, request_iterator, context):
        async def stripped():
            async for message in request_iterator:
                for frame in message.frames:
                    frame.ClearField("metadata")
                    frame.ClearField("timeout_ms")
                yield message

        await super().Calls(stripped(), context)


class Connection:
    def __init__(self, server, handler, channel, stream_metadata):
        self.server = server
        self.handler = handler
        self.channel = channel
        self._caller = MultiplexCaller(channel, stream_metadata, DecodeReply)

    def call(self, name, count, **options):
        return self._caller.call(DecodeRequest(request_id=name, prompt=[count]), **options)


@contextlib.asynccontextmanager
async def connected(stream_metadata=(), secret=None, service=MultiplexService):
    handler = CountingHandler()
    server = Server("127.0.0.1", 0, [], Security(secret=secret), Timeouts())
    add_MultiplexServicer_to_server(service(handler, DecodeRequest), server.grpc)
    await server.grpc.start()
    try:
        channel = open_channel(f"127.0.0.1:{server.port}", Security(), Timeouts())
        async with asyncio.timeout(60), channel:
            yield Connection(server, handler, channel, stream_metadata)
    finally:
        await server.stop()


async def tokens(call):
    return [reply.tokens[0] async for reply in call]


async def failure_of(call):
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await tokens(call)
    return raised.value


def test_an_unread_call_stops_when_its_credit_is_spent_and_holds_up_no_other():
    async def check():
        async with connected() as connection:
            unread = connection.call("unread", 1000)
            counts = range(0, 300, 7)
            others = [connection.call(str(count), count) for count in counts]
            answers = await asyncio.gather(*map(tokens, others))
            assert answers == [list(range(count)) for count in counts]
            assert connection.handler.written["unread"] == MAX_UNREAD_REPLIES
            assert await tokens(unread) == list(range(1000))

    asyncio.run(check())


def test_each_call_ends_by_itself_and_all_end_with_the_server():
    async def check():
        async with connected() as connection:
            lost = connection.call("lost", 1000)
            connection.call("cancelled", 1000).cancel()
            refusal = await failure_of(connection.call("refused", 3))
            assert refusal.details() == "why"
            assert refusal.trailing_metadata()["key"] == "value"
            fault = await failure_of(connection.call("faulty", 0, timeout=50))
            assert fault.code() == grpc.StatusCode.INTERNAL
            assert sorted(connection.handler.ended) == ["cancelled", "faulty", "refused"]

            await connection.server.stop()
            for late in (lost, connection.call("later", 1)):
                assert (await failure_of(late)).code() == grpc.StatusCode.UNAVAILABLE
            assert "lost" in connection.handler.ended

    asyncio.run(check())


def test_a_handler_sees_the_streams_metadata_and_only_its_own_calls():
    async def check():
        async with connected(stream_metadata=[("shared", "1")]) as connection:
            await tokens(connection.call("tagged", 1, metadata=[("tenant", "a")]))
            await tokens(connection.call("plain", 1))
            tagged = dict(connection.handler.metadata["tagged"])
            plain = dict(connection.handler.metadata["plain"])
            assert plain["shared"] == "1"
            assert "tenant" not in plain
            assert tagged == plain | {"tenant": "a"}

    asyncio.run(check())


def test_a_key_in_a_calls_metadata_does_not_open_the_stream():
    async def check():
        async with connected(secret="secret") as connection:
            refusal = await failure_of(connection.call("keyed", 1, metadata=[SECRET]))
            assert refusal.code() == grpc.StatusCode.UNAUTHENTICATED
            assert not connection.handler.metadata

    asyncio.run(check())


@pytest.mark.parametrize("stream_metadata", [[SECRET], []])
def test_a_handler_sees_no_key_but_the_streams(stream_metadata):
    async def check():
        secret = "secret" if stream_metadata else None
        async with connected(stream_metadata, secret) as connection:
            other_keys = [("authorization", "Bearer other"), ("Authorization", "Bearer other")]
            await tokens(connection.call("keyed", 1, metadata=other_keys))
            seen = connection.handler.metadata["keyed"]
            keys = [(key, value) for key, value in seen if key.lower() == "authorization"]
            assert keys == stream_metadata

    asyncio.run(check())


def test_a_handler_is_told_the_time_that_remains():
    async def check():
        async with connected() as connection:
            assert await tokens(connection.call("timed", 2, timeout=50)) == [0, 1]
            assert await tokens(connection.call("untimed", 2)) == [0, 1]
            assert 40 < connection.handler.time_remaining["timed"] <= 50.001
            assert connection.handler.time_remaining["untimed"] is None

    asyncio.run(check())


@pytest.mark.parametrize("service", [MultiplexService, ServiceWithoutCallOptions])
@pytest.mark.parametrize("timeout", [0.05, -1])
def test_a_passed_deadline_ends_the_call_and_its_handler_and_no_other(service, timeout):
    async def check():
        async with connected(service=service) as connection:
            other = connection.call("other", 1000)
            late = connection.call("endless", 1, metadata=[("tenant", "a")], timeout=timeout)
            assert (await failure_of(late)).code() == grpc.StatusCode.DEADLINE_EXCEEDED
            assert await tokens(other) == list(range(1000))
            assert "endless" in connection.handler.ended

    asyncio.run(check())


def test_the_server_keeps_the_deadline_of_a_caller_that_does_not():
    async def check():
        async with connected() as connection:
            stream = MultiplexStub(connection.channel).Calls()
            request = DecodeRequest(request_id="endless", prompt=[0]).SerializeToString()
            await stream.write(Frames(frames=[Frame(call=7, request=request, timeout_ms=20)]))
            (frame,) = (await stream.read()).frames
            assert frame.call == 7
            assert frame.end.code == "DEADLINE_EXCEEDED"
            assert connection.handler.ended == ["endless"]

    asyncio.run(check())


def test_a_call_that_has_ended_keeps_its_outcome_after_its_deadline():
    async def check():
        async with connected() as connection:
            await tokens(connection.call("connects", 1))
            call = connection.call("quick", 3, timeout=0.5)
            await asyncio.sleep(0.6)
            assert await tokens(call) == [0, 1, 2]

    asyncio.run(check())


def test_a_server_holds_one_copy_of_a_shared_part_until_its_last_call_ends():
    async def check():
        async with connected() as connection:
            held = connection.handler.shared_parts
            part = SharedPart(DecodeRequest(cache_salt="salt"))
            endless = connection.call("endless", 1, shared=part)
            await tokens(connection.call("brief", 1, shared=part))
            await tokens(connection.call("later", 1, shared=part))
            assert held["endless"] is held["brief"] is held["later"]
            assert await held["later"].derive(lambda fields: fields.cache_salt) == "salt"
            endless.cancel()
            while held:
                await tokens(connection.call("other", 1))
                gc.collect()

    asyncio.run(check())
