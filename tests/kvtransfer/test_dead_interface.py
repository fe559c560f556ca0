"""UCX between two hosts that have a second network, which drops every packet.

Each host runs this file as a program.
"""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from splitserve.kvtransfer import nixl_transport
from splitserve.kvtransfer.nixl_agent import NixlBackend
from splitserve.kvtransfer.nixl_transport import NixlTransport
from tests.support.hosts import add_wire, ip, on_host, two_hosts

pytestmark = pytest.mark.full

SIZE = 1 << 20
DEAD_ADDRESSES = ["10.214.0.1", "10.214.0.2"]
NOBODYS_MAC = "02:00:00:00:00:01"
# UCX prefers an interface that has larger packets.
JUMBO_MTU = 9000
# The kernel would go on trying to connect for two minutes.
PATIENCE_SECONDS = 20


def lend():
    pool = torch.ones(SIZE, dtype=torch.uint8)
    lenders = [
        NixlTransport(f"lender-{name}", pool, NixlBackend("ucx", name)) for name in (None, "wire")
    ]
    print(pickle.dumps([lender.peer for lender in lenders]).hex(), flush=True)
    sys.stdin.read()


def read(peers):
    pool = torch.zeros(SIZE, dtype=torch.uint8)
    for peer, name, seconds in zip(peers, (None, "wire"), (0.5, PATIENCE_SECONDS), strict=True):
        nixl_transport._FIRST_BYTE_SECONDS = seconds
        reader = NixlTransport(f"reader-{name}", pool, NixlBackend("ucx", name))
        failure = reader.read(peer, np.array([[0, 0, SIZE]])).exception(PATIENCE_SECONDS)
        print(failure, int(pool.sum()), flush=True)


def test_a_first_read_over_a_dead_interface_fails_in_time_and_naming_a_device_cures_it():
    program = [sys.executable, "-m", "tests.kvtransfer.test_dead_interface"]
    options = {"env": os.environ | {"UCX_TLS": "tcp"}, "stdout": subprocess.PIPE, "text": True}
    with two_hosts() as names:
        add_wire(names, "dead", DEAD_ADDRESSES, JUMBO_MTU)
        for name, other in zip(names, reversed(DEAD_ADDRESSES), strict=True):
            ip(f"-n {name} neighbour replace {other} lladdr {NOBODYS_MAC} dev dead nud permanent")
        lending = [*on_host(names[0]), *program]
        with subprocess.Popen(lending, stdin=subprocess.PIPE, **options) as lender:
            peers = lender.stdout.readline()
            reader = subprocess.run([*on_host(names[1]), *program, peers], timeout=90, **options)
    assert reader.stdout.splitlines() == [
        "reading from lender-None failed: it has not answered for 0.5 s 0",
        f"None {SIZE}",
    ]


if __name__ == "__main__":
    if sys.argv[1:]:
        read(pickle.loads(bytes.fromhex(sys.argv[1])))
    else:
        lend()
