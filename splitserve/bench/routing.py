"""Measures the router's policy and prefix index alone: their speed, and their hits on a trace."""

import heapq
import random
import statistics
import time
import tracemalloc
from collections import OrderedDict
from contextlib import ExitStack
from dataclasses import dataclass, field

from splitserve.bench.datasets import TRACE_BLOCK_TOKENS, Arrival
from splitserve.config import RoutingPolicyName
from splitserve.kvcache.blocks import HASH_BYTES, BlockHashes
from splitserve.router.placement import Demand, Placer
from splitserve.router.store import Member, MemoryStore
from splitserve.v1.common_pb2 import BlockCounts
from splitserve.v1.registry_pb2 import ROLE_DECODE, ROLE_PREFILL, ReplicaInfo, ReplicaLoad, Role

_BLOCK_SIZE = 16
_VOCAB_SIZE = 100_000
_UNLIMITED = 1 << 30
_IDLE_LOAD = ReplicaLoad(kv_blocks=BlockCounts(free=_UNLIMITED))


def _add_worker(store: MemoryStore, role: "Role.ValueType", block_size: int) -> Member:
    info = ReplicaInfo(
        worker_id=f"worker-{len(store.members)}",
        role=role,
        block_size=block_size,
        max_model_len=_UNLIMITED,
    )
    member = Member(info, _IDLE_LOAD)
    store.join(member)
    return member


def time_decisions(workers: int, blocks: int, prompt_tokens: int, rounds: int) -> dict[str, float]:
    """Times hashing and placing prompts that differ from a cached one at a random token."""
    rng = random.Random(0)
    store = MemoryStore()
    cached_prompt = [rng.randrange(_VOCAB_SIZE) for _ in range(prompt_tokens)]
    prompt_hashes = BlockHashes(_BLOCK_SIZE).of(cached_prompt)

    tracemalloc.start()
    _fill_index(store, prompt_hashes, workers, blocks // workers, rng)
    index_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    placer = Placer(store, "cache-aware")
    times_ms = []
    for _ in range(rounds):
        changed_position = rng.randrange(prompt_tokens)
        prompt = list(cached_prompt)
        prompt[changed_position] = rng.randrange(_VOCAB_SIZE)
        began = time.perf_counter()
        placement = placer.place(Demand(BlockHashes(_BLOCK_SIZE).of(prompt), len(prompt)))
        assert placement
        with placement:
            times_ms.append((time.perf_counter() - began) * 1000)
    return {
        "median_ms": statistics.median(times_ms),
        "p99_ms": statistics.quantiles(times_ms, n=100)[-1],
        "index_mib": index_bytes / 2**20,
    }


def _fill_index(
    store: MemoryStore,
    prompt_hashes: list[bytes],
    workers: int,
    blocks_per_worker: int,
    rng: random.Random,
) -> None:
    """Every worker gets some of the prompt, so that none is dismissed at its first block."""
    for index in range(workers):
        hashes = prompt_hashes[: rng.randint(1, len(prompt_hashes))]
        hashes += [rng.randbytes(HASH_BYTES) for _ in range(blocks_per_worker - len(hashes))]
        role = ROLE_PREFILL if index % 2 == 0 else ROLE_DECODE
        store.report(_add_worker(store, role, _BLOCK_SIZE), _IDLE_LOAD, hashes, [])


class _LruCache:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._hashes: OrderedDict[bytes, None] = OrderedDict()

    def serve(self, hashes: list[bytes]) -> tuple[int, list[bytes]]:
        """Caches a prompt. Returns how many leading blocks hit, and the hashes that it evicted."""
        hits = 0
        while hits < len(hashes) and hashes[hits] in self._hashes:
            hits += 1
        # A prompt's tail is evicted before its head, as in the real pool.
        for block_hash in reversed(hashes):
            self._hashes[block_hash] = None
            self._hashes.move_to_end(block_hash)
        evicted = []
        while len(self._hashes) > self._capacity:
            oldest, _ = self._hashes.popitem(last=False)
            evicted.append(oldest)
        return hits, evicted


def pooled_hits(trace: list[Arrival], capacity: int) -> int:
    """Counts the blocks that would hit in one cache that all the workers shared."""
    cache = _LruCache(capacity)
    total_hits = 0
    for arrival in trace:
        hits, _ = cache.serve(arrival.blocks)
        total_hits += hits
    return total_hits


@dataclass
class _SimulatedWorker:
    cache: _LruCache
    computed_blocks: int = 0
    busy_until: float = 0


@dataclass(order=True)
class _RunningPrompt:
    """Prompts sort by the time at which they end, and then by their order in the trace."""

    ends_at: float
    number: int
    member: Member = field(compare=False)
    stored: list[bytes] = field(compare=False)
    evicted: list[bytes] = field(compare=False)
    # Closing this releases the load that the router booked for the prompt.
    booking: ExitStack = field(compare=False, default_factory=ExitStack)


def replay(
    trace: list[Arrival], policy: RoutingPolicyName, workers: int, capacity: int, utilization: float
) -> dict[str, float]:
    """Routes a trace to simulated prefill workers, each of which caches `capacity` blocks.

    Their speed is such that a pooled cache's misses would keep them busy for `utilization` of the
    time.
    """
    total_blocks = sum(len(arrival.blocks) for arrival in trace)
    hits_if_pooled = pooled_hits(trace, workers * capacity)
    duration = trace[-1].seconds - trace[0].seconds
    seconds_per_block = utilization * workers * duration / (total_blocks - hits_if_pooled)

    computed_blocks = _simulate(trace, policy, workers, capacity, seconds_per_block)
    hits = total_blocks - sum(computed_blocks)
    return {
        "hit_rate": hits / total_blocks,
        "of_pooled": hits / max(hits_if_pooled, 1),
        "busiest": max(computed_blocks) / statistics.fmean(computed_blocks),
    }


def _simulate(
    trace: list[Arrival],
    policy: RoutingPolicyName,
    worker_count: int,
    capacity: int,
    seconds_per_block: float,
) -> list[int]:
    """Returns the number of blocks that each prefill worker had to compute."""
    store = MemoryStore()
    _add_worker(store, ROLE_DECODE, TRACE_BLOCK_TOKENS)
    workers = {
        _add_worker(store, ROLE_PREFILL, TRACE_BLOCK_TOKENS): _SimulatedWorker(_LruCache(capacity))
        for _ in range(worker_count)
    }
    placer = Placer(store, policy)
    running: list[_RunningPrompt] = []
    for number, arrival in enumerate(trace):
        # The router hears of a prompt's blocks only once the prompt has ended.
        while running and running[0].ends_at <= arrival.seconds:
            ended = heapq.heappop(running)
            store.report(ended.member, _IDLE_LOAD, ended.stored, ended.evicted)
            ended.booking.close()

        placement = placer.place(
            Demand(arrival.blocks, len(arrival.blocks) * TRACE_BLOCK_TOKENS + 1)
        )
        assert placement and placement.prefill
        worker = workers[placement.prefill]
        hits, evicted = worker.cache.serve(arrival.blocks)
        misses = len(arrival.blocks) - hits
        worker.computed_blocks += misses
        worker.busy_until = max(worker.busy_until, arrival.seconds) + misses * seconds_per_block

        prompt = _RunningPrompt(
            ends_at=worker.busy_until,
            number=number,
            member=placement.prefill,
            stored=arrival.blocks,
            evicted=evicted,
        )
        prompt.booking.enter_context(placement)
        heapq.heappush(running, prompt)
    return [worker.computed_blocks for worker in workers.values()]
