"""When a rank dies or hangs, its worker stops and says which rank and why."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.client import random_prompt, wait_for
from tests.support.cluster import Cluster, is_alive

pytestmark = pytest.mark.full

PROMPT = random_prompt(60, "ranks")


@pytest.fixture(scope="module")
def doomed(checkpoints, tmp_path_factory):
    """A cluster with three workers. A test that ends one picks a layout that no other ends."""
    workers = ["--prefill=tp=2", "--prefill=dp=2", "--decode=pp=2"]
    flags = [
        "--dtype=float32",
        "--kv-cache-tokens=2048",
        "--rank-timeout=3",
        "--max-num-batched-tokens=64",
    ]
    with Cluster(tmp_path_factory.mktemp("doomed"), checkpoints["v3"], *workers, *flags) as cluster:
        yield cluster


def ranks_of(cluster, layout):
    """The processes of the worker with this layout, once it is ready, as it may be restarting."""

    def ready_workers():
        workers = cluster.status()["workers"]
        return [one for one in workers if (one["layout"], one["state"]) == (layout, "ready")]

    (worker,) = wait_for(ready_workers, 120)
    return [psutil.Process(pid) for pid in worker["pids"]]


def test_several_ranks_listen_on_loopback_only_and_sleep_when_idle(doomed):
    replicas = ranks_of(doomed, "dp=2")
    doomed.matches(PROMPT)
    listening = [
        connection.laddr.ip.removeprefix("::ffff:")
        for process in doomed.family()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert set(listening) == {"127.0.0.1"}
    doomed.wait_until_clean()
    assert all(rank.cpu_percent(1) < 5 for rank in replicas)


@pytest.mark.parametrize(
    ("layout", "rank", "stop", "cause"),
    [("tp=2", 1, signal.SIGKILL, "(SIGKILL|died)"), ("dp=2", 0, signal.SIGSTOP, "frozen")],
    ids=["killed", "frozen"],
)
def test_a_lost_rank_takes_its_worker_down_within_10_s(doomed, layout, rank, stop, cause):
    ranks = ranks_of(doomed, layout)
    os.kill(ranks[rank].pid, stop)
    wait_for(lambda: not any(map(is_alive, ranks)), 10)
    doomed.expect(rf"rank {rank} \(pid {ranks[rank].pid}.*{cause}")
    doomed.matches(random_prompt(60, layout))


def test_a_rank_that_hangs_in_a_step_is_named_and_its_request_is_served_after_a_restart(doomed):
    ranks = ranks_of(doomed, "pp=2")
    with doomed.fault("hang-rank-1"), ThreadPoolExecutor() as threads:
        answer = threads.submit(doomed.matches, PROMPT)
        wait_for(lambda: not any(map(is_alive, ranks)), 10)
        doomed.end_fault("hang-rank-1")
        # The only decode worker is gone, so the answer comes once `up` has restarted it.
        assert answer.result()["splitserve"]["failovers"] == 1
    doomed.expect(rf"rank 1 \(pid {ranks[1].pid}.*has hung for 3 s in one layer.*Restarting it")
    assert "Traceback" not in doomed.output
