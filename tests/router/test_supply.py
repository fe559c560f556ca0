"""How tiers and lenders bear on where a request goes."""

import random

import pytest

from splitserve.engine.costs import StepCosts
from splitserve.engine.messages import costs_to_message
from splitserve.kvcache.blocks import BlockHashes
from splitserve.kvcache.places import DISK, HOST, LANDMARK_SPACING, MEMORY
from splitserve.kvcache.spec import FULL
from splitserve.kvcache.tiers.file_map import FileMap
from splitserve.kvcache.tiers.tier import Run
from splitserve.router.placement import Placer
from splitserve.router.prefix_index import PrefixIndex
from splitserve.router.store import Booking, MemoryStore
from splitserve.v1.registry_pb2 import ReplicaLoad
from tests.router.test_routing import LOAD, chosen_workers, hashes_of, join, place

PROMPT = range(1000)
HISTORY = range(801)


@pytest.fixture
def store():
    store = MemoryStore()
    for worker_id in ("p1", "p2", "p3", "d1", "d2"):
        join(store, worker_id, lends=True)
    return store


def hold(store, worker_id, prompt, where=MEMORY):
    store.report(store.members[worker_id, 0], LOAD, hashes_of(prompt), [], where)


def prefills_lender(store):
    lender = place(Placer(store, "cache-aware"), PROMPT).prefill_lender
    return lender and (lender.worker_id, lender.tokens)


def test_the_worker_with_the_faster_tier_is_chosen(store):
    placer = Placer(store, "cache-aware")
    for worker_id, where in [("p2", DISK), ("p3", HOST), ("p1", MEMORY)]:
        hold(store, worker_id, HISTORY, where)
        assert {chosen_workers(placer, PROMPT)[0] for _ in range(6)} == {worker_id}


def test_prefill_is_offered_the_longest_prefix_that_a_live_worker_has(store):
    assert prefills_lender(store) is None
    hold(store, "d1", range(401))
    hold(store, "d2", HISTORY, HOST)
    assert prefills_lender(store) == ("d2", 800)
    store.members["d2", 0].load = ReplicaLoad(draining=True)
    assert prefills_lender(store) == ("d2", 800)
    store.members["d2", 0].is_healthy = False
    assert prefills_lender(store) == ("d1", 400)


def test_blocks_that_a_request_is_yet_to_compute_are_not_offered(store):
    store.book(store.members["d1", 0], Booking(), hashes_of(HISTORY))
    assert prefills_lender(store) is None


def test_a_worker_of_an_earlier_release_neither_lends_nor_pulls():
    for old in ("p", "d"):
        store = MemoryStore()
        for worker_id in ("p", "d"):
            join(store, worker_id, lends=worker_id != old)
        hold(store, "d", HISTORY)
        assert prefills_lender(store) is None


def test_a_conversation_leaves_an_overloaded_worker_and_takes_its_prefix_along(store):
    hold(store, "p1", HISTORY)
    assert chosen_workers(Placer(store, "cache-aware"), PROMPT)[0] == "p1"
    store.book(store.members["p1", 0], Booking(queued_tokens=5000))
    assert prefills_lender(store) == ("p1", 800)


@pytest.mark.parametrize(("read_seconds", "is_pulled"), [(0, True), (0.0005, True), (0.002, False)])
def test_a_prefix_is_pulled_unless_computing_it_is_quicker(store, read_seconds, is_pulled):
    hold(store, "d1", HISTORY)
    costs = costs_to_message(StepCosts(prompt_token=0.001))
    for worker_id in ("p1", "p2", "p3"):
        load = ReplicaLoad(costs=costs, read_seconds_per_token=read_seconds)
        store.members[worker_id, 0].load = load
    assert bool(prefills_lender(store)) == is_pulled


@pytest.mark.parametrize("seed", range(20))
def test_landmarks_never_claim_more_than_the_disk_has_and_miss_less_than_their_spacing(seed):
    source = random.Random(seed)
    hashes = BlockHashes(1).of(range(200))
    ends = sorted(source.sample(range(1, 200), source.randint(1, 12)))
    runs = [
        Run(FULL, first, hashes[first:end]) for first, end in zip([0, *ends], ends, strict=False)
    ]
    files = FileMap()
    index = PrefixIndex()

    def apply(changed_files):
        changes = files.update(changed_files)
        stored = [block_hash for block_hash, is_stored in changes.items() if is_stored]
        index.update(DISK, stored, changes.keys() - stored)

    apply({str(run.first): run for run in runs})
    for run in reversed(runs):
        assert index.held_blocks(hashes)[DISK] == run.end
        asked = source.randint(1, run.end)
        assert asked - LANDMARK_SPACING < index.held_blocks(hashes[:asked])[DISK] <= asked
        apply({str(run.first): None})
    assert not index.reported[DISK]


@pytest.mark.parametrize("lookahead", [0, 1])
def test_an_answers_hashes_go_on_from_its_prompts(lookahead):
    for length in range(1, 20):
        chain = BlockHashes(4, "salt", lookahead)
        prompt = list(range(length))
        added = chain.further(prompt, range(length, 30))
        assert chain.of(prompt) + added == BlockHashes(4, "salt", lookahead).of(range(30))
