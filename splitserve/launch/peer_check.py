"""Measures the path to another host, on which `splitserve doctor --peer` runs at the same time.

Each host lends a pool of known bytes and reads the other's, as workers do in both directions. A
plain connection carries the description of each pool, and stays open for as long as it is read.
"""

import contextlib
import json
import secrets
import socket
import threading
import time
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splitserve.errors import UserError
from splitserve.kvtransfer.choose import TransportChoice
from splitserve.kvtransfer.transport import Peer, TransferError, Transport
from splitserve.rpc.network import join_address, listen

_PATIENCE_SECONDS = 120
_RETRY_SECONDS = 0.25
_LENT_BYTES = 64 << 20
_LENT_VALUE = 0x5A
# Reads double from this size, until one is as large as the pool or takes this long.
_FIRST_READ_BYTES = 1 << 20
_LONG_READ_SECONDS = 1
_LONGEST_DESCRIPTION = 1 << 20
_DONE = b"done"


class Path(NamedTuple):
    lane: str
    bytes_per_second: float


def measure_path(
    choice: TransportChoice, device: str, own: tuple[str, int], peer: tuple[str, int]
) -> Path:
    """`own` is where this host listens, and `peer` is where the other does."""
    pool = torch.zeros(2 * _LENT_BYTES, dtype=torch.uint8, device=device)
    pool[:_LENT_BYTES] = _LENT_VALUE
    own_host, own_port = own
    with listen(own_host, own_port, "--peer-port") as listener:
        transport = choice.open(f"doctor-{secrets.token_hex(4)}", pool, own_host, own_host)
        description = [choice.kind, transport.peer.name, transport.peer.endpoint.hex()]
        lending = threading.Thread(target=_lend, args=[listener, description], daemon=True)
        lending.start()
        connection = _connect(peer)
        try:
            return _read_all(transport, pool, _lender_on(connection, choice.kind))
        finally:
            with connection, contextlib.suppress(OSError):
                connection.sendall(_DONE)
            lending.join(_PATIENCE_SECONDS)


def _lend(listener: socket.socket, description: list[str]) -> None:
    """Returns once the other host has finished reading."""
    with contextlib.suppress(OSError):
        while True:
            connection, _ = listener.accept()
            with connection, contextlib.suppress(OSError):
                connection.sendall(f"{json.dumps(description)}\n".encode())
                if connection.recv(len(_DONE), socket.MSG_WAITALL) == _DONE:
                    return


def _connect(peer: tuple[str, int]) -> socket.socket:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return socket.create_connection(peer, _PATIENCE_SECONDS)
        except OSError as error:
            if time.monotonic() > deadline:
                raise UserError(
                    f"{join_address(*peer)} did not answer in {_PATIENCE_SECONDS} s ({error}). Run "
                    "`splitserve doctor --peer` there too, naming this host, and open that port."
                ) from None
        time.sleep(_RETRY_SECONDS)


def _lender_on(connection: socket.socket, own_kind: str) -> Peer:
    try:
        with connection.makefile("rb") as stream:
            kind, name, endpoint = json.loads(stream.readline(_LONGEST_DESCRIPTION))
        lender = Peer(name, bytes.fromhex(endpoint))
    except (OSError, ValueError, TypeError):
        raise UserError("What listens on the peer's port is not `splitserve doctor`.") from None
    if kind != own_kind:
        raise UserError(
            f"The peer uses {kind} and this host {own_kind}. Give both one --transport."
        )
    return lender


def _read_all(transport: Transport, pool: Tensor, lender: Peer) -> Path:
    # The first read also connects, and so is not timed.
    _timed_read(transport, pool, lender, 1)
    size = _FIRST_READ_BYTES
    fastest = 0.0
    while size <= _LENT_BYTES:
        seconds = _timed_read(transport, pool, lender, size)
        fastest = max(fastest, size / seconds)
        if seconds > _LONG_READ_SECONDS:
            break
        size *= 2
    return Path(transport.name, fastest)


def _timed_read(transport: Transport, pool: Tensor, lender: Peer, size: int) -> float:
    target = pool[_LENT_BYTES : _LENT_BYTES + size]
    if target.zero_().is_cuda:
        torch.cuda.synchronize(target.device)
    began_at = time.perf_counter()
    try:
        transport.read(lender, np.array([[0, _LENT_BYTES, size]])).result(_PATIENCE_SECONDS)
    except (TransferError, TimeoutError) as error:
        raise UserError(
            f"The peer answers, but a read over {transport.name} failed "
            f"({str(error) or 'it timed out'}). Give both hosts --ucx-devices on a network that "
            "they share, and check the firewall."
        ) from None
    seconds = time.perf_counter() - began_at
    if not (target == _LENT_VALUE).all():
        raise UserError(f"A read over {transport.name} brought the wrong bytes.")
    return seconds
