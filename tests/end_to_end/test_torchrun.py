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
]


@pytest.fixture
def hosts():
    """For each host, the command prefix that runs a program on it."""
    with two_hosts() as names:
        yield [on_host(name) for name in names]


def torchrun(node):
    rendezvous = f"--nnodes=2 --node-rank={node} --master-addr={ADDRESSES[0]} --master-port=29500"
    return [sys.executable, "-m", "torch.distributed.run", *rendezvous.split(), "-m", "splitserve"]


def complete_on(host, prompt):
    """The gateway can be reached only from inside its namespace, so curl asks it."""
    body = {"prompt": prompt, "max_tokens": 6, "logprobs": 1, "return_token_ids": True, "seed": 0}
    curl = ["curl", "-sS", "--noproxy", "*", "127.0.0.1:8000/v1/completions"]
    return json.loads(subprocess.check_output([*host, *curl, "-d", json.dumps(body)], timeout=60))


def test_a_worker_spans_two_hosts_under_torchrun(hosts, checkpoints, tmp_path):
    model = checkpoints["v3"]
    with contextlib.ExitStack() as stack:

        def start(node, *arguments, command=COMMAND):
            # UCX may not use shared memory, which real hosts would not have between them.
            env = {"UCX_TLS": "tcp"}
            service = Service(tmp_path, *arguments, command=hosts[node] + command, env=env)
            return stack.enter_context(service)

        router = start(0, "router", "--host=0.0.0.0")
        gateway = start(0, "gateway", ROUTER_FLAG)
        prefill = start(1, "prefill", model, *WORKER_FLAGS, f"--advertise-host={ADDRESSES[1]}")
        decode_arguments = ["decode", model, *WORKER_FLAGS, "--layout=tp=2"]
        near_decode = start(0, *decode_arguments, command=torchrun(0))
        far_decode = start(1, *decode_arguments, command=torchrun(1))
        for service in (router, gateway, prefill, near_decode, far_decode):
            service.expect("Ready at")

        prompt = random_prompt(150, "two hosts")
        reply = complete_on(hosts[0], prompt)
        assert reply["splitserve"]["transferred_tokens"] == 149
        assert reply["splitserve"]["transport"] == "ucx/tcp"
        RealModelClient("", model).check_logprobs(prompt, reply)

        (far_rank,) = psutil.Process(far_decode.process.pid).children()
        far_rank.kill()
        assert near_decode.process.wait(10) != 0
        assert re.search(rf"rank 1 \(pid {far_rank.pid} on .*\) died", near_decode.output)
