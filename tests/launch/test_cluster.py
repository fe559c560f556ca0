"""Starting and stopping a real cluster with `splitserve up`."""

import ipaddress
import signal
import time

import psutil
import pytest

from tests.support.cluster import Cluster, Service, is_alive, random_prompt, wait_for

pytestmark = pytest.mark.full


def test_everything_listens_on_loopback_only(cluster):
    cluster.matches(random_prompt(50, "connects"))
    hosts = [
        ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
        for process in cluster.family()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    # The gateway serves HTTP, the router and both workers serve gRPC, and both workers serve UCX.
    assert len(hosts) >= 6
    assert all(host.is_loopback for host in hosts)


def test_an_idle_cluster_uses_under_five_percent_of_a_core(cluster):
    def cpu_seconds():
        cpu_times = [process.cpu_times() for process in cluster.family()]
        return sum(times.user + times.system for times in cpu_times)

    cluster.matches(random_prompt(50, "wakes"))
    cluster.wait_until_clean()
    idle_seconds = 3
    before = cpu_seconds()
    time.sleep(idle_seconds)
    assert cpu_seconds() - before < 0.05 * idle_seconds


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda stop: stop.name)
def test_stopping_the_launcher_leaves_no_process_even_a_frozen_one(checkpoints, tmp_path, stop):
    flags = ["--dtype=float32", "--prefill=none", "--kernels=reference"]
    with Cluster(tmp_path, checkpoints["v2"], *flags, faults=False) as cluster:
        reply = cluster.matches(random_prompt(50, "alone"))
        assert reply["splitserve"]["prefill_worker"] is None

        processes = cluster.family()
        processes[-1].suspend()
        cluster.process.send_signal(stop)
        assert cluster.process.wait(30) == (0 if stop == signal.SIGINT else -stop)
        wait_for(lambda: not any(map(is_alive, processes)), 5)
        assert "Traceback" not in cluster.output


def test_stopping_during_start_up_leaves_no_process(checkpoints, tmp_path):
    with Service(tmp_path, "up", checkpoints["v2"], "--port=0", "--grpc-port=0") as up:
        # These are the launcher, the router, the gateway and two workers.
        wait_for(lambda: len(up.family()) == 5)
        processes = up.family()
        up.process.send_signal(signal.SIGINT)
        up.process.wait(30)
        assert not any(map(is_alive, processes))
        assert up.output == ""
