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
from splitserve.kvtransfer.transport import Peer, Spans, Transport
from splitserve.kvtransfer.ucx import nixl_package

CEILING = "scattered memcpy"

_LOOPBACK = "127.0.0.1"
_POOL_FACTOR = 8  # each round takes other blocks, so that they come from memory and no cache


def _filled(blocks: int, block_bytes: int) -> Tensor:
    pool = np.random.default_rng(0).integers(1 << 62, size=(blocks, block_bytes // 8))
    return torch.from_numpy(pool).view(torch.uint8)


def _open(kind: str, pool: Tensor) -> Transport:
    name = f"{kind}-{os.getpid()}"
    return choose_transport(kind, _LOOPBACK, None).open(name, pool, _LOOPBACK, _LOOPBACK)


def _own(kinds: list[str], blocks: int, block_bytes: int, pipe: Connection) -> None:
    pool = _filled(blocks, block_bytes)
    transports = [_open(kind, pool) for kind in kinds]
    pipe.send([transport.peer for transport in transports])
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        pipe.recv()


@contextlib.contextmanager
def _owner(kinds: list[str], blocks: int, block_bytes: int) -> Iterator[list[Peer]]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_own, args=[kinds, blocks, block_bytes, theirs], daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.kill()


def measure(blocks: int, block_bytes: int, rounds: int) -> dict[str, float]:
    """GB/s by name. They take turns, and each figure is the median round."""
    total, kinds = blocks * _POOL_FACTOR, ["ucx"] * bool(nixl_package()) + ["tcp"]
    source = _filled(total, block_bytes)
    pool, random = torch.ones_like(source), np.random.default_rng(1)
    kernels = select_kernels("auto", "float32", 1)

    def copy(spans: Spans) -> None:
        for theirs, ours, size in spans.tolist():
            ctypes.memmove(pool.data_ptr() + ours, source.data_ptr() + theirs, size)

    def read(transport: Transport, peer: Peer, spans: Spans) -> None:
        transport.read(peer, spans).result(60)

    def seconds(move: Callable[[Spans], None]) -> tuple[float, float]:
        """To move fresh blocks, and then to checksum them."""
        theirs, ours = (random.choice(total, blocks, replace=False) for _ in range(2))
        spans = np.stack([theirs, ours, np.ones_like(ours)], axis=1) * block_bytes
        began = time.perf_counter()
        move(spans)
        moved = time.perf_counter()
        sums = kernels.checksums(pool, torch.from_numpy(ours), 0)
        summed = time.perf_counter()
        if not torch.equal(sums, kernels.checksums(source, torch.from_numpy(theirs), 0)):
            raise UserError("A transport delivered other bytes. Run `splitserve doctor`.")
        return moved - began, summed - moved

    with _owner(kinds, total, block_bytes) as peers:
        transports = [_open(kind, pool) for kind in kinds]
        moves: list[Callable[[Spans], None]] = [copy]
        moves += [partial(read, *pair) for pair in zip(transports, peers, strict=True)]
        times = [list(map(seconds, moves)) for _ in range(rounds + 1)][1:]  # the first connects
    names = [CEILING, *(transport.name for transport in transports)]
    columns = {name: [row[i][0] for row in times] for i, name in enumerate(names)}
    columns["checksums"] = [summing for row in times for _, summing in row]
    return {name: blocks * block_bytes / statistics.median(c) / 1e9 for name, c in columns.items()}
