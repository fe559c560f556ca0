"""Addresses and listening sockets."""

import contextlib
import errno
import ipaddress
import resource
import socket

from splitserve.errors import UserError

_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_BACKLOG = 2048
# Any port would do for looking up a route. This is the discard service's.
_PROBE_PORT = 9


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_wildcard(host: str) -> bool:
    return host in _LOOPBACK_OF_WILDCARD


def local_name(host: str) -> str:
    """The host by which a local process reaches a server that listens on `host`."""
    return _LOOPBACK_OF_WILDCARD.get(host, host)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def address_facing(host: str) -> str:
    """This host's address on the route to another. It raises OSError if there is no route."""
    candidates = socket.getaddrinfo(host, _PROBE_PORT, type=socket.SOCK_DGRAM)
    # The lowest address family is taken, which prefers IPv4.
    family, socket_type, _, _, target = min(candidates, key=lambda candidate: candidate[0])
    with socket.socket(family, socket_type) as probe:
        # Connecting a datagram socket chooses a route, and sends nothing.
        probe.connect(target)
        return str(probe.getsockname()[0])


def allow_many_connections() -> None:
    """Raises the limit on open files as far as it goes, because the usual 1,024 are too few."""
    with contextlib.suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def listen(host: str, port: int, flag: str) -> socket.socket:
    """Opens a listening socket. Its errors name `flag` as the way to choose another port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise UserError(
                f"Port {port} on {host} is already in use. Stop what holds it, or choose another "
                f"with {flag} (0 picks a free one)."
            ) from None
        raise UserError(
            f"Cannot listen on {join_address(host, port)}: {error}. Check --host and {flag}."
        ) from None


def listen_within(host: str, ports: range | None) -> socket.socket:
    """Listens on the first free port of `--port-range`, or on any if there is no range."""
    if not ports:
        return listen(host, 0, "--host")
    for port in ports:
        with contextlib.suppress(UserError):
            return listen(host, port, "--port-range")
    raise UserError(
        f"No port from {ports[0]} to {ports[-1]} is free on {host}. Widen --port-range."
    )
