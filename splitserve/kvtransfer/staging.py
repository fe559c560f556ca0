"""Moves spans of a pool to and from a socket. A GPU's pool is staged through the host's memory."""

import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle

import torch
from torch import Tensor

_STAGED_BYTES = 4 << 20

# An offset in the pool, and a number of bytes.
Span = tuple[int, int]


class HostPool:
    """The host's memory is read and written in place."""

    def __init__(self, pool: Tensor) -> None:
        self._bytes = pool.view(-1).numpy().data

    def send(self, connection: socket.socket, spans: list[Span]) -> None:
        for offset, length in spans:
            connection.sendall(self._bytes[offset : offset + length])

    def receive(self, connection: socket.socket, spans: list[Span]) -> None:
        for offset, length in spans:
            receive_into(connection, self._bytes[offset : offset + length])


@dataclass
class _Buffer:
    memory: Tensor
    # This returns once the copies to or from the buffer have ended.
    wait: Callable[[], None] = lambda: None


class StagedPool:
    """Two buffers take turns, so that the GPU copies one while the socket moves the other.

    The copies have a stream of their own, so as not to wait for steps.
    """

    def __init__(self, pool: Tensor) -> None:
        self._bytes = pool.view(-1)
        self._stream = torch.cuda.Stream(pool.device) if pool.is_cuda else None

    def send(self, connection: socket.socket, spans: list[Span]) -> None:
        copying: tuple[_Buffer, Tensor] | None = None
        for buffer, pieces in zip(cycle(self._new_buffers()), self._batches(spans)):
            sizes = [len(piece) for piece in pieces]
            staged = buffer.memory[: sum(sizes)]
            buffer.wait = self._start_copies(list(staged.split(sizes)), pieces)
            if copying:
                _send_when_copied(connection, *copying)
            copying = (buffer, staged)
        if copying:
            _send_when_copied(connection, *copying)

    def receive(self, connection: socket.socket, spans: list[Span]) -> None:
        """Returns or raises only once no more bytes can land in the pool."""
        buffers = self._new_buffers()
        try:
            for buffer, pieces in zip(cycle(buffers), self._batches(spans)):
                sizes = [len(piece) for piece in pieces]
                staged = buffer.memory[: sum(sizes)]
                buffer.wait()
                receive_into(connection, staged.numpy().data)
                buffer.wait = self._start_copies(pieces, list(staged.split(sizes)))
        finally:
            for buffer in buffers:
                buffer.wait()

    def _new_buffers(self) -> list[_Buffer]:
        is_on_gpu = self._bytes.is_cuda
        if is_on_gpu:
            # Otherwise this thread would make itself a context on GPU 0.
            torch.cuda.set_device(self._bytes.device)
        # torch keeps pinned memory for reuse, so only the first transfers pay for it.
        memory = torch.empty(2, _STAGED_BYTES, dtype=torch.uint8, pin_memory=is_on_gpu)
        return [_Buffer(half) for half in memory]

    def _batches(self, spans: list[Span]) -> Iterator[list[Tensor]]:
        """Cuts and groups the spans into pieces of the pool that fill a buffer."""
        pieces = []
        room = _STAGED_BYTES
        for offset, length in spans:
            rest = self._bytes[offset : offset + length]
            while len(rest):
                pieces.append(rest[:room])
                rest = rest[room:]
                room -= len(pieces[-1])
                if not room:
                    yield pieces
                    pieces = []
                    room = _STAGED_BYTES
        if pieces:
            yield pieces

    def _start_copies(self, targets: list[Tensor], sources: list[Tensor]) -> Callable[[], None]:
        """Queues the copies, and returns a function that waits for them."""
        with torch.cuda.stream(self._stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        if self._stream is None:
            return lambda: None
        # A blocking event sleeps, where the default would spin a core.
        copied = torch.cuda.Event(blocking=True)
        copied.record(self._stream)
        return copied.synchronize


def receive_into(connection: socket.socket, view: memoryview) -> None:
    while view:
        count = connection.recv_into(view)
        if not count:
            raise ConnectionError("the peer closed the connection")
        view = view[count:]


def _send_when_copied(connection: socket.socket, buffer: _Buffer, staged: Tensor) -> None:
    buffer.wait()
    connection.sendall(staged.numpy().data)
