"""One-sided reads through NIXL, over UCX or libfabric.

UCX cannot cancel a transfer, and NIXL stops reporting on all of a peer's transfers once the peer is
dropped. Each peer therefore has one transfer in flight at most, which carries all the reads that
were waiting for it. A read that is still waiting has written nothing, so it can always be failed.
"""

import contextlib
import logging
import queue
import struct
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from splitserve.kvtransfer.nixl_agent import NixlAgent, NixlBackend, Region
from splitserve.kvtransfer.transport import Peer, Spans, TransferError, uncancellable_future

log = logging.getLogger(__name__)

# Polling of a transfer backs off from the first wait to the longest.
_FIRST_POLL_SECONDS = 50e-6
_LONGEST_POLL_SECONDS = 5e-3
_POLL_BACKOFF = 1.2
# A peer's first byte may take this long, and any later transfer the second time. After that, reads
# no longer wait behind it.
_FIRST_BYTE_SECONDS = 5
_TRANSFER_SECONDS = 30
# An unused peer is checked this often, so that a dead one's memory is let go before it restarts.
_CHECK_SECONDS = 0.5

_ONE_BYTE = np.array([[0, 0, 1]])
# Reading nothing sends nothing, but fails if UCX has lost the peer. Like any transfer, it ends only
# after all that was posted before it.
_NO_BYTES = np.array([[0, 0, 0]])

# Work that waits is a generator, which yields the most seconds until it must be resumed.
_Waiting = Iterator[float]


@dataclass(frozen=True)
class _Read:
    peer: Peer
    spans: Spans
    future: Future[None]

    def fail(self, reason: object) -> None:
        self.future.set_exception(TransferError(f"reading from {self.peer.name} failed: {reason}"))


class NixlTransport:
    """One thread posts and polls, since posting blocks for a whole copy over shared memory."""

    def __init__(self, name: str, pool: Tensor, backend: NixlBackend) -> None:
        self._agent = NixlAgent(name, pool, backend)
        self._kind = backend.name
        self.peer = self._agent.peer
        self._connections: dict[str, _Connection] = {}
        # In Python 3.11, a SimpleQueue can wait for ever if its time-out passes during the call.
        self._requests: queue.Queue[_Read | None] = queue.Queue()
        threading.Thread(target=self._run, name="ucx-read", daemon=True).start()

    @property
    def name(self) -> str:
        lane = self._agent.log.read_lane
        return f"ucx/{lane}" if lane and self._kind == "ucx" else self._kind

    def read(self, peer: Peer, spans: Spans) -> Future[None]:
        read = _Read(peer, spans, uncancellable_future())
        if _is_inside_pool(peer, spans):
            self._requests.put(read)
        else:
            read.fail("the blocks are outside its pool")
        return read.future

    def close(self) -> None:
        self._requests.put(None)

    def _run(self) -> None:
        self._agent.enter_thread()
        while True:
            with contextlib.suppress(queue.Empty):
                read = self._requests.get(timeout=self._seconds_until_due())
                if read is None:
                    return
                if read.peer.name not in self._connections:
                    self._connections[read.peer.name] = _Connection(self._agent, read.peer)
                self._connections[read.peer.name].add(read)
            for name, connection in list(self._connections.items()):
                if not connection.advance():
                    del self._connections[name]

    def _seconds_until_due(self) -> float | None:
        if not self._connections:
            return None
        due = min(connection.due for connection in self._connections.values())
        return max(0, due - time.monotonic())


class _Connection:
    """The reads from one peer, from the first until the peer has left or is lost."""

    def __init__(self, agent: NixlAgent, peer: Peer) -> None:
        # This is the time at which `advance` next has something to do.
        self.due = 0.0
        self._agent = agent
        self._peer = peer
        self._waiting: list[_Read] = []
        self._life = self._live()

    def add(self, read: _Read) -> None:
        self._waiting.append(read)
        self.due = 0

    def advance(self) -> bool:
        """Does what is due, and returns whether the connection is still open."""
        if time.monotonic() < self.due:
            return True
        seconds = next(self._life, None)
        if seconds is None:
            return False
        self.due = time.monotonic() + seconds
        return True

    def _live(self) -> _Waiting:
        try:
            self._agent.connect(self._peer)
            # If the peer cannot be reached, this is the transfer that hangs, and it holds no block.
            yield from self._transfer(self._agent.scratch, _ONE_BYTE, _FIRST_BYTE_SECONDS)
            yield from self._serve()
        except Exception as error:
            # The GPU can fail too, and no failure may end the thread that all peers share.
            self._fail_waiting(error)
        self._agent.disconnect(self._peer)

    def _serve(self) -> _Waiting:
        """Ends only by an error, which a peer that has left also causes."""
        while True:
            if self._waiting:
                yield from self._read_waiting()
                continue
            yield _CHECK_SECONDS
            if not self._waiting and self._agent.notices_lost_peers:
                yield from self._transfer(self._agent.scratch, _NO_BYTES, _TRANSFER_SECONDS)

    def _read_waiting(self) -> _Waiting:
        reads = self._take_waiting()
        spans = np.concatenate([read.spans for read in reads])
        try:
            yield from self._transfer(self._agent.pool, spans, _TRANSFER_SECONDS)
        except TransferError:
            # A transfer can fail with some of its pieces still on their way.
            with contextlib.suppress(TransferError):
                yield from self._transfer(self._agent.scratch, _NO_BYTES, _TRANSFER_SECONDS)
            self._waiting += reads
            self._agent.wait_for_device()
            raise
        self._agent.log.catch_up()
        for read in reads:
            read.future.set_result(None)

    def _transfer(self, target: Region, spans: Spans, patience: float) -> _Waiting:
        """Runs a transfer to its end. Once it has taken `patience` seconds, waiting reads fail."""
        silence = f"it has not answered for {patience:g} s"
        late_at = time.monotonic() + patience
        is_late = False
        wait = _FIRST_POLL_SECONDS
        with self._agent.reading(self._peer, target, spans) as handle:
            while self._agent.is_in_flight(handle):
                if not is_late and time.monotonic() > late_at:
                    is_late = True
                    log.warning(
                        "UCX cannot read from %s: %s. If that worker is not frozen, give both "
                        "workers --ucx-devices on a network that they share.",
                        self._peer.name,
                        silence,
                    )
                if is_late:
                    self._fail_waiting(silence)
                yield _CHECK_SECONDS if is_late else wait
                wait = min(wait * _POLL_BACKOFF, _LONGEST_POLL_SECONDS)

    def _fail_waiting(self, reason: object) -> None:
        for read in self._take_waiting():
            read.fail(reason)

    def _take_waiting(self) -> list[_Read]:
        reads = self._waiting
        self._waiting = []
        return reads


def _is_inside_pool(peer: Peer, spans: Spans) -> bool:
    try:
        size = Region.of_peer(peer).size
    except struct.error:
        return False
    theirs, _, lengths = spans.T
    return bool(np.all((theirs >= 0) & (theirs + lengths <= size)))
