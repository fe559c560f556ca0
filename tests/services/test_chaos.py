"""Seeded requests under random kills, freezes, restarts, cancels and damaged blocks."""

import logging
import os
from dataclasses import replace
from itertools import product

import pytest

from splitserve.config import TierConfig, Timeouts
from tests.support.chaos.faults import FAULTS
from tests.support.chaos.run import EFFECTS, ROLES, run_chaos
from tests.support.harness import Harness

# The limits on a peer's silence keep their usual values, so a busy machine is no further fault.
TIMEOUTS = replace(Timeouts(), reconnect=0.1, drain_notice=0.3, router_retry_interval=0.1)
LONG_RUN_REQUESTS = int(os.environ.get("CHAOS_REQUESTS", "100000"))
SEED = int(os.environ.get("CHAOS_SEED", "0"))


def run_on_a_new_cluster(monkeypatch, folder, requests, round_size):
    # pytest would keep every log record until the test ends.
    monkeypatch.setattr(logging.getLogger("splitserve"), "propagate", False)
    # The caches are small, so that blocks are soon evicted and reused.
    with Harness(
        routers=2, timeouts=TIMEOUTS, kv_cache_tokens=6144, max_num_batched_tokens=1024
    ) as harness:
        both = TierConfig(host_cache=96 << 10, disk_cache=folder, disk_cache_size=1 << 20)
        # A worker with no disk tier must pull what the others read from theirs.
        workers = harness.add_workers("prefill", "decode", "decode", tiers=both)
        workers += harness.add_workers("prefill", "decode", tiers=TierConfig(host_cache=96 << 10))
        harness.shared.step_seconds = 0.05
        harness.shared.read_seconds = 0.01
        return run_chaos(harness, workers, requests=requests, round_size=round_size, seed=SEED)


@pytest.mark.parametrize(
    ("requests", "round_size"),
    [
        (600, 120),
        pytest.param(LONG_RUN_REQUESTS, 1000, marks=[pytest.mark.slow, pytest.mark.timeout(0)]),
    ],
    ids=["short", "long"],
)
def test_no_request_is_lost_or_wrong(monkeypatch, tmp_path, requests, round_size):
    report = run_on_a_new_cluster(monkeypatch, tmp_path, requests, round_size)
    print(f"\nSeed {SEED}: {report}")
    assert not report.lost
    assert not report.wrong
    assert report.sent >= requests
    assert report.finished + report.effects["cancelled by the client"] == report.sent
    assert all(report.caught[role, fault.__name__] for role, fault in product(ROLES, FAULTS))
    assert all(report.effects[name] for name in EFFECTS)
