"""Chooses the address at which routers and other workers reach a worker."""

import contextlib
import socket
from collections.abc import Iterator

import psutil

from splitserve.config import WorkerConfig
from splitserve.rpc.network import address_facing, is_loopback, is_wildcard


def advertised_host(config: WorkerConfig, rank_address: str | None) -> str:
    """`rank_address` is how the worker's other ranks reach this one, if it has any.

    An address is preferred to the host's name, which only this host may be able to resolve.
    """
    if config.advertise_host:
        return config.advertise_host
    if not is_wildcard(config.host):
        return config.host
    if rank_address and not is_loopback(rank_address):
        return rank_address
    if config.security.ssl_certfile:
        # Callers check the certificate against what is advertised, and certificates name hosts.
        return socket.gethostname()
    outward = (address for address in _candidates(config.routers) if not is_loopback(address))
    return next(outward, "127.0.0.1")


def _candidates(routers: tuple[str, ...]) -> Iterator[str]:
    for router in routers:
        # A router's name may not resolve until the router has started.
        with contextlib.suppress(OSError, UnicodeError):
            yield address_facing(router.rpartition(":")[0].strip("[]"))
    yield from interface_addresses()


def interface_addresses() -> list[str]:
    """The IPv4 address of each interface that is up, in the kernel's order."""
    states = psutil.net_if_stats()
    return [
        each.address
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and name in states and states[name].isup
    ]
