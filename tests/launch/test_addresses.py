"""The address that a worker advertises, and the ports that it listens on."""

import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

from splitserve.config import WorkerConfig
from splitserve.errors import UserError
from splitserve.rpc.network import listen_within
from splitserve.worker import address
from splitserve.worker.address import advertised_host

ROUTES = {"far": "10.0.0.5", "near": "127.0.0.1", "fd00::1": "fd00::5"}


@pytest.fixture(autouse=True)
def made_up_network(monkeypatch):
    def address_facing(host):
        if host not in ROUTES:
            raise socket.gaierror
        return ROUTES[host]

    monkeypatch.setattr(address, "address_facing", address_facing)
    monkeypatch.setattr(address, "interface_addresses", lambda: ["127.0.0.1", "192.168.0.5"])


@pytest.mark.parametrize(
    ("routers", "expected"),
    [
        (["far:1"], "10.0.0.5"),
        (["[fd00::1]:1"], "fd00::5"),
        (["not-yet-started:1", "far:1"], "10.0.0.5"),
        (["not-yet-started:1"], "192.168.0.5"),
        (["near:1"], "192.168.0.5"),
    ],
)
def test_a_worker_on_all_interfaces_advertises_one_that_other_hosts_reach(routers, expected):
    assert advertised_host(WorkerConfig(host="0.0.0.0", routers=routers), "127.0.0.1") == expected


def test_flags_other_ranks_and_certificates_come_before_the_route():
    assert advertised_host(WorkerConfig(host="0.0.0.0", advertise_host="b"), "10.1.0.1") == "b"
    assert advertised_host(WorkerConfig(host="10.2.0.1"), None) == "10.2.0.1"
    assert advertised_host(WorkerConfig(host="0.0.0.0"), "10.1.0.1") == "10.1.0.1"
    with_tls = WorkerConfig(host="0.0.0.0", security=SimpleNamespace(ssl_certfile=Path("cert")))
    assert advertised_host(with_tls, None) == socket.gethostname()


@pytest.mark.parametrize("text", ["5000", "9-8", "0-5", "1-65536", "a-b", "1-2-3"])
def test_a_bad_port_range_is_refused(text):
    with pytest.raises(UserError, match="--port-range"):
        WorkerConfig(port_range=text)


def test_a_range_with_no_free_port_is_named():
    with listen_within("127.0.0.1", None) as holder:
        port = holder.getsockname()[1]
        with pytest.raises(UserError, match="Widen --port-range"):
            listen_within("127.0.0.1", range(port, port + 1))
