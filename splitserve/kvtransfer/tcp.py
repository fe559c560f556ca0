"""Plain sockets, for platforms without NIXL. Host pools are read and written in place."""

import contextlib
import hmac
import json
import secrets
import socket
import struct
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from splitserve.kvtransfer.transport import Peer, Spans, TransferError, uncancellable_future
from splitserve.rpc.network import listen

SILENCE_SECONDS = 10
_READERS = 4
_STAGED_BYTES = 4 << 20
_SECRET_BYTES = 16
# A request is the secret and a count, followed by that many pairs of an offset and a length.
_HEADER = struct.Struct(f"<{_SECRET_BYTES}sI")
_PAIR_BYTES = 16
_MAX_SPANS = 1 << 20


class _HostPool:
    def __init__(self, pool: Tensor) -> None:
        self._bytes = pool.view(-1).numpy().data

    def send(self, connection: socket.socket, offset: int, length: int) -> None:
        connection.sendall(self._bytes[offset : offset + length])

    def receive(self, connection: socket.socket, offset: int, length: int) -> None:
        _receive_into(connection, self._bytes[offset : offset + length])


class StagedPool:
    """A GPU's pool, copied through the host on a stream of its own so as not to wait for steps."""

    def __init__(self, pool: Tensor) -> None:
        self._bytes = pool.view(-1)
        self._stream = torch.cuda.Stream(pool.device) if pool.is_cuda else None

    def send(self, connection: socket.socket, offset: int, length: int) -> None:
        for piece in self._bytes[offset : offset + length].split(_STAGED_BYTES):
            staged = self._staging(piece)
            self._copy(staged, piece)
            connection.sendall(staged.numpy().data)

    def receive(self, connection: socket.socket, offset: int, length: int) -> None:
        for piece in self._bytes[offset : offset + length].split(_STAGED_BYTES):
            staged = self._staging(piece)
            _receive_into(connection, staged.numpy().data)
            self._copy(piece, staged)

    def _staging(self, piece: Tensor) -> Tensor:
        if piece.is_cuda:
            # Otherwise this thread would make itself a context on GPU 0.
            torch.cuda.set_device(piece.device)
        return torch.empty(len(piece), dtype=torch.uint8, pin_memory=piece.is_cuda)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        with torch.cuda.stream(self._stream):
            # This copy returns only once the bytes have landed.
            target.copy_(source)


class TcpTransport:
    """Each read has its own connection. Closing that stops its writes, and none can go stale."""

    name = "tcp"

    def __init__(self, name: str, pool: Tensor, host: str, advertised_host: str) -> None:
        self._size = pool.nbytes
        self._pool = _HostPool(pool) if pool.is_cpu else StagedPool(pool)
        # The pool holds users' prompts, so a reader must show what the hand-off call gave it.
        self._secret = secrets.token_bytes(_SECRET_BYTES)
        self._listener = listen(host, 0, "--host")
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
                for _, offset, length in spans.tolist():
                    self._pool.receive(connection, offset, length)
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
                for offset, length in spans:
                    self._pool.send(connection, offset, length)


def _receive(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    _receive_into(connection, memoryview(data))
    return data


def _receive_into(connection: socket.socket, view: memoryview) -> None:
    while view:
        count = connection.recv_into(view)
        if not count:
            raise ConnectionError("the peer closed the connection")
        view = view[count:]
