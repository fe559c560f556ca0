"""Plain sockets, for platforms without NIXL."""

import contextlib
import hmac
import json
import secrets
import socket
import struct
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from torch import Tensor

from splitserve.kvtransfer.staging import HostPool, StagedPool, receive_into
from splitserve.kvtransfer.transport import Peer, Spans, TransferError, uncancellable_future
from splitserve.rpc.network import listen_within

SILENCE_SECONDS = 10
_READERS = 4
_SECRET_BYTES = 16
# A request is the secret and a count, followed by that many pairs of an offset and a length.
_HEADER = struct.Struct(f"<{_SECRET_BYTES}sI")
_PAIR_BYTES = 16
_MAX_SPANS = 1 << 20


class TcpTransport:
    """Each read has its own connection. Closing that stops its writes, and none can go stale."""

    name = "tcp"

    def __init__(
        self, name: str, pool: Tensor, host: str, advertised_host: str, ports: range | None = None
    ) -> None:
        self._size = pool.nbytes
        self._pool = HostPool(pool) if pool.is_cpu else StagedPool(pool)
        # The pool holds users' prompts, so a reader must show what the hand-off call gave it.
        self._secret = secrets.token_bytes(_SECRET_BYTES)
        self._listener = listen_within(host, ports)
        endpoint = [advertised_host, self._listener.getsockname()[1], self._secret.hex()]
        self.peer = Peer(name, json.dumps(endpoint).encode())
        self._readers = ThreadPoolExecutor(_READERS, "tcp-read")
        threading.Thread(target=self._accept, name="tcp-accept", daemon=True).start()

    def read(self, peer: Peer, spans: Spans) -> Future[None]:
        future = uncancellable_future()
        self._readers.submit(self._read, peer, spans, future)
        return future

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._readers.shutdown(wait=False)

    def _read(self, peer: Peer, spans: Spans, future: Future[None]) -> None:
        try:
            host, port, secret = json.loads(peer.endpoint)
            with socket.create_connection((host, port), SILENCE_SECONDS) as connection:
                header = _HEADER.pack(bytes.fromhex(secret), len(spans))
                connection.sendall(header + spans[:, [0, 2]].astype("<i8").tobytes())
                self._pool.receive(connection, spans[:, 1:].tolist())
        except Exception as error:
            future.set_exception(TransferError(f"reading from {peer.name} failed: {error}"))
        else:
            future.set_result(None)

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            with contextlib.suppress(OSError):
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(SILENCE_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            secret, count = _HEADER.unpack(_receive(connection, _HEADER.size))
            if not hmac.compare_digest(secret, self._secret) or count > _MAX_SPANS:
                return
            pairs = _receive(connection, _PAIR_BYTES * count)
            spans = np.frombuffer(pairs, "<i8").reshape(-1, 2).tolist()
            if all(0 <= offset <= offset + length <= self._size for offset, length in spans):
                self._pool.send(connection, spans)


def _receive(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    receive_into(connection, memoryview(data))
    return data
