"""Who is a member of a router, and when the router is healthy. Probes go over real gRPC."""

import asyncio
import contextlib

import grpc
import pytest

from splitserve.config import RouterConfig, RoutingConfig, Security, Timeouts
from splitserve.errors import UserError
from splitserve.router.membership import Membership
from splitserve.router.store import Member, MemoryStore
from splitserve.rpc.channels import ChannelPool
from splitserve.rpc.server import Server
from splitserve.v1.registry_pb2 import (
    ROLE_DECODE,
    ROLE_PREFILL,
    ModelText,
    ReplicaInfo,
    ReplicaLoad,
)
from splitserve.v1.worker_pb2 import ProbeReply
from splitserve.v1.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server

TIMEOUTS = Timeouts(probe_interval=0.01, probe=10)


class VouchingStore(MemoryStore):
    """Stands in for Redis, where other routers vouch for their workers."""

    others_vouch = True

    def is_vouched_for(self, member):
        return member.is_direct or self.others_vouch


class FakeWorkers(WorkerServicer):
    """Answers the probes of every worker, except those that are `silent`."""

    def __init__(self, text):
        self.text = text
        self.load = ReplicaLoad()
        self.silent = set()
        self.probes = 0

    async def Probe(self, request, context):
        self.probes += 1
        if request.worker_id in self.silent:
            await context.abort(grpc.StatusCode.NOT_FOUND, "")
        return ProbeReply(load=self.load, text=self.text if request.wants_text else None)


class Router:
    def __init__(self, workers, address, channels, config):
        self.workers = workers
        self.store = VouchingStore()
        self.membership = Membership(self.store, channels, config, self._set_serving)
        self.is_serving = False
        self._address = address

    async def _set_serving(self, is_serving):
        self.is_serving = is_serving

    def info(self, worker_id, **fields):
        usual = {
            "role": ROLE_PREFILL if worker_id.startswith("prefill") else ROLE_DECODE,
            "model_name": "tiny",
            "replicas": 1,
            "block_size": 16,
            "max_model_len": 100,
        }
        return ReplicaInfo(worker_id=worker_id, address=self._address, **usual | fields)

    async def admit(self, worker_id, **fields):
        member = Member(self.info(worker_id, **fields), ReplicaLoad())
        await self.membership.admit(member, self.workers.text)
        return member

    async def wait_for_probes(self, count=5):
        target = self.workers.probes + count
        await until(lambda: self.workers.probes >= target)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@pytest.fixture
def run_with_router(text_files):
    text = ModelText(tokenizer_json=text_files.tokenizer_json, chat_template="the worker's")

    async def run(check, config):
        async with contextlib.AsyncExitStack() as stack:
            workers = FakeWorkers(text)
            server = Server("127.0.0.1", 0, ["Worker"], Security(), TIMEOUTS)
            add_WorkerServicer_to_server(workers, server.grpc)
            await server.grpc.start()
            stack.push_async_callback(server.stop)
            channels = ChannelPool(Security(), TIMEOUTS)
            stack.push_async_callback(channels.close)
            router = Router(workers, f"127.0.0.1:{server.port}", channels, config)
            stack.push_async_callback(router.membership.close)
            async with asyncio.timeout(30):
                await check(router)

    return lambda check, **settings: asyncio.run(
        run(check, RouterConfig(timeouts=TIMEOUTS, **settings))
    )


def test_a_router_serves_while_it_has_a_decode_worker_and_is_not_leaving(run_with_router):
    async def check(router):
        await router.admit("prefill", max_model_len=500)
        assert not router.is_serving
        assert router.membership.max_model_len == 0
        decode = await router.admit("decode")
        assert router.is_serving
        assert router.membership.max_model_len == 100
        await router.membership.remove(decode)
        assert not router.is_serving
        router.membership.is_leaving = True
        await router.admit("decode")
        assert not router.is_serving

    run_with_router(check)


def test_awaited_workers_count_when_whole_and_only_at_the_start(run_with_router):
    async def check(router):
        await router.admit("decode")
        prefill = await router.admit("prefill", replica=0, replicas=2)
        assert not router.is_serving
        await router.admit("prefill", replica=1, replicas=2)
        assert router.is_serving
        await router.membership.remove(prefill)
        assert router.is_serving

    run_with_router(check, wait_for_workers=2)


def test_a_worker_that_differs_is_refused_until_the_others_have_left(run_with_router):
    async def check(router):
        first = await router.admit("decode-1", signature={"weights": "a"})
        with pytest.raises(UserError, match=r"differs from decode-1 in weights \(b against a\)"):
            await router.admit("decode-2", signature={"weights": "b"}, model_name="other")
        assert list(router.store.members.values()) == [first]
        assert router.membership.model.name == "tiny"
        await router.membership.remove(first)
        await router.admit("decode-2", signature={"weights": "b"}, model_name="other")
        assert router.membership.model.name == "other"

    run_with_router(check)


def test_the_routers_own_model_name_and_template_replace_the_workers(run_with_router):
    async def check(router):
        await router.admit("decode")
        model = router.membership.model
        assert model.name == "alias"
        assert model.chat.render([{"role": "user", "content": "?"}], [], {}).text == "the router's"

    routing = RoutingConfig(served_model_name=["alias"], chat_template="the router's")
    run_with_router(check, routing=routing)


def test_a_silent_direct_member_stays_and_is_unready_until_it_answers(run_with_router):
    async def check(router):
        member = await router.admit("decode")
        router.workers.silent.add("decode")
        await until(lambda: not router.is_serving)
        await router.wait_for_probes()
        assert not member.is_ready
        assert member.id in router.store.members
        router.workers.silent.clear()
        await until(lambda: router.is_serving)

    run_with_router(check)


def test_a_remote_member_is_admitted_only_if_it_answers(run_with_router):
    async def check(router):
        router.workers.silent.add("decode")
        router.membership.consider_remote(router.info("decode"))
        await until(lambda: router.workers.probes)
        await asyncio.sleep(0.05)
        assert not router.store.members
        router.workers.silent.clear()
        while not router.is_serving:
            router.membership.consider_remote(router.info("decode"))
            await asyncio.sleep(0.01)
        member = router.store.members["decode", 0]
        assert not member.is_direct
        # It sends this router no reports, so its load comes with the probes.
        router.workers.load = ReplicaLoad(running=3)
        await until(lambda: member.load.running == 3)

    run_with_router(check)


@pytest.mark.parametrize("first_loss", ["silence", "no voucher"])
def test_a_remote_member_leaves_when_it_is_silent_and_nobody_vouches(run_with_router, first_loss):
    async def check(router):
        router.membership.consider_remote(router.info("decode"))
        await until(lambda: router.store.members)
        if first_loss == "silence":
            router.workers.silent.add("decode")
        else:
            router.store.others_vouch = False
        await router.wait_for_probes()
        assert router.store.members
        router.workers.silent.add("decode")
        router.store.others_vouch = False
        await until(lambda: not router.store.members)

    run_with_router(check)
