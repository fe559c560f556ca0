"""Simulates an autoscaler that follows `splitserve_wanted_workers` through a load that swings."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from splitserve.config import LatencyTargets
from splitserve.rpc.messages import ROLE_CODES
from splitserve.simulation.cluster import Outcome, SimulatedCluster, SimulatedRequest
from splitserve.simulation.replica import ReplicaProfile, SimulatedReplica
from splitserve.simulation.sizing import Load
from splitserve.telemetry.metrics import wanted_workers

_POLL_SECONDS = 15
# A worker is paid for this long before it serves, and for this long after it is told to leave.
_START_SECONDS = 120
_DRAIN_SECONDS = 60
# A request's lengths vary evenly by up to this share of the mean.
_LENGTH_SPREAD = 0.5


class Day(NamedTuple):
    """The rate follows a cosine, from its lowest to `peak` and back."""

    peak: Load
    swing: float
    seconds: float

    def rate_at(self, time: float) -> float:
        lowest = self.peak.rate / self.swing
        height = (1 - math.cos(2 * math.pi * time / self.seconds)) / 2
        return lowest + height * (self.peak.rate - lowest)

    def requests(self) -> Iterator[SimulatedRequest]:
        source = random.Random(0)

        def varied(mean: int) -> int:
            return round(mean * source.uniform(1 - _LENGTH_SPREAD, 1 + _LENGTH_SPREAD))

        time = 0.0
        while (time := time + source.expovariate(self.rate_at(time))) < self.seconds:
            make_prompt = partial(_prompt, source.getrandbits(31), varied(self.peak.input_len))
            yield SimulatedRequest(time, make_prompt, varied(self.peak.output_len))


def _prompt(token: int, length: int) -> list[int]:
    return [token] * length


@dataclass(frozen=True)
class DayResult:
    requests: int
    share_on_target: float
    worker_hours: float
    # The gauges changed their values this many times, and this many of those reversed a change.
    changes: int
    reversals: int


class _Pool:
    """The workers of one role, of one replica each."""

    def __init__(
        self, cluster: SimulatedCluster, role: str, serving: list[SimulatedReplica]
    ) -> None:
        self.worker_seconds = 0.0
        self.changes: list[int] = []
        self._cluster = cluster
        self._role = ROLE_CODES[role]
        self._profile = serving[0].profile
        self._serving = list(serving)
        # Each of these workers is starting, and will be ready at this time.
        self._starting: list[float] = []

    def follow(self, wanted: int) -> None:
        now = self._cluster.clock.now
        while self._starting and self._starting[0] <= now:
            self._starting.pop(0)
            self._serving.append(self._cluster.join(self._role, self._profile))
        change = wanted - len(self._serving) - len(self._starting)
        if change:
            self.changes.append(change)
        self._starting += [now + _START_SECONDS] * change
        for _ in range(-change):
            if self._starting:
                self._starting.pop()
            else:
                self._cluster.drain(self._serving.pop())
                self.worker_seconds += _DRAIN_SECONDS
        self.worker_seconds += wanted * _POLL_SECONDS


def follow_the_gauge(
    profile: ReplicaProfile, first_workers: tuple[int, int], day: Day, targets: LatencyTargets
) -> DayResult:
    """`first_workers` counts the prefill and the decode workers with which the day begins."""
    prefill, decode = first_workers
    cluster = SimulatedCluster([profile] * prefill, [profile] * decode, targets)
    pools = {
        "prefill": _Pool(cluster, "prefill", cluster.prefill),
        "decode": _Pool(cluster, "decode", cluster.decode),
    }

    def poll() -> None:
        for role, need in cluster.placer.needed_workers().items():
            pools[role].follow(max(1, wanted_workers([need])))

    for time in range(_POLL_SECONDS, round(day.seconds) + 1, _POLL_SECONDS):
        cluster.clock.at(time, poll)
    cluster.run(day.requests())

    outcomes = cluster.outcomes
    steps = [pair for pool in pools.values() for pair in pairwise(pool.changes)]
    return DayResult(
        requests=len(outcomes),
        share_on_target=sum(1 for each in outcomes if _meets(each, targets)) / len(outcomes),
        worker_hours=sum(pool.worker_seconds for pool in pools.values()) / 3600,
        changes=sum(len(pool.changes) for pool in pools.values()),
        reversals=sum(1 for before, after in steps if before * after < 0),
    )


def _meets(outcome: Outcome, targets: LatencyTargets) -> bool:
    """As for goodput, an answer's mean gap between tokens is held to the target."""
    answer_seconds = outcome.ended_at - outcome.arrived_at - outcome.first_token_seconds
    is_steady = answer_seconds <= targets.itl_seconds * (outcome.answer_tokens - 1)
    return is_steady and outcome.first_token_seconds <= targets.ttft_seconds
