"""Two hosts, as two network namespaces that are joined only to each other."""

import contextlib
import ctypes
import os
import subprocess
from pathlib import Path

import pytest

ADDRESSES = ["10.213.0.1", "10.213.0.2"]


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)


def add_wire(names, wire, addresses, mtu=1500):
    ip(f"-n {names[0]} link add {wire} type veth peer {wire} netns {names[1]}")
    for name, address in zip(names, addresses, strict=True):
        ip(f"-n {name} address add {address}/24 dev {wire}")
        ip(f"-n {name} link set {wire} mtu {mtu} up")


@contextlib.contextmanager
def two_hosts():
    """Gives the namespaces' names. Each has an interface `wire`, with one of ADDRESSES."""
    names = [f"splitserve-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
                ip(f"-n {name} link set lo up")
            add_wire(names, "wire", ADDRESSES)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"needs root and iproute2 to make network namespaces: {error}")
        yield names


def on_host(name):
    """The command prefix that runs a program on a host."""
    return ["ip", "netns", "exec", name]


@contextlib.contextmanager
def thread_on_host(name):
    """During a `with` block, this thread's new sockets and child processes are on a host."""
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as home, Path(f"/run/netns/{name}").open() as away:
        assert libc.setns(away.fileno(), 0) == 0
        try:
            yield
        finally:
            assert libc.setns(home.fileno(), 0) == 0
