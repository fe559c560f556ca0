"""How a gateway chooses among routers and resumes streams, with scripted routers over real gRPC."""

import asyncio
import contextlib
import time
from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health

from splitserve.config import Security, Timeouts
from splitserve.gateway.errors import ApiError
from splitserve.gateway.upstream import MAX_RESUMES, Origin, Routers
from splitserve.rpc.calls import RETRIES_KEY, VERDICT_KEY
from splitserve.rpc.multiplex import MultiplexService
from splitserve.rpc.server import Server
from splitserve.v1.common_pb2 import FINISH_REASON_LENGTH
from splitserve.v1.multiplex_pb2_grpc import add_MultiplexServicer_to_server
from splitserve.v1.router_pb2 import GenerateReply, GenerateRequest

TIMEOUTS = Timeouts(spare_router=20, router_retry_interval=0.01, probe_interval=0.01, probe=10)

# A script's steps are tokens to send, and these ways to end the call.
FINISH = "finish"
LOST = "lost"
TURN_AWAY = "elsewhere"
FAIL = "final"
HANG = "hang"


class ScriptedRouter(MultiplexService):
    """Plays one script for each call, and repeats the last script when they run out."""

    def __init__(self, *scripts):
        super().__init__(self._generate, GenerateRequest)
        self.requests = []
        self.stream_metadata = {}
        self.call_metadata = {}
        self._scripts = scripts

    async def Calls(self, request_iterator, context):
        async def observed():
            async for message in request_iterator:
                for frame in message.frames:
                    self.call_metadata.update(frame.metadata)
                yield message

        self.stream_metadata = dict(context.invocation_metadata())
        await super().Calls(observed(), context)

    async def _generate(self, request, context):
        script = self._scripts[min(len(self.requests), len(self._scripts) - 1)]
        self.requests.append(request)
        for position, step in enumerate(script):
            if step == FINISH:
                await context.write(GenerateReply(finish_reason=FINISH_REASON_LENGTH, usage={}))
            elif step == LOST:
                await context.abort(grpc.StatusCode.UNAVAILABLE, "lost")
            elif step in (TURN_AWAY, FAIL):
                await context.abort(grpc.StatusCode.UNAVAILABLE, step, [(VERDICT_KEY, step)])
            elif step == HANG:
                await asyncio.Event().wait()
            elif position == 0:
                await context.write(GenerateReply(token_ids=[step], model="tiny", cached_tokens=16))
            else:
                await context.write(GenerateReply(token_ids=[step]))


@contextlib.asynccontextmanager
async def gateway_to(*scripted_routers, timeouts=TIMEOUTS):
    async with contextlib.AsyncExitStack() as stack:
        addresses = []
        for router in scripted_routers:
            server = Server("127.0.0.1", 0, [], Security(), timeouts)
            add_MultiplexServicer_to_server(router, server.grpc)
            await server.grpc.start()
            stack.push_async_callback(server.stop)
            addresses.append(f"127.0.0.1:{server.port}")
        routers = Routers(addresses, Security(), timeouts)
        stack.push_async_callback(routers.close)
        async with asyncio.timeout(10):
            yield routers


async def tokens_from(routers):
    replies = routers.generate(GenerateRequest(prompt="Hello"), Origin())
    return [token async for reply in replies for token in reply.token_ids]


def generate_once(*scripted_routers, timeouts=TIMEOUTS):
    async def run():
        async with gateway_to(*scripted_routers, timeouts=timeouts) as routers:
            return await tokens_from(routers)

    return asyncio.run(run())


def test_a_cut_stream_resumes_elsewhere_with_its_seed_and_tokens():
    first = ScriptedRouter([1, 2, LOST])
    second = ScriptedRouter([3, FINISH])
    assert generate_once(first, second) == [1, 2, 3]
    (begun,) = first.requests
    (resumed,) = second.requests
    assert begun.HasField("seed")
    assert not begun.HasField("resume")
    assert resumed.seed == begun.seed
    assert resumed.resume.answers[0].token_ids == [1, 2]
    assert resumed.resume.cached_tokens == 16
    assert resumed.resume.failovers == 1


def test_the_gateway_says_that_it_retries_on_both_the_call_and_the_stream():
    router = ScriptedRouter([FINISH])
    generate_once(router)
    assert RETRIES_KEY in router.call_metadata
    assert RETRIES_KEY in router.stream_metadata


def test_a_router_that_turns_a_request_away_goes_to_the_back():
    first = ScriptedRouter([TURN_AWAY])
    second = ScriptedRouter([1, FINISH])

    async def check():
        async with gateway_to(first, second) as routers:
            assert await tokens_from(routers) == [1]
            assert await tokens_from(routers) == [1]

    asyncio.run(check())
    assert len(first.requests) == 1
    assert not second.requests[0].HasField("resume")


@pytest.mark.parametrize(
    ("script", "message"), [([1, FAIL], FAIL), ([1], "ended the answer early")]
)
def test_a_routers_own_failure_is_not_retried(script, message):
    spare = ScriptedRouter([FINISH])
    with pytest.raises(ApiError, match=message) as raised:
        generate_once(ScriptedRouter(script), spare)
    assert raised.value.status == 503
    assert not spare.requests


def test_a_new_request_that_every_router_turns_away_fails_after_one_round():
    scripted = [ScriptedRouter([1, FINISH], [TURN_AWAY]), ScriptedRouter([TURN_AWAY])]

    async def check():
        async with gateway_to(*scripted) as routers:
            await tokens_from(routers)
            with pytest.raises(ApiError, match=TURN_AWAY):
                await tokens_from(routers)

    asyncio.run(check())
    assert [len(router.requests) for router in scripted] == [2, 1]


def test_a_gateway_that_has_never_reached_a_router_does_not_wait():
    router = ScriptedRouter([LOST], [FINISH])
    with pytest.raises(ApiError, match=LOST):
        generate_once(router)


def test_a_cut_stream_waits_for_a_lone_router_to_come_back():
    router = ScriptedRouter([1, LOST], [LOST], [TURN_AWAY], [2, FINISH])
    assert generate_once(router) == [1, 2]
    assert router.requests[-1].resume.failovers == 1


def test_new_requests_wait_only_early_in_an_outage():
    router = ScriptedRouter([1, FINISH], [LOST])
    timeouts = replace(TIMEOUTS, spare_router=0.3)

    async def check():
        async with gateway_to(router, timeouts=timeouts) as routers:
            await tokens_from(routers)
            began = time.monotonic()
            with pytest.raises(ApiError, match=LOST):
                await tokens_from(routers)
            assert time.monotonic() - began >= timeouts.spare_router
            router.requests[1:] = []
            with pytest.raises(ApiError, match=LOST):
                await tokens_from(routers)
            assert len(router.requests[1:]) == 1

    asyncio.run(check())


def test_a_stream_that_is_cut_again_and_again_is_given_up():
    router = ScriptedRouter([1, LOST])
    with pytest.raises(ApiError, match=LOST):
        generate_once(router)
    assert len(router.requests) == 1 + MAX_RESUMES


def test_a_stream_is_cut_when_its_router_misses_its_probes(monkeypatch):
    async def never_answer(servicer, request, context):
        await asyncio.Event().wait()

    monkeypatch.setattr(health.aio.HealthServicer, "Check", never_answer)
    hung = ScriptedRouter([1, HANG], [TURN_AWAY])
    spare = ScriptedRouter([2, FINISH])
    assert generate_once(hung, spare, timeouts=replace(TIMEOUTS, probe=0.1)) == [1, 2]
