"""Both stores pass the same tests. Under Redis, a second router must come to see the same."""

import asyncio
import contextlib
import random

import pytest

from splitserve.config import Timeouts
from splitserve.kvcache.places import DISK, HOST, MEMORY
from splitserve.router import hits
from splitserve.router.redis_store import RedisStore
from splitserve.router.store import Booking, Member, MemoryStore
from splitserve.rpc.lifecycle import cancel_and_wait
from splitserve.v1.common_pb2 import HitSources
from splitserve.v1.registry_pb2 import ReplicaInfo, ReplicaLoad
from tests.support.site import RedisServer

LOAD = ReplicaLoad()
HASHES = [bytes([number]) * 16 for number in range(10)]


@pytest.fixture
def server():
    with contextlib.closing(RedisServer()) as running:
        yield running


class Routers:
    """`ours` is written to. `theirs` is another router's, or without Redis the same one."""

    def __init__(self, runner, url=None, their_namespace="test"):
        self.runner = runner
        self.redis_stores = []
        if url:
            self.ours = RedisStore(url, "test", Timeouts())
            self.theirs = RedisStore(url, their_namespace, Timeouts())
            self.theirs.on_remote_member = self._admit_remote
            self.redis_stores = [self.ours, self.theirs]
        else:
            self.ours = MemoryStore()
            self.theirs = self.ours

    def _admit_remote(self, info):
        self.theirs.join(Member(info, LOAD, is_direct=False))

    def join(self, store=None):
        member = Member(ReplicaInfo(worker_id="w"), LOAD)
        (store or self.ours).join(member)
        return member

    def sync(self, rounds=3):
        for store in self.redis_stores * rounds:
            self.runner.run(store.sync())

    def seen(self):
        """The worker as the other router sees it, once the two have synced."""
        self.sync()
        return self.theirs.members["w", 0]


@pytest.fixture
def runner():
    with asyncio.Runner() as running:
        yield running


@pytest.fixture(params=["memory", "redis"])
def routers(request, runner):
    url = request.getfixturevalue("server").url if request.param == "redis" else None
    return Routers(runner, url)


def test_stored_and_evicted_blocks_decide_the_prefix(routers):
    member = routers.join()
    routers.ours.report(member, LOAD, HASHES[:6], [])
    assert routers.seen().index.held_blocks(HASHES)[MEMORY] == 6
    routers.ours.report(member, LOAD, [], HASHES[4:6])
    assert routers.seen().index.held_blocks(HASHES)[MEMORY] == 4
    assert routers.seen().index.held_blocks(HASHES[::-1])[MEMORY] == 0


def test_a_worker_that_rejoins_is_not_credited_or_removed_by_its_old_call(routers):
    old = routers.join()
    routers.ours.report(old, LOAD, HASHES, [])
    assert routers.seen().index.reported[MEMORY]
    routers.join()
    routers.ours.report(old, LOAD, HASHES, [])
    routers.ours.leave(old)
    assert not routers.seen().index.reported[MEMORY]


def test_a_worker_that_leaves_is_vouched_for_no_more(routers):
    member = routers.join()
    assert routers.theirs.is_vouched_for(routers.seen())
    routers.ours.leave(member)
    routers.sync()
    assert not any(map(routers.theirs.is_vouched_for, routers.theirs.members.values()))


def test_bookings_add_up_and_come_back(routers):
    member = routers.join()
    for store, booked in [(routers.ours, member), (routers.theirs, routers.seen())]:
        store.book(booked, Booking(1, 100), HASHES)
    assert routers.seen().booked == member.booked == (2, 200)
    assert member.index.expected_blocks(HASHES) == 10
    for store, booked in [(routers.ours, member), (routers.theirs, routers.seen())]:
        store.unbook(booked, Booking(1, 100), HASHES)
    assert routers.seen().booked == member.booked == (0, 0)
    assert member.index.expected_blocks(HASHES) == 0


def test_hits_add_up(routers):
    routers.ours.count_hits(hits.counts_of(100, 30, HitSources(disk=16, peer=4)))
    routers.theirs.count_hits(hits.counts_of(10, 1, HitSources()))
    routers.sync()
    for store in (routers.ours, routers.theirs):
        counts = hits.describe(store.hit_counts)
        assert (counts.prompt_tokens, counts.hit_tokens) == (110, 31)
        assert counts.hits == HitSources(memory=11, disk=16, peer=4)


def test_each_tier_is_known_apart_in_a_snapshot_and_in_changes(routers):
    member = routers.join()
    routers.ours.report(member, LOAD, HASHES[:5], [], HOST)
    assert routers.seen().index.held_blocks(HASHES) == {MEMORY: 0, HOST: 5, DISK: 0}
    routers.ours.report(member, LOAD, [], HASHES[3:5], HOST)
    routers.ours.report(member, LOAD, [HASHES[7]], [], DISK)
    assert routers.seen().index.held_blocks(HASHES) == {MEMORY: 0, HOST: 3, DISK: 8}


@pytest.mark.parametrize("seed", [0, 1, pytest.param(2, marks=pytest.mark.full)])
def test_the_copy_converges_and_stays_bounded_whatever_is_lost(runner, server, seed):
    """With seed 0 nothing is lost. With the others, keys are deleted at random."""
    routers = Routers(runner, server.url)
    rng = random.Random(seed)
    member = routers.join()
    for turn in range(150):
        evicted = rng.sample(
            sorted(member.index.reported[MEMORY]), max(0, len(member.index.reported[MEMORY]) - 200)
        )
        routers.ours.report(member, LOAD, [rng.randbytes(16) for _ in range(100)], evicted)
        runner.run(rng.choice(routers.redis_stores).sync())
        if seed != 0 and rng.random() < 0.1:
            keys = sorted(server.client.keys())
            server.client.delete(*rng.sample(keys, rng.randint(1, len(keys))))
        if turn % 25 == 24:
            assert routers.seen().index.reported[MEMORY] == member.index.reported[MEMORY]
    keys = server.client.keys()
    for key in keys:
        assert key.startswith(b"splitserve:v1:test:")
        assert server.client.pttl(key) > 0
    # The reports added up to 540,000 bytes.
    assert sum(map(server.client.memory_usage, keys)) < 120_000


def test_a_worker_joined_to_both_routers_is_published_by_one_and_then_the_other(runner, server):
    routers = Routers(runner, server.url)
    member = routers.join()
    routers.join(store=routers.theirs)
    owners = []
    for _ in range(2):
        routers.sync()
        owners.append(server.client.hget("splitserve:v1:test:member:w/0", "owner"))
        routers.ours.leave(member)
    assert None not in owners
    assert owners[0] != owners[1]


def test_namespaces_keep_clusters_apart(runner, server):
    routers = Routers(runner, server.url, their_namespace="other")
    routers.join()
    routers.sync()
    assert not routers.theirs.members


def test_syncing_stops_at_whatever_moment_it_is_cancelled(runner, server):
    """A router that has drained waits for this before it exits."""

    async def check():
        store = RedisStore(server.url, "test", Timeouts(redis_sync_interval=0))
        for loop_turns in range(60):
            syncing = asyncio.create_task(store.run())
            for _ in range(loop_turns):
                await asyncio.sleep(0)
            syncing.cancel()
            await asyncio.wait([syncing], timeout=5)
            has_stopped = syncing.cancelled()
            while not syncing.done():
                syncing.cancel()
                await asyncio.sleep(0)
            assert has_stopped
        await store.close()

    runner.run(check())


def test_the_store_follows_its_address_when_the_primary_becomes_a_replica(runner, server):
    """The relay stands for a proxy or a service's address, which only new connections follow."""

    async def wait_until_published(redis_server):
        async with asyncio.timeout(15):
            while not redis_server.client.exists("splitserve:v1:test:member:w/0"):
                await asyncio.sleep(0.01)

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def check(new_primary):
        primary = server

        async def relay(from_store, to_store):
            from_redis, to_redis = await asyncio.open_connection("127.0.0.1", primary.port)
            await asyncio.gather(copy(from_store, to_redis), copy(from_redis, to_store))

        listener = await asyncio.start_server(relay, "127.0.0.1", 0)
        url = f"redis://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        store = RedisStore(url, "test", Timeouts(redis_sync_interval=0.01))
        store.join(Member(ReplicaInfo(worker_id="w"), LOAD))
        syncing = asyncio.create_task(store.run())
        try:
            await wait_until_published(server)
            primary = new_primary
            server.client.replicaof("127.0.0.1", new_primary.port)
            await wait_until_published(new_primary)
        finally:
            await cancel_and_wait([syncing])
            await store.close()
            listener.close()

    with contextlib.closing(RedisServer()) as new_primary:
        runner.run(check(new_primary))
