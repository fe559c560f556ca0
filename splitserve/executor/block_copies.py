"""Copies whole blocks between a replica's cache and the host memory of its first rank.

If tensor-parallel ranks hold the same bytes, only the first of each pipeline stage takes part. The
ranks that do have a link of their own for this, so that the bytes never hold up a step's call.
"""

import contextlib
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from splitserve.kernels.runtime import Runtime
from splitserve.kvcache.spec import Runs
from splitserve.kvcache.storage import KvCache
from splitserve.kvcache.tiers.tier import Bytes, Rows
from splitserve.kvtransfer.endpoint import Source
from splitserve.kvtransfer.transport import TransferError


class RankCopier:
    """Copies one rank's piece of some blocks, beside the steps. A piece is [runs, bytes]."""

    def __init__(self, cache: KvCache, runtime: Runtime) -> None:
        self.cache = cache
        self.runtime = runtime

    def copy_out(self, group: str, blocks: list[int], pieces: Rows) -> None:
        pool = self.cache.pools[group]
        with self.runtime.beside_steps():
            for block, piece in zip(blocks, pieces, strict=True):
                torch.from_numpy(piece).copy_(pool[block].view(piece.shape), non_blocking=True)
            self.runtime.fence()()

    def copy_in(self, group: str, blocks: list[int], pieces: Rows) -> None:
        pool = self.cache.pools[group]
        with self.runtime.beside_steps():
            for block, piece in zip(blocks, pieces, strict=True):
                pool[block].view(piece.shape).copy_(torch.from_numpy(piece), non_blocking=True)
            self.runtime.fence()()

    def follow(self, link: Connection) -> None:
        """Serves the first rank's `BlockCopier` on another rank, until their link breaks."""
        self.runtime.enter_thread()
        with contextlib.suppress(EOFError, OSError):
            while True:
                is_inward, group, blocks = link.recv()
                runs = self.cache.runs(group)
                pieces: Bytes = np.empty((len(blocks), len(runs), len(runs[0])), np.uint8)
                if is_inward:
                    for piece in pieces:
                        link.recv_bytes_into(piece.ravel())
                    self.copy_in(group, blocks, list(pieces))
                    link.send(None)
                else:
                    self.copy_out(group, blocks, list(pieces))
                    for piece in pieces:
                        link.send_bytes(piece.ravel().data)


class BlockCopier:
    """Runs on a replica's first rank. Its futures raise TransferError if a rank is lost."""

    def __init__(self, own_rank: RankCopier, other_ranks: dict[Connection, Source]) -> None:
        """`other_ranks` says what the rank behind each link holds."""
        self._own_rank = own_rank
        self._other_ranks = other_ranks
        self._thread = ThreadPoolExecutor(1, "copy", own_rank.runtime.enter_thread)

    def allocate_host(self, size: int) -> Bytes:
        return self._own_rank.runtime.allocate_pinned(size).numpy()

    def copy_out(self, group: str, blocks: list[int], rows: Rows) -> Future[None]:
        return self._thread.submit(self._copy, False, group, blocks, rows)

    def copy_in(self, group: str, blocks: list[int], rows: Rows) -> Future[None]:
        return self._thread.submit(self._copy, True, group, blocks, rows)

    def _copy(self, is_inward: bool, group: str, blocks: list[int], rows: Rows) -> None:
        try:
            for link in self._other_ranks:
                link.send((is_inward, group, blocks))
            if is_inward:
                self._copy_in(group, blocks, rows)
            else:
                self._copy_out(group, blocks, rows)
        except (EOFError, OSError):
            raise TransferError("a rank was lost during a copy") from None

    def _copy_in(self, group: str, blocks: list[int], rows: Rows) -> None:
        for link, runs in self._runs_behind_links(group).items():
            for piece in _pieces(runs, rows):
                link.send_bytes(piece.ravel().data)
        self._own_rank.copy_in(group, blocks, _pieces(self._own_rank.cache.runs(group), rows))
        for link in self._other_ranks:
            link.recv()

    def _copy_out(self, group: str, blocks: list[int], rows: Rows) -> None:
        self._own_rank.copy_out(group, blocks, _pieces(self._own_rank.cache.runs(group), rows))
        for link, runs in self._runs_behind_links(group).items():
            for piece in _pieces(runs, rows):
                piece[:] = np.frombuffer(link.recv_bytes(), np.uint8).reshape(piece.shape)

    def _runs_behind_links(self, group: str) -> dict[Connection, Runs]:
        runs_of = self._own_rank.cache.spec.groups[group].runs
        return {link: runs_of(each.layers, each.heads) for link, each in self._other_ranks.items()}


def _pieces(runs: Runs, rows: Rows) -> Rows:
    """Views of some evenly spaced runs in each whole block."""
    length = len(runs[0])
    stride = runs[1].start - runs[0].start if len(runs) > 1 else length
    return [
        sliding_window_view(row[runs[0].start : runs[-1].stop], length, writeable=True)[::stride]
        for row in rows
    ]
