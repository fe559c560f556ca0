"""Finds how many prefill and decode workers a load needs. docs/sizing.md has the method.

Each role is tried apart from the other, which is given no cost. Equal requests take turns among
equal replicas, so of a large number only one is simulated, with its turns of the arrivals. A large
cluster therefore takes no longer to size than a small one.
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from splitserve.config import EngineConfig, LatencyTargets, Role
from splitserve.engine.costs import StepCosts, Work
from splitserve.engine.executor import ExecutorTraits
from splitserve.errors import UserError
from splitserve.simulation.cluster import SimulatedCluster, SimulatedRequest
from splitserve.simulation.profiles import WorkerProfile
from splitserve.simulation.replica import ReplicaProfile

_MOST_SIMULATED_REPLICAS = {"prefill": 8, "decode": 2}
_REQUESTS = {"prefill": 1000, "decode": 400}
# A decode replica starts empty, so its trial lasts until it has filled this many times over.
_GENERATIONS = 3
# Caches are simulated in blocks so large that a request has about this many, which is quicker.
_BLOCKS_IN_A_REQUEST = 32
# Workers are overloaded if this share of a trial's requests still wait when the last one arrives.
_MOST_BACKLOG_SHARE = 0.03
_MOST_WORKERS = 1 << 20
_UNLIMITED_SEQUENCES = 1 << 16


class Load(NamedTuple):
    """Poisson arrivals of prompts that share nothing."""

    rate: float
    input_len: int
    output_len: int


@dataclass(frozen=True)
class Sizing:
    """The field names are the keys that `splitserve plan --json` prints."""

    prefill_workers: int
    decode_workers: int
    ttft_median_ms: float
    ttft_p99_ms: float
    itl_p99_ms: float
    output_tokens_per_s: float


class _Trial(NamedTuple):
    """Times are in seconds."""

    ttft_median: float = 0
    ttft_p99: float = 0
    itl_p99: float = 0
    keeps_up: bool = True


def size_cluster(
    profiles: dict[Role, WorkerProfile], load: Load, targets: LatencyTargets
) -> Sizing:
    """Without a prefill profile, decode computes the prompts."""
    _check_fits(profiles, load)
    has_prefill = "prefill" in profiles

    @cache
    def trial(role: Role, workers: int) -> _Trial:
        if role not in profiles:
            return _Trial()
        return _run_trial(role, profiles[role], workers, load, targets, has_prefill)

    prefill_alone = trial("prefill", _MOST_WORKERS)
    decode_alone = trial("decode", _MOST_WORKERS)
    _check_reachable(prefill_alone.ttft_p99 + decode_alone.ttft_p99, decode_alone.itl_p99, targets)

    def is_enough(role: Role, ttft_seconds: float, workers: int) -> bool:
        result = trial(role, workers)
        is_quick = result.ttft_p99 <= ttft_seconds and result.itl_p99 <= targets.itl_seconds
        return is_quick and result.keeps_up

    # Decode may use half of the time that idle workers have to spare, and prefill the rest.
    spare = targets.ttft_seconds - prefill_alone.ttft_p99 - decode_alone.ttft_p99
    decode_limit = decode_alone.ttft_p99 + (spare / 2 if has_prefill else spare)
    guess = _least_decode_workers(profiles["decode"], load, targets)
    decode_workers = _fewest(partial(is_enough, "decode", decode_limit), guess)
    decode = trial("decode", decode_workers)
    prefill_workers = 0
    if has_prefill:
        prefill_limit = targets.ttft_seconds - decode.ttft_p99
        guess = _least_prefill_workers(profiles["prefill"], load)
        prefill_workers = _fewest(partial(is_enough, "prefill", prefill_limit), guess)
    prefill = trial("prefill", prefill_workers)
    return Sizing(
        prefill_workers=prefill_workers,
        decode_workers=decode_workers,
        ttft_median_ms=round(1000 * (prefill.ttft_median + decode.ttft_median), 1),
        ttft_p99_ms=round(1000 * (prefill.ttft_p99 + decode.ttft_p99), 1),
        itl_p99_ms=round(1000 * decode.itl_p99, 1),
        output_tokens_per_s=round(load.rate * load.output_len, 1),
    )


def _check_fits(profiles: dict[Role, WorkerProfile], load: Load) -> None:
    for role, profile in profiles.items():
        tokens = load.input_len + (load.output_len if role == "decode" else 0)
        if tokens > profile.max_model_len:
            raise UserError(
                f"A {role} worker takes {profile.max_model_len:,} tokens, and a request needs "
                f"{tokens:,}. Lower --input-len or --output-len, or give it a larger cache or "
                "--max-model-len."
            )


def _check_reachable(ttft_seconds: float, itl_seconds: float, targets: LatencyTargets) -> None:
    for flag, seconds, target in [
        ("--target-ttft-ms", ttft_seconds, targets.ttft_seconds),
        ("--target-itl-ms", itl_seconds, targets.itl_seconds),
    ]:
        if seconds > target:
            raise UserError(
                f"No number of workers meets {flag} {1000 * target:,g}: on idle ones, a request "
                f"takes {1000 * seconds:,.1f} ms. Raise the target, or use a faster layout."
            )


def _fewest(is_enough: Callable[[int], bool], guess: int) -> int:
    """Steps away from the guess in ever longer strides, and then bisects."""
    too_few = 0
    enough = _MOST_WORKERS
    workers = min(guess, _MOST_WORKERS - 1)
    stride = math.ceil(guess / 8)
    while enough - too_few > max(1, too_few // 50):
        if is_enough(workers):
            enough = workers
            workers -= stride
        else:
            too_few = workers
            workers += stride
        stride *= 2
        if not too_few < workers < enough:
            workers = (too_few + enough) // 2
    if enough == _MOST_WORKERS:
        raise UserError(f"This load needs more than {_MOST_WORKERS:,} workers. Lower --rate.")
    return enough


def _least_prefill_workers(profile: WorkerProfile, load: Load) -> int:
    replica = profile.replica
    seconds = replica.costs.prompt_seconds(0, load.input_len)
    # The limit on a step's tokens may keep steps shorter than would be efficient.
    largest = replica.config.max_num_batched_tokens
    if largest and largest < load.input_len:
        in_full_steps = load.input_len / largest * replica.costs.chunk_seconds(0, largest)
        seconds = max(seconds, in_full_steps)
    return max(1, math.ceil(load.rate * seconds / profile.replicas))


def _least_decode_workers(profile: WorkerProfile, load: Load, targets: LatencyTargets) -> int:
    capacity = decode_capacity(profile, load, targets)
    return max(1, math.ceil(load.rate * load.output_len / capacity)) if capacity else 1


def decode_capacity(profile: WorkerProfile, load: Load, targets: LatencyTargets) -> float:
    """A worker's output tokens a second, with the most streams that fit and meet the target."""
    replica = profile.replica
    stages = replica.traits.pipeline_stages
    context = load.input_len + load.output_len / 2
    for streams in range(_most_streams(replica, load), 0, -1):
        rows = math.ceil(streams / stages)
        gap = stages * replica.costs.seconds(Work(stream_rows=rows, stream_keys=rows * context))
        if gap <= targets.itl_seconds:
            return profile.replicas * streams / gap
    return 0


def _most_streams(replica: ReplicaProfile, load: Load) -> int:
    fitting = int(replica.cache_tokens / (load.input_len + load.output_len / 2))
    return min(replica.config.max_num_seqs, fitting)


def _run_trial(
    role: Role,
    profile: WorkerProfile,
    workers: int,
    load: Load,
    targets: LatencyTargets,
    has_prefill: bool,
) -> _Trial:
    replicas = workers * profile.replicas
    simulated = replicas if replicas <= _MOST_SIMULATED_REPLICAS[role] else 1
    replica = _with_large_blocks(profile.replica, load)
    requests = _REQUESTS[role]
    if role == "prefill":
        load = load._replace(output_len=1)
        cluster = SimulatedCluster([replica] * simulated, [_free(replica, load)], targets)
    else:
        replica = _as_one_stage(replica)
        requests = max(requests, _GENERATIONS * simulated * _most_streams(replica, load))
        prefill = [_free(replica, load)] if has_prefill else []
        cluster = SimulatedCluster(prefill, [replica] * simulated, targets)
    if workers == _MOST_WORKERS:
        # No two requests would meet, so one says all.
        requests = 1
    most_backlog = 2 * simulated + _MOST_BACKLOG_SHARE * requests
    # Long queues are slow to simulate, so a trial ends as soon as it has clearly failed.
    arrivals = poisson_requests(load, requests, one_in=replicas // simulated)
    cluster.run(arrivals, most_waiting=2 * most_backlog)

    outcomes = cluster.outcomes
    median, p99 = np.percentile([outcome.first_token_seconds for outcome in outcomes], [50, 99])
    last_arrival = outcomes[-1].arrived_at
    backlog = sum(
        1 for each in outcomes if each.arrived_at + each.first_token_seconds > last_arrival
    )
    keeps_up = len(outcomes) == requests and backlog <= most_backlog
    return _Trial(float(median), float(p99), cluster.token_gap_seconds(99), keeps_up)


def poisson_requests(load: Load, count: int, one_in: int = 1) -> Iterator[SimulatedRequest]:
    """The time until every so many of Poisson's arrivals has a gamma distribution."""
    arrivals = random.Random(0)
    at = 0.0
    for number in range(count):
        yield SimulatedRequest(at, partial(_prompt, number + 1, load.input_len), load.output_len)
        at += arrivals.gammavariate(one_in, 1 / load.rate)


def _prompt(token: int, length: int) -> list[int]:
    return [token] * length


def _with_large_blocks(replica: ReplicaProfile, load: Load) -> ReplicaProfile:
    block_size = replica.config.block_size
    # A prompt that is shorter than a block would not be handed off.
    wanted = min(load.input_len // 2, (load.input_len + load.output_len) // _BLOCKS_IN_A_REQUEST)
    if wanted <= block_size or replica.cache_tokens < 2 * (load.input_len + load.output_len):
        return replica
    return replace(replica, config=replace(replica.config, block_size=wanted))


def _as_one_stage(replica: ReplicaProfile) -> ReplicaProfile:
    """A pipeline's steps each have a share of the streams. One step of them all is as long."""
    stages = replica.traits.pipeline_stages
    costs = replica.costs._replace(
        step=stages * replica.costs.step,
        root_of_tokens=math.sqrt(stages) * replica.costs.root_of_tokens,
        prompt_step=stages * replica.costs.prompt_step,
    )
    return replace(replica, costs=costs, traits=replace(replica.traits, pipeline_stages=1))


def _free(beside: ReplicaProfile, load: Load) -> ReplicaProfile:
    """A replica of the other role, which has room for everything and takes no time."""
    block_size = beside.config.block_size
    config = EngineConfig(
        block_size=block_size,
        max_num_seqs=_UNLIMITED_SEQUENCES,
        max_num_batched_tokens=max(_UNLIMITED_SEQUENCES, load.input_len),
    )
    cache_tokens = _REQUESTS["prefill"] * (load.input_len + 2 * block_size)
    return ReplicaProfile(StepCosts(), cache_tokens, config, ExecutorTraits())
