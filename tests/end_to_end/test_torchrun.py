"""A worker whose ranks are on two hosts, which here are two network namespaces."""

import contextlib
import json
import re
import subprocess
import sys

import psutil
import pytest

from tests.support.client import random_prompt
from tests.support.cluster import COMMAND, RealModelClient, Service
from tests.support.hosts import ADDRESSES, on_host, two_hosts

pytestmark = pytest.mark.full

ROUTER_FLAG = f"--router={ADDRESSES[0]}:50051"
WORKER_FLAGS = [
    ROUTER_FLAG,
    "--host=0.0.0.0",
    "--dtype=float32",
    "--kv-cache-tokens=2048",
    "--threads=1",
    "--port-range=51001-51009",
]


@pytest.fixture
def hosts():
    """For each host, the command prefix that runs a program on it."""
    with two_hosts() as names:
        yield [on_host(name) for name in names]


def node_flags(node):
    """On Debian and Ubuntu, the master's own name resolves to this loopback address."""
    master = ADDRESSES[0] if node else "127.0.1.1"
    return f"--nnodes=2 --node-rank={node} --master-addr={master} --master-port=29500".split()


def torchrun(node):
    return [sys.executable, "-m", "torch.distributed.run", *node_flags(node), "-m", "splitserve"]


def complete_on(host, prompt):
    """The gateway can be reached only from inside its namespace, so curl asks it."""
    body = {"prompt": prompt, "max_tokens": 6, "logprobs": 1, "return_token_ids": True, "seed": 0}
    curl = ["curl", "-sS", "--noproxy", "*", "127.0.0.1:8000/v1/completions"]
    return json.loads(subprocess.check_output([*host, *curl, "-d", json.dumps(body)], timeout=60))


def listening_ports(host, pid):
    lines = subprocess.check_output([*host, "ss", "-Hltnp"], text=True).splitlines()
    return {int(line.split()[3].rpartition(":")[2]) for line in lines if f"pid={pid}," in line}


def test_ranks_meet_before_they_look_for_the_model(hosts, checkpoints, tmp_path):
    """Only a rank that has met the other can know at once that it has failed."""
    with contextlib.ExitStack() as stack:
        ranks = []
        for node, model in enumerate([checkpoints["v3"], tmp_path / "missing"]):
            arguments = ["decode", model, *WORKER_FLAGS, "--layout=tp=2"]
            command = hosts[node] + torchrun(node)
            ranks.append(stack.enter_context(Service(tmp_path, *arguments, command=command)))
        assert ranks[0].process.wait(120) != 0
    assert re.search(r"rank 1 \(pid \d+ on .*\) died", ranks[0].output)
    assert "neither a folder" in ranks[1].output


@pytest.mark.parametrize("has_torchrun", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_worker_spans_two_hosts(hosts, checkpoints, tmp_path, has_torchrun):
    model = checkpoints["v3"]
    with contextlib.ExitStack() as stack:

        def start(node, *arguments, command=COMMAND):
            # UCX may not use shared memory, which real hosts would not have between them.
            env = {"UCX_TLS": "tcp"}
            service = Service(tmp_path, *arguments, command=hosts[node] + command, env=env)
            return stack.enter_context(service)

        def start_decode(node):
            arguments = ["decode", model, *WORKER_FLAGS, "--layout=tp=2"]
            if has_torchrun:
                return start(node, *arguments, command=torchrun(node))
            return start(node, *arguments, *node_flags(node))

        router = start(0, "router", "--host=0.0.0.0")
        gateway = start(0, "gateway", ROUTER_FLAG)
        prefill = start(1, "prefill", model, *WORKER_FLAGS, "--grpc-port=51000")
        near_decode, far_decode = map(start_decode, range(2))
        for service in (router, gateway, prefill, near_decode, far_decode):
            service.expect("Ready at")

        prompt = random_prompt(150, "two hosts")
        reply = complete_on(hosts[0], prompt)
        assert reply["splitserve"]["transferred_tokens"] == 149
        assert reply["splitserve"]["transport"] == "ucx/tcp"
        RealModelClient("", model).check_logprobs(prompt, reply)

        ports = listening_ports(hosts[1], prefill.process.pid)
        assert len(ports) > 1
        assert ports <= set(range(51000, 51010))

        (far_rank,) = psutil.Process(far_decode.process.pid).children()
        far_rank.kill()
        assert near_decode.process.wait(10) != 0
        assert re.search(rf"rank 1 \(pid {far_rank.pid} on .*\) died", near_decode.output)
