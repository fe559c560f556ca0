"""The workers that an offered load needs."""

import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.config import EngineConfig, LatencyTargets
from splitserve.engine.costs import StepCosts
from splitserve.engine.executor import ExecutorTraits
from splitserve.router.offered_load import OfferedLoad, Traffic
from splitserve.router.scaling import Scaling
from splitserve.simulation.autoscaling import Day, follow_the_gauge
from splitserve.simulation.cluster import SimulatedCluster
from splitserve.simulation.replica import ReplicaProfile
from splitserve.simulation.sizing import Load
from splitserve.telemetry.metrics import wanted_workers

COSTS = StepCosts(step=0.05, stream_row=0.01, prompt_token=0.03)
REPLICA = ReplicaProfile(COSTS, 16384, EngineConfig(block_size=64), ExecutorTraits())
TARGETS = LatencyTargets(target_ttft_ms=20_000, target_itl_ms=155)
MEMBERS = list(SimulatedCluster([REPLICA], [REPLICA]).replicas)


def needs(rate, targets=TARGETS, members=MEMBERS):
    traffic = Traffic(rate, 2, 4, prompt_tokens=100, answers=1, answer_tokens=200)
    return Scaling(targets, lambda: 0).needs(traffic, members)


def test_the_mean_load_is_what_arithmetic_gives():
    """Ten streams fit the target, at 0.15 s a token."""
    assert needs(5)["prefill"].busy == pytest.approx(5 * 2)
    assert needs(5)["decode"].busy == pytest.approx(5 * 200 * 0.15 / 10)
    alone = needs(5, members=MEMBERS[1:])
    assert list(alone) == ["decode"]
    assert alone["decode"].busy == pytest.approx(10 + 15)


@given(st.floats(0, 1000), st.floats(1, 4), st.sampled_from([TARGETS, LatencyTargets()]))
def test_more_load_never_wants_fewer_workers(rate, factor, targets):
    for role, need in needs(rate, targets).items():
        assert (
            need.busy
            <= wanted_workers([need])
            <= wanted_workers([needs(rate * factor, targets)[role]])
        )


def test_a_tighter_target_wants_more_and_two_routers_want_what_one_would():
    tight = LatencyTargets(target_ttft_ms=2100, target_itl_ms=80)
    for role in ("prefill", "decode"):
        whole = wanted_workers([needs(10)[role]])
        assert wanted_workers([needs(10, tight)[role]]) > whole
        assert abs(wanted_workers([needs(5)[role]] * 2) - whole) <= 1


def test_the_gauge_rises_at_once_holds_still_under_noise_and_falls_late():
    now = 0
    offered = OfferedLoad(lambda: now)
    scaling = Scaling(TARGETS, lambda: now)
    source = random.Random(0)

    def run(rate, seconds):
        nonlocal now
        wanted = []
        for _ in range(seconds // 10):
            end = now + 10
            while (arrival := now + source.expovariate(rate)) < end:
                now = arrival
                offered.note_request(2, 100, answers=1, max_tokens=200)
            now = end
            wanted.append(wanted_workers([scaling.needs(offered.traffic(), MEMBERS)["prefill"]]))
        return wanted

    steady = run(2, 7200)[90:]
    assert sum(before != after for before, after in pairwise(steady)) <= 4
    assert run(3, 180)[-1] > steady[-1]
    assert run(8, 20)[-1] >= 2 * steady[-1]
    (*_, peak) = run(8, 900)
    quiet = run(0.1, 1800)
    assert min(quiet[:50]) >= peak - 1
    assert quiet[-1] == 1


@pytest.mark.full
def test_following_the_gauge_meets_the_targets_with_fewer_workers_than_the_peak_needs():
    """benchmarks/autoscaling.py runs a whole day."""
    day = Day(Load(rate=0.6, input_len=256, output_len=256), swing=4, seconds=2 * 3600)
    result = follow_the_gauge(REPLICA, (2, 2), day, TARGETS)
    assert result.share_on_target >= 0.95
    peak = Traffic(0.6, 256 * 0.03, (256 * 0.03) ** 2, 256, 1, 256)
    at_peak = Scaling(TARGETS, lambda: 0).needs(peak, MEMBERS).values()
    assert result.worker_hours < 2 * sum(wanted_workers([need]) for need in at_peak)
