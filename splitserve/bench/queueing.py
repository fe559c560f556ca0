"""Replays a trace through simulated prefill workers, to compare the orders of their queues."""

import random
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from splitserve.bench.datasets import TRACE_BLOCK_TOKENS, Arrival
from splitserve.bench.routing import pooled_hits
from splitserve.config import EngineConfig
from splitserve.engine.costs import StepCosts
from splitserve.engine.executor import ExecutorTraits
from splitserve.engine.policy import FirstComeFirstServed
from splitserve.simulation.cluster import SimulatedCluster, SimulatedRequest
from splitserve.simulation.replica import ReplicaProfile

# A prompt is short or long by its uncached tokens.
SHORT_TOKENS = 1024
LONG_TOKENS = 32_768

_STEP_TOKENS = 2048
# What every step costs is this share of a full step, which makes that one an efficient step.
_FIXED_SHARE = 0.1
# Mooncake's timestamps are rounded to this many seconds, so arrivals are spread over as many.
_TIMESTAMP_SECONDS = 3


class QueueingResult(NamedTuple):
    # This is the share of the time that the prefill workers computed.
    load: float
    # These are times to first token, in seconds.
    mean: float
    short_p99: float
    long_p99: float


def replay_queues(
    trace: list[Arrival], workers: int, blocks: int, load: float, in_arrival_order: bool
) -> QueueingResult:
    """A step's time is linear in its tokens, and a pooled cache's misses would make up `load`."""
    duration = trace[-1].seconds - trace[0].seconds + _TIMESTAMP_SECONDS
    hit_tokens = TRACE_BLOCK_TOKENS * pooled_hits(trace, workers * blocks)
    missed_tokens = max(1, sum(arrival.prompt_tokens for arrival in trace) - hit_tokens)
    full_step_seconds = load * workers * duration * _STEP_TOKENS / missed_tokens
    costs = StepCosts(
        step=_FIXED_SHARE * full_step_seconds,
        prompt_token=(1 - _FIXED_SHARE) * full_step_seconds / _STEP_TOKENS,
    )
    longest = max(arrival.prompt_tokens for arrival in trace) + TRACE_BLOCK_TOKENS
    config = EngineConfig(block_size=TRACE_BLOCK_TOKENS, max_num_batched_tokens=_STEP_TOKENS)
    cache_tokens = max(longest, blocks * TRACE_BLOCK_TOKENS)
    prefill = ReplicaProfile(costs, cache_tokens, config, ExecutorTraits())
    decode = ReplicaProfile(StepCosts(), workers * cache_tokens, config, ExecutorTraits())
    make_policy = (lambda _: FirstComeFirstServed()) if in_arrival_order else None
    cluster = SimulatedCluster(
        [prefill] * workers, [decode], make_policy=make_policy, always_hands_off=True
    )
    cluster.run(_requests(trace))

    outcomes = cluster.outcomes
    seconds = np.array([outcome.first_token_seconds for outcome in outcomes])
    uncached = np.array([outcome.uncached_tokens for outcome in outcomes])
    return QueueingResult(
        load=sum(replica.busy_seconds for replica in cluster.prefill) / workers / duration,
        mean=float(seconds.mean()),
        short_p99=_p99(seconds[uncached <= SHORT_TOKENS].tolist()),
        long_p99=_p99(seconds[uncached >= LONG_TOKENS].tolist()),
    )


def _p99(seconds: list[float]) -> float:
    return float(np.percentile(seconds, 99)) if seconds else float("nan")


def _requests(trace: list[Arrival]) -> Iterator[SimulatedRequest]:
    rng = random.Random(0)
    token_of: dict[bytes, int] = {}

    def make_prompt(arrival: Arrival) -> list[int]:
        prompt = []
        for block_hash in arrival.blocks:
            prompt += [token_of.setdefault(block_hash, len(token_of))] * TRACE_BLOCK_TOKENS
        return prompt[: max(1, arrival.prompt_tokens)]

    for arrival in trace:
        at = arrival.seconds - trace[0].seconds + rng.uniform(0, _TIMESTAMP_SECONDS)
        yield SimulatedRequest(at, partial(make_prompt, arrival), answer_tokens=1)
