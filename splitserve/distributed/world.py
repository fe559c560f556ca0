"""Brings a worker's ranks together: the process group, and plain links for control messages.

Each rank makes one `World` as it starts. The ranks meet at a key-value store on rank 0's host, wait
until all have come, and form the process group. During start-up they `gather` values to compare
them, and `link` the ranks that will send each other commands.
"""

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
from splitserve.rpc.network import address_facing, is_loopback, listen_within

Value = TypeVar("Value")

JOIN_TIME = timedelta(minutes=5)


class World:
    """With one rank there is nobody to meet, and torch.distributed is left alone."""

    def __init__(self, coords: RankCoords, gpu: int | None, ports: range | None = None) -> None:
        self.coords = coords
        self._ports = ports
        # The other ranks reach this one at this address.
        self.address: str | None = None
        if coords.layout.ranks == 1:
            return
        try:
            facing_master = address_facing(os.environ["MASTER_ADDR"])
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            self.store: Any = dist.PrefixStore(f"splitserve/{attempt}", self._open_store())
            self.address = _outward_address(facing_master, self._wait_for_all(facing_master))
            os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface_of(self.address))
            self._init_process_group(gpu)
        except (RuntimeError, OSError, KeyError) as error:
            reason = str(error).partition("\n")[0]
            raise UserError(
                f"Rank {coords.rank} could not meet the other ranks: {reason}. Check that all were "
                "started, and that they reach each other and --master-addr."
            ) from None

    def _open_store(self) -> Any:
        rank = self.coords.rank
        ranks = self.coords.layout.ranks
        if STORE_SOCKET_VARIABLE not in os.environ:
            store, _, _ = next(dist.rendezvous("env://", rank, ranks, timeout=JOIN_TIME))
            return store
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

    def _wait_for_all(self, address: str) -> list[str]:
        """Returns the address that each rank has given."""
        keys = [f"present/{rank}" for rank in range(self.coords.layout.ranks)]
        self.store.set(keys[self.coords.rank], address)
        try:
            self.store.wait(keys, JOIN_TIME)
        except dist.DistStoreError:
            absent = [str(rank) for rank, key in enumerate(keys) if not self.store.check([key])]
            raise RuntimeError(f"rank {', '.join(absent)} did not come in {JOIN_TIME}") from None
        return [self.store.get(key).decode() for key in keys]

    def _init_process_group(self, gpu: int | None) -> None:
        backend = "gloo"
        if gpu is not None:
            torch.cuda.set_device(gpu)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", os.environ["GLOO_SOCKET_IFNAME"])
            # torch calls AMD's RCCL "nccl" too.
            backend = "cpu:gloo,cuda:nccl"
        dist.init_process_group(
            backend,
            store=self.store,
            rank=self.coords.rank,
            world_size=self.coords.layout.ranks,
            timeout=COLLECTIVE_TIME,
        )

    def gather(self, value: Value) -> list[Value]:
        """Returns every rank's value, in order of rank. All ranks must call it together."""
        values = [value] * self.coords.layout.ranks
        if len(values) > 1:
            try:
                dist.all_gather_object(values, value)
            except RuntimeError as error:
                raise PeerLostError(f"start-up failed: {error}") from None
        return values

    def link(self, purpose: str, members: list[int]) -> dict[int, Connection]:
        """Links the first member to each of the others. Returns this rank's links, by peer."""
        hub = members[0]
        key = f"link/{purpose}/{hub}"
        if self.address is None or len(members) == 1:
            return {}
        if self.coords.rank == hub:
            return self._accept_links(key, self.address, count=len(members) - 1)
        return {hub: self._connect_link(key)}

    def _accept_links(self, key: str, address: str, count: int) -> dict[int, Connection]:
        """Publishes an address and a secret under `key` in the store, and waits for the peers."""
        links: dict[int, Connection] = {}
        # Messages are pickles, so only a process that can read the store may be let in.
        secret = secrets.token_hex(16)
        with listen_within(address, self._ports) as listener:
            port = listener.getsockname()[1]
            self.store.set(key, f"{address} {port} {secret}")
            while len(links) < count:
                connection, _ = listener.accept()
                link = _as_link(connection)
                with contextlib.suppress(AuthenticationError, EOFError, OSError):
                    deliver_challenge(link, secret.encode())
                    peer_rank = link.recv()
                    links[peer_rank] = link
        return dict(sorted(links.items()))

    def _connect_link(self, key: str) -> Connection:
        host, port, secret = self.store.get(key).split(b" ")
        link = _as_link(socket.create_connection((host.decode(), int(port))))
        answer_challenge(link, secret)
        link.send(self.coords.rank)
        return link


def _as_link(connection: socket.socket) -> Connection:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(connection.detach())


def _outward_address(own: str, everyones: list[str]) -> str:
    """Debian maps a host's own name to loopback, so on the master, the route to it leads there.

    The route to a rank on another host then tells which address that one can reach.
    """
    distant = [address for address in everyones if not is_loopback(address)]
    return address_facing(distant[0]) if is_loopback(own) and distant else own


def _interface_of(address: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            return name
    return "lo"
