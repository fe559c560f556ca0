"""Copies whole blocks between a replica's cache and the host memory of its first rank.

Tensor-parallel ranks hold the same bytes, so only the first of each pipeline stage takes part.
Later stages have a link of their own for this, so that the bytes never hold up a step's call.
"""

import contextlib
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection

import numpy as np
import torch

from splitserve.kernels.runtime import Runtime
from splitserve.kvcache.storage import KvCache
from splitserve.kvcache.tiers.tier import Bytes, Rows
from splitserve.kvtransfer.transport import TransferError


class StageCopier:
    """Copies one stage's piece of some blocks, beside the steps."""

    def __init__(self, cache: KvCache, runtime: Runtime) -> None:
        self.cache = cache
        self.runtime = runtime

    def copy_out(self, group: str, blocks: list[int], pieces: Rows) -> None:
        pool = self.cache.pools[group]
        with self.runtime.beside_steps():
            for block, piece in zip(blocks, pieces, strict=True):
                torch.from_numpy(piece).copy_(pool[block], non_blocking=True)
            self.runtime.fence()()

    def copy_in(self, group: str, blocks: list[int], pieces: Rows) -> None:
        pool = self.cache.pools[group]
        with self.runtime.beside_steps():
            for block, piece in zip(blocks, pieces, strict=True):
                pool[block].copy_(torch.from_numpy(piece), non_blocking=True)
            self.runtime.fence()()

    def follow(self, link: Connection) -> None:
        """Serves the first rank's `BlockCopier` on a later stage, until their link breaks."""
        self.runtime.enter_thread()
        with contextlib.suppress(EOFError, OSError):
            while True:
                is_inward, group, blocks = link.recv()
                pieces: Bytes = np.empty((len(blocks), len(self.cache.piece(group))), np.uint8)
                if is_inward:
                    for piece in pieces:
                        link.recv_bytes_into(piece)
                    self.copy_in(group, blocks, list(pieces))
                    link.send(None)
                else:
                    self.copy_out(group, blocks, list(pieces))
                    for piece in pieces:
                        link.send_bytes(piece.data)


class BlockCopier:
    """Runs on a replica's first rank. Its futures raise TransferError if a stage is lost."""

    def __init__(self, own_stage: StageCopier, later_stages: dict[Connection, range]) -> None:
        """`later_stages` has the layers behind each link."""
        self._own_stage = own_stage
        self._later_stages = later_stages
        self._thread = ThreadPoolExecutor(1, "copy", own_stage.runtime.enter_thread)

    def allocate_host(self, size: int) -> Bytes:
        return self._own_stage.runtime.allocate_pinned(size).numpy()

    def copy_out(self, group: str, blocks: list[int], rows: Rows) -> Future[None]:
        return self._thread.submit(self._copy, False, group, blocks, rows)

    def copy_in(self, group: str, blocks: list[int], rows: Rows) -> Future[None]:
        return self._thread.submit(self._copy, True, group, blocks, rows)

    def _copy(self, is_inward: bool, group: str, blocks: list[int], rows: Rows) -> None:
        try:
            for link in self._later_stages:
                link.send((is_inward, group, blocks))
            if is_inward:
                self._copy_in(group, blocks, rows)
            else:
                self._copy_out(group, blocks, rows)
        except (EOFError, OSError):
            raise TransferError("a pipeline stage was lost during a copy") from None

    def _copy_in(self, group: str, blocks: list[int], rows: Rows) -> None:
        for link, layers in self._later_stages.items():
            for piece in self._pieces(group, layers, rows):
                link.send_bytes(piece.data)
        own_pieces = self._pieces(group, self._own_stage.cache.layers, rows)
        self._own_stage.copy_in(group, blocks, own_pieces)
        for link in self._later_stages:
            link.recv()

    def _copy_out(self, group: str, blocks: list[int], rows: Rows) -> None:
        own_pieces = self._pieces(group, self._own_stage.cache.layers, rows)
        self._own_stage.copy_out(group, blocks, own_pieces)
        for link, layers in self._later_stages.items():
            for piece in self._pieces(group, layers, rows):
                link.recv_bytes_into(piece)

    def _pieces(self, group: str, layers: range, rows: Rows) -> Rows:
        piece = self._own_stage.cache.spec.groups[group].piece(layers)
        return [row[piece.start : piece.stop] for row in rows]
