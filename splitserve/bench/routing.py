"""The router's policy and index alone: how fast they decide, and how well on a recorded trace."""

import heapq
import random
import statistics
import time
import tracemalloc
from collections import OrderedDict

from splitserve.bench.datasets import TRACE_BLOCK_TOKENS, Arrival
from splitserve.config import RoutingPolicyName
from splitserve.kvcache.blocks import HASH_BYTES, BlockHashes
from splitserve.router.placement import Placement, Placer
from splitserve.router.store import Member, MemoryStore
from splitserve.v1.common_pb2 import BlockCounts
from splitserve.v1.registry_pb2 import ROLE_DECODE, ROLE_PREFILL, ReplicaInfo, ReplicaLoad, Role

_LOAD = ReplicaLoad(kv_blocks=BlockCounts(free=1 << 30))


def _join(store: MemoryStore, role: "Role.ValueType", block_size: int) -> Member:
    name = f"worker-{len(store.members)}"
    info = ReplicaInfo(worker_id=name, role=role, block_size=block_size, max_model_len=1 << 30)
    store.join(member := Member(info, _LOAD))
    return member


def time_decisions(workers: int, blocks: int, prompt_tokens: int, rounds: int) -> dict[str, float]:
    """Every worker has some of the prompt cached, so none is dismissed at its first block."""
    source, store = random.Random(0), MemoryStore()
    stem = [source.randrange(100_000) for _ in range(prompt_tokens)]
    shared = BlockHashes(16).of(stem)
    tracemalloc.start()
    for index in range(workers):
        held = shared[: source.randint(1, len(shared))]
        held += [source.randbytes(HASH_BYTES) for _ in range(blocks // workers - len(held))]
        store.report(_join(store, (ROLE_PREFILL, ROLE_DECODE)[index % 2], 16), _LOAD, held, [])
    del held
    index_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    placer, times = Placer(store, "cache-aware"), []
    for _ in range(rounds):
        cut = source.randrange(prompt_tokens)
        prompt = [*stem[:cut], source.randrange(100_000), *stem[cut + 1 :]]
        start = time.perf_counter()
        placement = placer.place(BlockHashes(16).of(prompt), len(prompt), 1)
        assert placement
        with placement:
            times.append((time.perf_counter() - start) * 1000)
    return {
        "median_ms": statistics.median(times),
        "p99_ms": statistics.quantiles(times, n=100)[-1],
        "index_mib": index_bytes / 2**20,
    }


class _LruCache:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._blocks: OrderedDict[bytes, None] = OrderedDict()

    def serve(self, blocks: list[bytes]) -> tuple[int, list[bytes]]:
        """The leading blocks that hit, and those evicted. Tails go first, as in the real pool."""
        hits = next((i for i, block in enumerate(blocks) if block not in self._blocks), len(blocks))
        for block in reversed(blocks):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        excess = len(self._blocks) - self._capacity
        return hits, [self._blocks.popitem(last=False)[0] for _ in range(excess)]


def pooled_hits(trace: list[Arrival], capacity: int) -> int:
    cache = _LruCache(capacity)
    return sum(cache.serve(arrival.blocks)[0] for arrival in trace)


def replay(
    trace: list[Arrival], policy: RoutingPolicyName, workers: int, capacity: int, utilization: float
) -> dict[str, float]:
    """Simulated prefill workers, as fast as makes them this busy with a pooled cache's misses."""
    total, pooled = sum(len(a.blocks) for a in trace), pooled_hits(trace, workers * capacity)
    duration = trace[-1].seconds - trace[0].seconds
    seconds_per_block = utilization * workers * duration / (total - pooled)
    store = MemoryStore()
    _join(store, ROLE_DECODE, TRACE_BLOCK_TOKENS)
    members = [_join(store, ROLE_PREFILL, TRACE_BLOCK_TOKENS) for _ in range(workers)]
    caches = {member: _LruCache(capacity) for member in members}
    computed, free_at = dict.fromkeys(members, 0), dict.fromkeys(members, 0.0)
    running: list[tuple[float, int, Placement, list[bytes], list[bytes]]] = []
    placer = Placer(store, policy)
    for number, arrival in enumerate(trace):
        while running and running[0][0] <= arrival.seconds:  # the router hears only at the end
            *_, done, stored, evicted = heapq.heappop(running)
            assert done.prefill
            store.report(done.prefill, _LOAD, stored, evicted)
            done.__exit__()
        placement = placer.place(arrival.blocks, len(arrival.blocks) * TRACE_BLOCK_TOKENS + 1, 1)
        assert placement and placement.prefill
        worker = placement.prefill
        hits, evicted = caches[worker].serve(arrival.blocks)
        missed = len(arrival.blocks) - hits
        computed[worker] += missed
        free_at[worker] = max(free_at[worker], arrival.seconds) + missed * seconds_per_block
        heapq.heappush(
            running, (free_at[worker], number, placement.__enter__(), arrival.blocks, evicted)
        )
    hits = total - sum(computed.values())
    return {
        "hit_rate": hits / total,
        "of_pooled": hits / max(pooled, 1),
        "busiest": max(computed.values()) / statistics.fmean(computed.values()),
    }
