import contextlib
import os
import random
import subprocess
import sys
from collections import Counter
from itertools import count, islice

import pytest

from splitserve.bench.datasets import Arrival, read_trace
from splitserve.bench.routing import replay
from splitserve.kvcache.blocks import BlockHashes
from splitserve.router.placement import Placer
from splitserve.router.store import Member, MemoryStore
from splitserve.v1.common_pb2 import BlockCounts
from splitserve.v1.registry_pb2 import ROLE_DECODE, ROLE_PREFILL, ReplicaInfo, ReplicaLoad
from tests.support.site import TRACE

POLICIES = ["cache-aware", "round-robin"]
LOAD = ReplicaLoad(kv_blocks=BlockCounts(total=1000, free=1000))


def join(store, name, max_model_len=10_000):
    role = ROLE_PREFILL if name[0] == "p" else ROLE_DECODE
    info = ReplicaInfo(worker_id=name, role=role, block_size=16, max_model_len=max_model_len)
    store.join(member := Member(info, LOAD))
    return member


def hashes_of(prompt):
    return BlockHashes(16).of(list(prompt)[:-1])


def place(placer, prompt):
    return placer.place(hashes_of(prompt), len(prompt), 10)


def names(placer, prompt):
    with place(placer, prompt) as placed:
        return placed.prefill and placed.prefill.info.worker_id, placed.decode.info.worker_id


@pytest.fixture
def store():
    store = MemoryStore()
    for name in ("p1", "p2", "d1", "d2"):
        join(store, name)
    return store


def warm(store, name, prompt):
    store.report(store.members[name, 0], LOAD, hashes_of(prompt), [])


def test_a_prompt_goes_where_its_longest_prefix_is(store):
    warm(store, "p1", range(100))
    warm(store, "p2", range(200))
    warm(store, "d1", range(50))
    placer = Placer(store, "cache-aware")
    assert {names(placer, range(300)) for _ in range(4)} == {("p2", "d1")}
    store.report(store.members["p2", 0], LOAD, [], hashes_of(range(200))[2:])
    assert names(placer, range(300))[0] == "p1"


def test_round_robin_ignores_the_cache(store):
    warm(store, "p2", range(200))
    placer = Placer(store, "round-robin")
    assert [names(placer, range(200))[0] for _ in range(4)] == ["p1", "p2", "p1", "p2"]


def test_load_outweighs_a_short_prefix_and_is_given_back(store):
    warm(store, "p1", range(20))
    warm(store, "d1", range(20))
    placer = Placer(store, "cache-aware")
    with place(placer, range(2000)):
        assert names(placer, [*range(16), *range(500, 600)]) == ("p2", "d2")
    assert [(m.booked, m.expected_blocks) for m in store.members.values()] == [((0, 0), {})] * 4


def test_workers_too_small_for_a_prompt_are_passed_over():
    store = MemoryStore()
    join(store, "p1", 100), join(store, "d1", 100), join(store, "d2", 500)
    placer = Placer(store, "cache-aware")
    assert {names(placer, range(200)) for _ in range(2)} == {(None, "d2")}
    assert place(placer, range(495)) is None


def test_unready_and_draining_workers_get_nothing(store):
    warm(store, "d1", range(100))
    store.members["p1", 0].is_healthy = False
    store.members["d1", 0].load = ReplicaLoad(draining=True)
    assert {names(Placer(store, policy), range(100)) for policy in POLICIES} == {("p2", "d2")}


def test_decode_with_a_full_cache_is_passed_over(store):
    warm(store, "d1", range(50))
    store.members["d1", 0].load = ReplicaLoad(kv_blocks=BlockCounts(total=1000, free=1))
    assert names(Placer(store, "cache-aware"), range(100))[1] == "d2"


def burst(store, count, head, tail):
    placer, prompts = Placer(store, "cache-aware"), range(1, count + 1)
    with contextlib.ExitStack() as stack:
        placed = [stack.enter_context(place(placer, [0] * head + [i] * tail)) for i in prompts]
    return Counter(p.prefill for p in placed), Counter(p.decode for p in placed)


def test_a_burst_with_one_new_prefix_goes_to_one_prefill_worker(store):
    assert list(burst(store, 16, head=2000, tail=20)[0].values()) == [16]


@pytest.mark.parametrize(("head", "tail"), [(100, 2000), (1000, 1000), (4000, 500)])
def test_r3_a_popular_prefix_does_not_pile_up_on_one_worker(store, head, tail):
    assert all(max(shares.values()) <= 30 for shares in burst(store, 40, head, tail))


def conversations(seed):
    """Nothing like Mooncake's trace: a few long system prompts, short turns, Poisson arrivals."""
    source, fresh, trace = random.Random(seed), map(str.encode, map(str, count())), []
    systems = [list(islice(fresh, source.randint(2, 12))) for _ in range(6)]
    for _ in range(900):
        seconds, blocks = source.uniform(0, 3000), source.choices(systems, [8, 4, 2, 1, 1, 1])[0]
        for _ in range(source.randint(1, 7)):
            blocks = [*blocks, *islice(fresh, source.randint(1, 6))]
            trace.append(Arrival(seconds := seconds + 5 + source.expovariate(1 / 30), blocks))
    return sorted(trace, key=lambda arrival: arrival.seconds)


def tenants(seed):
    """Many long prefixes in steady use, which fit only if each is kept on about one worker."""
    source, fresh = random.Random(seed), map(str.encode, map(str, count()))
    documents = [list(islice(fresh, 20)) for _ in range(64)]
    times = sorted(source.uniform(0, 3000) for _ in range(4000))
    return [Arrival(seconds, [*source.choice(documents), next(fresh)]) for seconds in times]


@pytest.mark.skipif(not TRACE.exists(), reason="needs the Mooncake trace in ../shared/data")
@pytest.mark.parametrize("load", [0.2, 0.5, 0.8])
def test_mooncakes_trace_gets_nearly_all_the_hits_of_one_pooled_cache(load):
    result = replay(read_trace(TRACE), "cache-aware", 8, 6000, load)
    assert result["of_pooled"] >= 0.97 and result["busiest"] <= 1.15


@pytest.mark.parametrize("traffic", [conversations, tenants])
def test_so_does_other_traffic_which_evens_out_once_there_are_queues(traffic):
    idle, busy = (replay(traffic(0), "cache-aware", 8, 500, load) for load in (0.2, 0.8))
    assert min(idle["of_pooled"], busy["of_pooled"]) >= 0.97 and busy["busiest"] <= 1.15


def test_r5_block_hashes_depend_on_prefix_and_salt_but_not_on_the_process():
    tokens = list(range(8))
    hashes = BlockHashes(4, "salt").of(tokens)
    assert not set(hashes) & set(BlockHashes(4, "pepper").of(tokens))
    assert BlockHashes(4, "salt").of([9, *tokens[1:]])[1] != hashes[1]
    code = f"from splitserve.kvcache.blocks import *; print(BlockHashes(4, 'salt').of({tokens}))"
    env = os.environ | {"PYTHONHASHSEED": "123"}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == f"{hashes}\n"
    )


def test_the_gateway_and_the_router_never_import_torch():
    modules = "sys, splitserve.cli.main, splitserve.gateway.app, splitserve.router.serve"
    subprocess.run(
        [sys.executable, "-c", f"import {modules}; assert 'torch' not in sys.modules"], check=True
    )
