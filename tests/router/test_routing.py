"""Where the routing policies place requests."""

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
from splitserve.router.placement import Demand, Placer
from splitserve.router.store import Booking, Member, MemoryStore
from splitserve.v1.common_pb2 import BlockCounts
from splitserve.v1.registry_pb2 import ROLE_DECODE, ROLE_PREFILL, ReplicaInfo, ReplicaLoad
from tests.support.shared_data import shared_file

BLOCK_SIZE = 16
LOAD = ReplicaLoad(kv_blocks=BlockCounts(total=1000, free=1000))
TRACE_SECONDS = 3000


def join(store, worker_id, max_model_len=10_000, lends=False):
    """Adds a prefill worker if the id starts with p, and otherwise a decode worker."""
    info = ReplicaInfo(
        worker_id=worker_id,
        role=ROLE_PREFILL if worker_id.startswith("p") else ROLE_DECODE,
        block_size=BLOCK_SIZE,
        max_model_len=max_model_len,
        lends=lends,
    )
    store.join(Member(info, LOAD))


def hashes_of(prompt):
    return BlockHashes(BLOCK_SIZE).of(list(prompt)[:-1])


def place(placer, prompt):
    return placer.place(Demand(hashes_of(prompt), len(prompt), room=10))


def chosen_workers(placer, prompt):
    """The ids of the prefill worker, if there is one, and of the decode worker."""
    with place(placer, prompt) as placement:
        prefill_id = placement.prefill.id.worker if placement.prefill else None
        return prefill_id, placement.decode.id.worker


@pytest.fixture
def store():
    store = MemoryStore()
    for worker_id in ("p1", "p2", "d1", "d2"):
        join(store, worker_id)
    return store


def cache(store, worker_id, prompt):
    store.report(store.members[worker_id, 0], LOAD, stored=hashes_of(prompt), evicted=[])


def test_a_prompt_goes_where_its_longest_prefix_is(store):
    cache(store, "p1", range(100))
    cache(store, "p2", range(200))
    cache(store, "d1", range(50))
    placer = Placer(store, "cache-aware")
    assert {chosen_workers(placer, range(300)) for _ in range(4)} == {("p2", "d1")}
    store.report(store.members["p2", 0], LOAD, stored=[], evicted=hashes_of(range(200))[2:])
    assert chosen_workers(placer, range(300))[0] == "p1"


def test_round_robin_ignores_the_cache(store):
    cache(store, "p2", range(200))
    placer = Placer(store, "round-robin")
    assert [chosen_workers(placer, range(200))[0] for _ in range(4)] == ["p1", "p2", "p1", "p2"]


def test_load_outweighs_a_short_prefix_and_is_given_back(store):
    cache(store, "p1", range(20))
    cache(store, "d1", range(20))
    placer = Placer(store, "cache-aware")
    with place(placer, range(2000)):
        assert chosen_workers(placer, [*range(16), *range(500, 600)]) == ("p2", "d2")
    for member in store.members.values():
        assert member.booked == Booking()
        assert not member.index.expected


def test_workers_too_small_for_a_prompt_are_passed_over():
    store = MemoryStore()
    join(store, "p1", max_model_len=100)
    join(store, "d1", max_model_len=100)
    join(store, "d2", max_model_len=500)
    placer = Placer(store, "cache-aware")
    assert {chosen_workers(placer, range(200)) for _ in range(2)} == {(None, "d2")}
    assert place(placer, range(495)) is None


@pytest.mark.parametrize("policy", ["cache-aware", "round-robin"])
def test_unready_and_draining_workers_get_nothing(store, policy):
    cache(store, "d1", range(100))
    store.members["p1", 0].is_healthy = False
    store.members["d1", 0].load = ReplicaLoad(draining=True)
    assert chosen_workers(Placer(store, policy), range(100)) == ("p2", "d2")


def test_decode_with_a_full_cache_is_passed_over(store):
    cache(store, "d1", range(50))
    store.members["d1", 0].load = ReplicaLoad(kv_blocks=BlockCounts(total=1000, free=1))
    assert chosen_workers(Placer(store, "cache-aware"), range(100))[1] == "d2"


def place_burst(store, requests, shared_tokens, unique_tokens):
    """Places requests that are all open at once, and counts them by prefill and decode worker."""
    placer = Placer(store, "cache-aware")
    by_prefill = Counter()
    by_decode = Counter()
    with contextlib.ExitStack() as stack:
        for number in range(1, requests + 1):
            prompt = [0] * shared_tokens + [number] * unique_tokens
            placement = stack.enter_context(place(placer, prompt))
            by_prefill[placement.prefill] += 1
            by_decode[placement.decode] += 1
    return by_prefill, by_decode


def test_a_burst_with_one_new_prefix_goes_to_one_prefill_worker(store):
    by_prefill, _ = place_burst(store, 16, shared_tokens=2000, unique_tokens=20)
    assert list(by_prefill.values()) == [16]


@pytest.mark.parametrize(
    ("shared_tokens", "unique_tokens"), [(100, 2000), (1000, 1000), (4000, 500)]
)
def test_a_popular_prefix_does_not_pile_up_on_one_worker(store, shared_tokens, unique_tokens):
    by_prefill, by_decode = place_burst(store, 40, shared_tokens, unique_tokens)
    assert max(by_prefill.values()) <= 30
    assert max(by_decode.values()) <= 30


def distinct_hashes():
    return (str(number).encode() for number in count())


def conversations():
    """Nothing like Mooncake's trace: a few long system prompts, short turns, Poisson arrivals."""
    rng = random.Random(0)
    new_hashes = distinct_hashes()
    system_prompts = [list(islice(new_hashes, rng.randint(2, 12))) for _ in range(6)]
    trace = []
    for _ in range(900):
        seconds = rng.uniform(0, TRACE_SECONDS)
        (hashes,) = rng.choices(system_prompts, weights=[8, 4, 2, 1, 1, 1])
        for _ in range(rng.randint(1, 7)):
            hashes = [*hashes, *islice(new_hashes, rng.randint(1, 6))]
            seconds = seconds + 5 + rng.expovariate(1 / 30)
            trace.append(Arrival(seconds, hashes))
    return sorted(trace, key=lambda arrival: arrival.seconds)


def tenants():
    """Many long prefixes in steady use, which fit only if each is kept on about one worker."""
    rng = random.Random(0)
    new_hashes = distinct_hashes()
    documents = [list(islice(new_hashes, 20)) for _ in range(64)]
    times = sorted(rng.uniform(0, TRACE_SECONDS) for _ in range(4000))
    return [Arrival(seconds, [*rng.choice(documents), next(new_hashes)]) for seconds in times]


@pytest.mark.full
@pytest.mark.parametrize("utilization", [0.2, 0.5, 0.8])
def test_mooncakes_trace_gets_nearly_all_the_hits_of_one_pooled_cache(utilization):
    trace = read_trace(shared_file("traces/conversation_trace.jsonl"))
    result = replay(trace, "cache-aware", workers=8, capacity=6000, utilization=utilization)
    assert result["of_pooled"] >= 0.97
    assert result["busiest"] <= 1.15


@pytest.mark.parametrize("make_trace", [conversations, tenants])
def test_other_traffic_gets_nearly_all_the_hits_and_evens_out_once_there_are_queues(make_trace):
    idle = replay(make_trace(), "cache-aware", workers=8, capacity=500, utilization=0.2)
    busy = replay(make_trace(), "cache-aware", workers=8, capacity=500, utilization=0.8)
    assert idle["of_pooled"] >= 0.97
    assert busy["of_pooled"] >= 0.97
    assert busy["busiest"] <= 1.15


def test_block_hashes_depend_on_prefix_and_salt_but_not_on_the_process():
    tokens = list(range(8))
    hashes = BlockHashes(4, "salt").of(tokens)
    assert not set(hashes) & set(BlockHashes(4, "pepper").of(tokens))
    assert BlockHashes(4, "salt").of([9, *tokens[1:]])[1] != hashes[1]
    code = f"from splitserve.kvcache.blocks import *; print(BlockHashes(4, 'salt').of({tokens}))"
    environment = os.environ | {"PYTHONHASHSEED": "123"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed == f"{hashes}\n"
