"""A worker whose ranks are on two hosts, which here are two network namespaces."""

import contextlib
import json
import os
import re
import subprocess
import sys

import psutil
import pytest

from tests.support.checkpoints import TOLERANCE
from tests.support.cluster import COMMAND, Client, Service, random_prompt

ADDRESSES = ["10.213.0.1", "10.213.0.2"]


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """For each host, the command prefix that runs a program on it."""
    names = [f"splitserve-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            ip(
                "-n",
                names[0],
                "link",
                "add",
                "wire",
                "type",
                "veth",
                "peer",
                "wire",
                "netns",
                names[1],
            )
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"needs root and iproute2 to make network namespaces: {error}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield [["ip", "netns", "exec", name] for name in names]


def test_a_worker_spans_two_hosts_under_torchrun(hosts, checkpoints, tmp_path):
    model, router = checkpoints["v3"], f"--router={ADDRESSES[0]}:50051"
    flags = [
        model,
        router,
        "--host=0.0.0.0",
        "--dtype=float32",
        "--kv-cache-tokens=2048",
        "--threads=1",
    ]
    with contextlib.ExitStack() as stack:

        def start(host, *arguments, command=COMMAND):
            # Without shared memory, as between real hosts.
            service = Service(
                tmp_path, *arguments, command=hosts[host] + command, env={"UCX_TLS": "tcp"}
            )
            return stack.enter_context(service)

        def torchrun(node):
            placing = (
                f"--nnodes=2 --node-rank={node} --master-addr={ADDRESSES[0]} --master-port=29500"
            )
            return [
                sys.executable,
                "-m",
                "torch.distributed.run",
                *placing.split(),
                "-m",
                "splitserve",
            ]

        services = [
            start(0, "router", "--host=0.0.0.0"),
            start(0, "gateway", router),
            start(1, "prefill", *flags, f"--advertise-host={ADDRESSES[1]}"),
            *(start(n, "decode", *flags, "--layout=tp=2", command=torchrun(n)) for n in range(2)),
        ]
        assert all(service.address for service in services)

        prompt = random_prompt(150, "two hosts")
        body = {
            "prompt": prompt,
            "max_tokens": 6,
            "logprobs": 1,
            "return_token_ids": True,
            "seed": 0,
        }
        curl = [
            "curl",
            "-sS",
            "--noproxy",
            "*",
            "127.0.0.1:8000/v1/completions",
            "-d",
            json.dumps(body),
        ]
        reply = json.loads(subprocess.check_output(hosts[0] + curl, timeout=60))
        assert (reply["splitserve"]["transferred_tokens"], reply["splitserve"]["transport"]) == (
            149,
            "ucx/tcp",
        )
        assert Client("", model).logprob_error(prompt, reply) <= TOLERANCE

        (far_rank,) = psutil.Process(services[-1].process.pid).children()
        far_rank.kill()
        assert services[-2].process.wait(10) != 0
        assert re.search(rf"rank 1 \(pid {far_rank.pid} on .*\) died", services[-2].output)
