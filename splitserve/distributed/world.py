"""Brings a worker's ranks together: the process group, and plain links for control messages."""

import contextlib
import os
import secrets
import socket
from datetime import timedelta
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from splitserve.distributed.collectives import COLLECTIVE_TIME, PeerLostError
from splitserve.distributed.environment import STORE_SOCKET_VARIABLE
from splitserve.errors import UserError
from splitserve.layout import RankCoords
from splitserve.rpc.network import listen

Value = TypeVar("Value")

JOIN_TIME = timedelta(minutes=5)


class World:
    """With one rank there is nobody to meet, and torch.distributed is left alone."""

    def __init__(self, coords: RankCoords, gpu: int | None) -> None:
        self.coords = coords
        self.address: str | None = None  # at which the other ranks reach this one
        if coords.layout.ranks == 1:
            return
        try:
            self.address = _own_address(os.environ["MASTER_ADDR"])
            os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface_of(self.address))
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            self.store: Any = dist.PrefixStore(f"splitserve/{attempt}", self._open_store())
            self._wait_for_all()
            if gpu is not None:
                torch.cuda.set_device(gpu)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", os.environ["GLOO_SOCKET_IFNAME"])
            dist.init_process_group(
                "gloo" if gpu is None else "cpu:gloo,cuda:nccl",  # RCCL goes by that name too
                store=self.store,
                rank=coords.rank,
                world_size=coords.layout.ranks,
                timeout=COLLECTIVE_TIME,
            )
        except (RuntimeError, OSError, KeyError) as error:
            reason = str(error).partition("\n")[0]
            raise UserError(
                f"Rank {coords.rank} could not meet the other ranks: {reason}. Check that all were "
                "started, and that they reach each other and torchrun's --master-addr."
            ) from None

    def _open_store(self) -> Any:
        rank, ranks = self.coords.rank, self.coords.layout.ranks
        if STORE_SOCKET_VARIABLE not in os.environ:
            return next(dist.rendezvous("env://", rank, ranks, timeout=JOIN_TIME))[0]
        # Given a socket, the store stays on loopback; by itself it listens everywhere.
        return dist.TCPStore(
            os.environ["MASTER_ADDR"],
            int(os.environ["MASTER_PORT"]),
            ranks,
            is_master=rank == 0,
            wait_for_workers=False,
            timeout=JOIN_TIME,
            master_listen_fd=int(os.environ[STORE_SOCKET_VARIABLE]) if rank == 0 else None,
        )

    def _wait_for_all(self) -> None:
        keys = [f"present/{rank}" for rank in range(self.coords.layout.ranks)]
        self.store.set(keys[self.coords.rank], "")
        try:
            self.store.wait(keys, JOIN_TIME)
        except dist.DistStoreError:
            absent = [str(rank) for rank, key in enumerate(keys) if not self.store.check([key])]
            raise RuntimeError(f"rank {', '.join(absent)} did not come in {JOIN_TIME}") from None

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.coords.layout.ranks
        if len(values) > 1:
            try:
                dist.all_gather_object(values, value)
            except RuntimeError as error:
                raise PeerLostError(f"start-up failed: {error}") from None
        return values

    def link(self, purpose: str, members: list[int]) -> dict[int, Connection]:
        """Links the first member to each of the others. Returns this rank's links, by peer."""
        hub, key = members[0], f"link/{purpose}/{members[0]}"
        if self.address is None or len(members) == 1:
            return {}
        if self.coords.rank != hub:
            host, port, secret = self.store.get(key).split(b" ")
            link = _as_link(socket.create_connection((host.decode(), int(port))))
            answer_challenge(link, secret)
            link.send(self.coords.rank)
            return {hub: link}
        links: dict[int, Connection] = {}
        with listen(self.address, 0, "--host") as listener:
            secret = secrets.token_hex(16).encode()  # messages are pickles, so strangers stay out
            self.store.set(key, f"{self.address} {listener.getsockname()[1]} {secret.decode()}")
            while len(links) < len(members) - 1:
                link = _as_link(listener.accept()[0])
                with contextlib.suppress(AuthenticationError, EOFError, OSError):
                    deliver_challenge(link, secret)
                    links[link.recv()] = link
        return dict(sorted(links.items()))


def _as_link(connection: socket.socket) -> Connection:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(connection.detach())


def _own_address(master: str) -> str:
    """The address that faces the master. A host's own name often resolves to loopback."""
    found = sorted(socket.getaddrinfo(master, 9, type=socket.SOCK_DGRAM), key=lambda a: a[0])
    family, kind, _, _, target = found[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # chooses a route, and sends nothing
        return str(probe.getsockname()[0])


def _interface_of(address: str) -> str:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(a.address == address for a in own)), "lo")
