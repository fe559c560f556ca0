"""Both stores pass the same tests. Under Redis, a second router must come to see the same."""

import asyncio
import contextlib
import random

import pytest

from splitserve.config import Timeouts
from splitserve.router.redis_store import RedisStore
from splitserve.router.store import Booking, Member, MemoryStore
from splitserve.v1.registry_pb2 import ReplicaInfo, ReplicaLoad
from tests.support.site import RedisServer

LOAD = ReplicaLoad()
BLOCKS = [bytes([i]) * 16 for i in range(10)]


@pytest.fixture
def server():
    with contextlib.closing(RedisServer()) as running:
        yield running


class Routers:
    """`ours` is written to. `theirs` is another router's, or without Redis the same one."""

    def __init__(self, runner, url=None, their_namespace="test"):
        self.runner = runner
        self.ours = self.theirs = MemoryStore()
        self.shared = []
        if url:
            self.shared = [
                RedisStore(url, "test", Timeouts()),
                RedisStore(url, their_namespace, Timeouts()),
            ]
            self.ours, self.theirs = self.shared
            self.theirs.on_remote_member = lambda info: self.theirs.join(Member(info, LOAD, False))

    def join(self, name="w", store=None):
        (store or self.ours).join(member := Member(ReplicaInfo(worker_id=name), LOAD))
        return member

    def sync(self, rounds=3):
        for store in self.shared * rounds:
            self.runner.run(store.sync())

    def seen(self, name="w"):
        self.sync()
        return self.theirs.members[name, 0]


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
    routers.ours.report(member, LOAD, BLOCKS[:6], [])
    assert routers.seen().cached_blocks(BLOCKS) == 6
    routers.ours.report(member, LOAD, [], BLOCKS[4:6])
    assert routers.seen().cached_blocks(BLOCKS) == 4
    assert routers.seen().cached_blocks(BLOCKS[::-1]) == 0


def test_r1_a_worker_that_rejoins_is_not_credited_or_removed_by_its_old_call(routers):
    old = routers.join()
    routers.ours.report(old, LOAD, BLOCKS, [])
    assert routers.seen().blocks
    routers.join()
    routers.ours.report(old, LOAD, BLOCKS, [])
    routers.ours.leave(old)
    assert not routers.seen().blocks


def test_a_worker_that_leaves_is_vouched_for_no_more(routers):
    member = routers.join()
    assert routers.theirs.is_vouched_for(routers.seen())
    routers.ours.leave(member)
    routers.sync()
    assert not any(map(routers.theirs.is_vouched_for, routers.theirs.members.values()))


def test_bookings_add_up_and_come_back(routers):
    member = routers.join()
    for store, booked in [(routers.ours, member), (routers.theirs, routers.seen())]:
        store.book(booked, Booking(1, 100), BLOCKS)
    assert routers.seen().booked == member.booked == (2, 200)
    assert member.cached_blocks(BLOCKS) == 10
    for store, booked in [(routers.ours, member), (routers.theirs, routers.seen())]:
        store.unbook(booked, Booking(1, 100), BLOCKS)
    assert routers.seen().booked == member.booked == (0, 0)
    assert member.cached_blocks(BLOCKS) == 0


def test_hits_add_up(routers):
    routers.ours.count_hits(100, 30)
    routers.theirs.count_hits(10, 1)
    routers.sync()
    assert [(s.prompt_tokens, s.hit_tokens) for s in (routers.ours, routers.theirs)] == [
        (110, 31)
    ] * 2


@pytest.mark.parametrize("seed", range(3))
def test_the_copy_converges_and_stays_bounded_whatever_is_lost(runner, server, seed):
    routers, source = Routers(runner, server.url), random.Random(seed)
    member = routers.join()
    for turn in range(150):
        evicted = source.sample(sorted(member.blocks), max(0, len(member.blocks) - 200))
        routers.ours.report(member, LOAD, [source.randbytes(16) for _ in range(100)], evicted)
        runner.run(source.choice(routers.shared).sync())
        if seed and source.random() < 0.1 and (keys := sorted(server.client.keys())):
            server.client.delete(*source.sample(keys, source.randint(1, len(keys))))
        if turn % 25 == 24:
            assert routers.seen().blocks == member.blocks
    keys = server.client.keys()
    assert all(
        key.startswith(b"splitserve:v1:test:") and server.client.pttl(key) > 0 for key in keys
    )
    assert sum(map(server.client.memory_usage, keys)) < 120_000  # 540,000 bytes were reported


def test_a_worker_joined_to_both_routers_is_published_by_one_and_then_the_other(runner, server):
    routers = Routers(runner, server.url)
    member, _ = routers.join(), routers.join(store=routers.theirs)
    owners = []
    for _ in range(2):
        routers.sync()
        owners.append(server.client.hget("splitserve:v1:test:member:w/0", "owner"))
        routers.ours.leave(member)
    assert None not in owners and owners[0] != owners[1]


def test_namespaces_keep_clusters_apart(runner, server):
    routers = Routers(runner, server.url, their_namespace="other")
    routers.join()
    routers.sync()
    assert not routers.theirs.members
