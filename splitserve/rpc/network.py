"""Addresses and listening sockets."""

import contextlib
import errno
import ipaddress
import resource
import socket

from splitserve.errors import UserError

_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_wildcard(host: str) -> bool:
    return host in _WILDCARDS


def local_name(host: str) -> str:
    """How a process on this machine reaches a server that listens on `host`."""
    return _WILDCARDS.get(host, host)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def allow_many_connections() -> None:
    with contextlib.suppress(ValueError, OSError):  # the usual 1,024 open files are too few
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def listen(host: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise UserError(
                f"Port {port} on {host} is already in use. Stop what holds it, or choose another "
                f"with {flag} (0 picks a free one)."
            ) from None
        raise UserError(
            f"Cannot listen on {join_address(host, port)}: {error}. Check --host and {flag}."
        ) from None
