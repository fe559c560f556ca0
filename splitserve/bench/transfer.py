"""Times each transport between two processes on this host, beside a copy within one."""

import contextlib
import ctypes
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection

import numpy as np
import torch
from torch import Tensor

from splitserve.errors import UserError
from splitserve.kernels.select import select_kernels
from splitserve.kvtransfer.choose import choose_transport
from splitserve.kvtransfer.nixl_libraries import nixl_package
from splitserve.kvtransfer.transport import Peer, Spans, Transport

# No transport can be faster than this copy of the same blocks.
CEILING = "scattered memcpy"

_LOOPBACK = "127.0.0.1"
_READ_TIMEOUT_SECONDS = 60
# A pool has this many times the blocks of one read. Each round takes other blocks, so that they
# come from memory and not from the CPU's caches.
_POOL_FACTOR = 8

Move = Callable[[Spans], None]


def measure(blocks: int, block_bytes: int, rounds: int) -> dict[str, float]:
    """Returns GB/s by name. The ways of moving take turns, and each figure is the median round."""
    kinds = ["ucx", "tcp"] if nixl_package() else ["tcp"]
    reader = _Reader(blocks, block_bytes)
    with _lender_process(kinds, blocks * _POOL_FACTOR, block_bytes) as peers:
        transports = [_open_transport(kind, reader.pool) for kind in kinds]
        moves: list[Move] = [reader.copy_locally]
        for transport, peer in zip(transports, peers, strict=True):
            moves.append(partial(_read, transport, peer))

        # The first round only makes the connections, and is not counted.
        for move in moves:
            reader.time_move(move)
        move_seconds: list[list[float]] = [[] for _ in moves]
        checksum_seconds = []
        for _ in range(rounds):
            for move, samples in zip(moves, move_seconds, strict=True):
                moving, checksumming = reader.time_move(move)
                samples.append(moving)
                checksum_seconds.append(checksumming)

    # A transport's name includes its lane, which is known only after a read.
    names = [CEILING, *(transport.name for transport in transports)]
    seconds_by_name = dict(zip(names, move_seconds, strict=True))
    seconds_by_name["checksums"] = checksum_seconds
    return {
        name: blocks * block_bytes / statistics.median(seconds) / 1e9
        for name, seconds in seconds_by_name.items()
    }


class _Reader:
    """The receiving side. It has its own copy of the lender's pool, to check reads against."""

    def __init__(self, blocks: int, block_bytes: int) -> None:
        self._blocks = blocks
        self._block_bytes = block_bytes
        self._source = _random_pool(blocks * _POOL_FACTOR, block_bytes)
        self.pool = torch.ones_like(self._source)
        self._rng = np.random.default_rng(1)
        self._kernels = select_kernels("auto", "float32", 1)

    def copy_locally(self, spans: Spans) -> None:
        for source_offset, target_offset, size in spans.tolist():
            ctypes.memmove(
                self.pool.data_ptr() + target_offset, self._source.data_ptr() + source_offset, size
            )

    def time_move(self, move: Move) -> tuple[float, float]:
        """Returns the seconds that it takes to move random blocks, and then to checksum them."""
        source_blocks = self._rng.choice(len(self.pool), self._blocks, replace=False)
        target_blocks = self._rng.choice(len(self.pool), self._blocks, replace=False)
        lengths = np.ones_like(target_blocks)
        spans = np.stack([source_blocks, target_blocks, lengths], axis=1) * self._block_bytes

        began = time.perf_counter()
        move(spans)
        moved = time.perf_counter()
        checksums = self._kernels.checksums(self.pool, torch.from_numpy(target_blocks), 0)
        checksummed = time.perf_counter()

        expected = self._kernels.checksums(self._source, torch.from_numpy(source_blocks), 0)
        if not torch.equal(checksums, expected):
            raise UserError("A transport delivered other bytes. Run `splitserve doctor`.")
        return moved - began, checksummed - moved


def _read(transport: Transport, peer: Peer, spans: Spans) -> None:
    transport.read(peer, spans).result(_READ_TIMEOUT_SECONDS)


def _random_pool(blocks: int, block_bytes: int) -> Tensor:
    """The seed is fixed, so both processes make the same bytes."""
    words = np.random.default_rng(0).integers(1 << 62, size=(blocks, block_bytes // 8))
    return torch.from_numpy(words).view(torch.uint8)


def _open_transport(kind: str, pool: Tensor) -> Transport:
    name = f"{kind}-{os.getpid()}"
    return choose_transport(kind, _LOOPBACK, None).open(name, pool, _LOOPBACK, _LOOPBACK)


@contextlib.contextmanager
def _lender_process(kinds: list[str], blocks: int, block_bytes: int) -> Iterator[list[Peer]]:
    """Runs a process that exposes a pool, and gives a peer for each kind of transport."""
    context = multiprocessing.get_context("spawn")
    pipe, child_pipe = context.Pipe()
    arguments = [kinds, blocks, block_bytes, child_pipe]
    process = context.Process(target=_lend, args=arguments, daemon=True)
    process.start()
    child_pipe.close()
    try:
        yield pipe.recv()
    finally:
        process.kill()


def _lend(kinds: list[str], blocks: int, block_bytes: int, pipe: Connection) -> None:
    pool = _random_pool(blocks, block_bytes)
    transports = [_open_transport(kind, pool) for kind in kinds]
    pipe.send([transport.peer for transport in transports])
    # The parent never writes, so this waits until the parent ends.
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        pipe.recv()
