"""A GPU's pool over a socket, with copies that happen only when they are waited for."""

import io

import pytest
import torch

from splitserve.kvtransfer import staging
from splitserve.kvtransfer.staging import StagedPool

BUFFER_BYTES = 100
# These are smaller and larger than a buffer, and fill three and a half.
SPANS = [(700, 30), (0, 30), (100, 250), (500, 40)]


class LatePool(StagedPool):
    def __init__(self, pool):
        super().__init__(pool)
        self.batches = 0
        self.in_flight = 0

    def _start_copies(self, targets, sources):
        pairs = list(zip(targets, sources, strict=True))
        self.batches += 1
        self.in_flight += 1

        def wait():
            self.in_flight -= bool(pairs)
            while pairs:
                target, source = pairs.pop()
                target.copy_(source)

        return wait


class Wire(io.BytesIO):
    """A socket that notes, at each call, how many batches of copies were in flight."""

    def __init__(self, pool, data=b""):
        super().__init__(data)
        self._pool = pool
        self.overlapped = []

    def sendall(self, data):
        self.overlapped.append(self._pool.in_flight)
        self.write(data)

    def recv_into(self, view):
        self.overlapped.append(self._pool.in_flight)
        return self.readinto(view)


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    monkeypatch.setattr(staging, "_STAGED_BYTES", BUFFER_BYTES)


def bytes_of(memory):
    return b"".join(bytes(memory[offset : offset + length].tolist()) for offset, length in SPANS)


def test_spans_share_buffers_and_each_copy_overlaps_the_socket():
    source = (torch.arange(800) % 251 + 1).byte()
    sender = LatePool(source)
    sent = Wire(sender)
    sender.send(sent, SPANS)
    assert sent.getvalue() == bytes_of(source)
    assert sent.overlapped == [1, 1, 1, 0]

    target = torch.zeros_like(source)
    receiver = LatePool(target)
    received = Wire(receiver, sent.getvalue())
    receiver.receive(received, SPANS)
    assert bytes_of(target) == bytes_of(source)
    assert target.count_nonzero() == len(sent.getvalue())
    assert received.overlapped == [0, 1, 1, 1]


def test_a_broken_connection_is_reported_only_once_no_copy_can_land():
    receiver = LatePool(torch.zeros(800, dtype=torch.uint8))
    with pytest.raises(ConnectionError):
        receiver.receive(Wire(receiver, bytes(2 * BUFFER_BYTES + 1)), SPANS)
    assert (receiver.batches, receiver.in_flight) == (2, 0)
