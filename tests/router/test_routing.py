import os
import subprocess
import sys

import pytest

from splitserve.blocks import BlockHashes
from splitserve.router.placement import Placer, UnavailableError
from splitserve.router.request import Job
from splitserve.router.store import Member, MemoryStore
from splitserve.v1.common_pb2 import BlockCounts
from splitserve.v1.decode_pb2 import Sampling
from splitserve.v1.registry_pb2 import ROLE_DECODE, ROLE_PREFILL, ReplicaInfo, ReplicaLoad

LOAD = ReplicaLoad(kv_blocks=BlockCounts(total=1000, free=1000))


def join(store, name, max_model_len=10_000):
    role = ROLE_PREFILL if name[0] == "p" else ROLE_DECODE
    info = ReplicaInfo(worker_id=name, role=role, block_size=16, max_model_len=max_model_len)
    store.join(member := Member(info, LOAD))
    return member


def job(prompt):
    prompt = list(prompt)
    hashes = BlockHashes(16).of(prompt[:-1])
    return Job("id", None, prompt, hashes, "", 1, Sampling(max_tokens=9000), 10, [], True)


def names(placer, prompt):
    with placer.place(job(prompt)) as placed:
        return placed.prefill and placed.prefill.info.worker_id, placed.decode.info.worker_id


@pytest.fixture
def store():
    store = MemoryStore()
    for name in ("p1", "p2", "d1", "d2"):
        join(store, name)
    return store


def warm(store, name, prompt):
    store.report(store.members[name, 0], LOAD, job(prompt).hashes, [])


def test_a_prompt_goes_where_its_longest_prefix_is(store):
    warm(store, "p1", range(100))
    warm(store, "p2", range(200))
    warm(store, "d1", range(50))
    placer = Placer(store, "cache-aware")
    assert {names(placer, range(300)) for _ in range(4)} == {("p2", "d1")}
    store.report(store.members["p2", 0], LOAD, [], job(range(200)).hashes[2:3])
    assert names(placer, range(300))[0] == "p1"


def test_round_robin_ignores_the_cache(store):
    warm(store, "p2", range(200))
    placer = Placer(store, "round-robin")
    assert [names(placer, range(200))[0] for _ in range(4)] == ["p1", "p2", "p1", "p2"]


def test_load_outweighs_a_short_prefix_and_is_given_back(store):
    warm(store, "p1", range(20))
    warm(store, "d1", range(20))
    placer = Placer(store, "cache-aware")
    with placer.place(job(range(2000))):
        assert names(placer, range(100)) == ("p2", "d2")
    assert [(m.requests, m.queued_tokens) for m in store.members.values()] == [(0, 0)] * 4


def test_workers_too_small_for_a_prompt_are_passed_over():
    store = MemoryStore()
    join(store, "p1", 100), join(store, "d1", 100), join(store, "d2", 500)
    placer = Placer(store, "cache-aware")
    assert {names(placer, range(200)) for _ in range(2)} == {(None, "d2")}
    with pytest.raises(UnavailableError):
        names(placer, range(495))


def test_a_worker_that_rejoins_is_not_removed_or_credited_by_its_old_call(store):
    old, hashes = store.members["p1", 0], job(range(100)).hashes
    warm(store, "p1", range(100))
    new = join(store, "p1")
    store.report(old, LOAD, hashes, [])
    store.leave(old)
    assert store.members["p1", 0] is new and store.cached_blocks(hashes)["p1", 0] == 0


def test_block_hashes_depend_on_prefix_and_salt_but_not_on_the_process():
    tokens = list(range(8))
    hashes = BlockHashes(4, "salt").of(tokens)
    assert not set(hashes) & set(BlockHashes(4, "pepper").of(tokens))
    assert BlockHashes(4, "salt").of([9, *tokens[1:]])[1] != hashes[1]
    code = f"from splitserve.blocks import *; print(BlockHashes(4, 'salt').of({tokens}))"
    env = os.environ | {"PYTHONHASHSEED": "123"}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == f"{hashes}\n"
    )


def test_the_gateway_and_the_router_never_import_torch():
    modules = "sys, splitserve.cli.main, splitserve.gateway.app, splitserve.router.service"
    subprocess.run(
        [sys.executable, "-c", f"import {modules}; assert 'torch' not in sys.modules"], check=True
    )
