"""One-sided reads over UCX, through NIXL."""

import contextlib
import importlib
import importlib.util
import os
import queue
import struct
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splitserve.kvtransfer.transport import Peer, Spans, TransferError, uncancellable_future
from splitserve.kvtransfer.ucx_log import UcxLog

_POOL = struct.Struct("<QQq")  # address, size, and GPU or -1, before NIXL's metadata in an endpoint
_POLL_SECONDS = (50e-6, 5e-3)  # the first wait, and the longest that it backs off to
_IDLE_PEER_SECONDS = 10
_DEFAULTS = {
    "UCX_TCP_TX_SEG_SIZE": "256k",  # these two double the speed over TCP
    "UCX_TCP_RX_SEG_SIZE": "256k",
    "UCX_DEBUG_SIGNO": "0",  # or UCX takes SIGHUP for itself
}


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    """UCX is configured through the environment, which child processes must not inherit."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def nixl_package() -> str | None:
    """The installed build of NIXL, preferring the one for torch's CUDA. ROCm needs its own."""
    names = ["nixl_rocm"] if torch.version.hip else ["nixl_cu13", "nixl_cu12"]
    if (torch.version.cuda or "").startswith("12"):
        names.reverse()
    return next((name for name in names if importlib.util.find_spec(name)), None)


@dataclass
class _Read:
    peer: Peer
    spans: Spans
    future: Future[None]
    handle: Any = None


class UcxTransport:
    """One thread posts and polls, since posting blocks for a whole copy over shared memory."""

    def __init__(self, name: str, pool: Tensor, devices: str | None) -> None:
        self._log = UcxLog.start()
        defaults = {key: value for key, value in _DEFAULTS.items() if key not in os.environ}
        chosen = {"UCX_NET_DEVICES": devices} if devices else {}
        with _environment(defaults | chosen | self._log.settings):
            # NIXL's public wrapper fixes the progress thread's delay at 0, which spins a core.
            self._nixl = nixl = importlib.import_module(f"{nixl_package()}._bindings")
            config = nixl.nixlAgentConfig()
            config.useProgThread, config.pthrDelay = True, 100_000
            config.useListenThread = False
            config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
            self._agent = nixl.nixlAgent(name, config)
            self._backends = [self._agent.createBackend("UCX", {})]
        self._pool = pool
        self._gpu = gpu = pool.get_device()
        region = [(pool.data_ptr(), pool.nbytes, max(gpu, 0), "")]
        self._agent.registerMem(nixl.nixlRegDList(self._segment(gpu), region), self._backends)
        place = _POOL.pack(pool.data_ptr(), pool.nbytes, gpu)
        self.peer = Peer(name, place + self._agent.getLocalMD())
        self._connected: dict[str, float] = {}  # with the time of each peer's last use
        self._requests: queue.SimpleQueue[_Read | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="ucx-read", daemon=True).start()

    @property
    def name(self) -> str:
        return f"ucx/{self._log.read_lane}" if self._log.read_lane else "ucx"

    def read(self, peer: Peer, spans: Spans) -> Future[None]:
        read = _Read(peer, spans, uncancellable_future())
        self._requests.put(read)
        return read.future

    def close(self) -> None:
        self._requests.put(None)

    def _run(self) -> None:
        if self._pool.is_cuda:
            torch.cuda.set_device(self._gpu)
        pending: list[_Read] = []
        wait = _POLL_SECONDS[0]
        while True:
            try:
                if (read := self._requests.get(timeout=wait if pending else None)) is None:
                    return
                pending.append(read)
                wait = _POLL_SECONDS[0]
            except queue.Empty:
                wait = min(wait * 1.2, _POLL_SECONDS[1])
            pending = [read for read in pending if not self._advance(read)]

    def _advance(self, read: _Read) -> bool:
        """Releasing a handle does not stop its writes, so a read is kept until UCX ends it."""
        failure = None
        try:
            status = (
                self._post(read) if read.handle is None else self._agent.getXferStatus(read.handle)
            )
            if status == self._nixl.NIXL_IN_PROG:
                if read.peer.name in self._connected:
                    self._connected[read.peer.name] = time.monotonic()
                return False
        except Exception as error:  # NIXL's errors share no base of their own
            failure = TransferError(f"reading from {read.peer.name} failed: {error}")
        self._log.catch_up()
        self._clean_up(read, disconnect=failure is not None)
        if failure:
            read.future.set_exception(failure)
        else:
            read.future.set_result(None)
        return True

    def _post(self, read: _Read) -> Any:
        address, size, gpu = _POOL.unpack_from(read.peer.endpoint)
        theirs, ours, lengths = read.spans.T
        if theirs.min() < 0 or (theirs + lengths).max() > size:
            raise ValueError("the blocks are outside its pool")
        if read.peer.name not in self._connected:
            # A new peer often replaces a dead one, of which UCX would say nothing.
            for name, used_at in list(self._connected.items()):
                if time.monotonic() - used_at > _IDLE_PEER_SECONDS:
                    self._disconnect(name)
            self._agent.loadRemoteMD(read.peer.endpoint[_POOL.size :])
        self._connected[read.peer.name] = time.monotonic()
        local = self._descriptors(self._pool.data_ptr() + ours, lengths, self._gpu)
        remote = self._descriptors(address + theirs, lengths, gpu)
        read.handle = self._agent.createXferReq(
            self._nixl.NIXL_READ, local, remote, read.peer.name, b"", self._backends
        )
        return self._agent.postXferReq(read.handle, b"")

    def _descriptors(self, addresses: Spans, lengths: Spans, gpu: int) -> Any:
        rows = np.stack([addresses, lengths, np.full_like(lengths, max(gpu, 0))], axis=1)
        return self._nixl.nixlXferDList(self._segment(gpu), rows.astype(np.uint64))

    def _segment(self, gpu: int) -> Any:
        return self._nixl.DRAM_SEG if gpu < 0 else self._nixl.VRAM_SEG

    def _clean_up(self, read: _Read, disconnect: bool) -> None:
        with contextlib.suppress(Exception):  # NIXL may have dropped a lost peer by itself
            if read.handle is not None:
                self._agent.releaseXferReq(read.handle)
        if disconnect and read.handle is not None and read.peer.name in self._connected:
            self._disconnect(read.peer.name)

    def _disconnect(self, name: str) -> None:
        del self._connected[name]
        with contextlib.suppress(Exception):
            self._agent.invalidateRemoteMD(name)
