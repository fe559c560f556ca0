"""`up --ray` on a Ray cluster whose nodes are two network namespaces, with no route out."""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile

import psutil
import pytest

from tests.support.client import random_prompt, wait_for
from tests.support.cluster import Cluster, Service, is_alive, run
from tests.support.hosts import ADDRESSES, ip, on_host, thread_on_host, two_hosts

pytestmark = pytest.mark.full

HEAD = f"{ADDRESSES[0]}:6379"
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
NODE_FLAGS = ["--block", "--num-cpus=1", "--num-gpus=0", "--object-store-memory=80000000"]
RAY_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "a-token-for-this-test",
    # Ray otherwise takes half a minute to miss a node.
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "3000",
    "RAY_health_check_failure_threshold": "3",
}
LEFT_ON_RAY = f"""
import json, ray
ray.init("{HEAD}", logging_level="ERROR")
groups = [group["state"] for group in ray.util.placement_group_table().values()]
print(json.dumps([sorted(set(groups)), ray.available_resources().get("CPU")]))
"""
FLAGS = ["--dtype=float32", "--kv-cache-tokens=2048", "--prefill=none", f"--ray={HEAD}"]


class RayNodes(contextlib.ExitStack):
    def __init__(self, hosts, folder):
        super().__init__()
        self._hosts = hosts
        self._folder = folder
        # Ray's sockets need a short path.
        self._temporary = self.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))

    def start(self, index):
        role = [f"--address={HEAD}"]
        if index == 0:
            role = ["--head", "--include-dashboard=false", f"--temp-dir={self._temporary}"]
        arguments = ["start", *role, *NODE_FLAGS, f"--node-ip-address={ADDRESSES[index]}"]
        command = on_host(self._hosts[index]) + RAY
        node = Service(self._folder, *arguments, command=command)
        self.callback(kill_node, node)
        node.expect("Ray runtime started")
        return node


def kill_node(node):
    family = node.family() if node.is_running else []
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    node.process.wait()
    wait_for(lambda: not any(map(is_alive, family)))


def test_a_worker_spans_two_nodes_comes_back_and_leaves_nothing(checkpoints, tmp_path, monkeypatch):
    model = checkpoints["v3"]
    for name, value in RAY_VARIABLES.items():
        monkeypatch.setenv(name, value)
    with two_hosts() as hosts, RayNodes(hosts, tmp_path) as ray, thread_on_host(hosts[0]):
        # Ray finds a node's address by its default route.
        for host in hosts:
            ip(f"-n {host} route add default dev wire")
        nodes = [ray.start(0), ray.start(1)]
        refusal = run("up", model, *FLAGS, "--devices=0,1", "--decode=tp=2").stderr
        assert "has room for 0 of 2 ranks" in refusal
        assert "Traceback" not in refusal

        def check_that_it_spans_both():
            (worker,) = cluster.workers("decode")
            for node in nodes:
                assert len({process.pid for process in node.family()} & set(worker["pids"])) == 1
            cluster.matches(random_prompt(100, worker["id"]))
            return worker

        with Cluster(tmp_path, model, *FLAGS, "--decode=tp=2", faults=False) as cluster:
            first = check_that_it_spans_both()
            kill_node(nodes[1])
            cluster.expect("Restarting it")
            nodes[1] = ray.start(1)
            wait_for(
                lambda: [each["id"] != first["id"] for each in cluster.workers("decode")] == [True],
                120,
            )
            ranks = list(map(psutil.Process, check_that_it_spans_both()["pids"]))
            cluster.expect("request=.* event=first_token")
        wait_for(lambda: not any(map(is_alive, ranks)))
        assert "Traceback" not in cluster.output
        left = json.loads(subprocess.check_output([sys.executable, "-c", LEFT_ON_RAY], timeout=60))
        assert left == [["REMOVED"], 2]


def test_a_cluster_that_cannot_be_reached_ends_in_one_message():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        result = run("up", f"--ray={address}", "--port=0", "--grpc-port=0")
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"Error: No Ray cluster answers at {address}")
