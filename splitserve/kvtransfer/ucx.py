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

# An endpoint is the pool's address, its size and its GPU or -1, followed by NIXL's metadata.
_POOL = struct.Struct("<QQq")
# Polling of a read backs off from the first wait to the longest.
_FIRST_POLL_SECONDS = 50e-6
_LONGEST_POLL_SECONDS = 5e-3
_POLL_BACKOFF = 1.2
_IDLE_PEER_SECONDS = 10
_PROGRESS_DELAY_MICROSECONDS = 100_000
_DEFAULTS = {
    # Larger segments double the speed over TCP.
    "UCX_TCP_TX_SEG_SIZE": "256k",
    "UCX_TCP_RX_SEG_SIZE": "256k",
    # Without this, UCX takes SIGHUP for itself.
    "UCX_DEBUG_SIGNO": "0",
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
        settings = {key: value for key, value in _DEFAULTS.items() if key not in os.environ}
        if devices:
            settings["UCX_NET_DEVICES"] = devices
        with _environment(settings | self._log.settings):
            # NIXL's public wrapper fixes the progress thread's delay at 0, which spins a core.
            self._nixl = importlib.import_module(f"{nixl_package()}._bindings")
            config = self._nixl.nixlAgentConfig()
            config.useProgThread = True
            config.pthrDelay = _PROGRESS_DELAY_MICROSECONDS
            config.useListenThread = False
            config.syncMode = self._nixl.NIXL_THREAD_SYNC_STRICT
            self._agent = self._nixl.nixlAgent(name, config)
            self._backends = [self._agent.createBackend("UCX", {})]
        self._pool = pool
        self._gpu = pool.get_device()
        region = (pool.data_ptr(), pool.nbytes, max(self._gpu, 0), "")
        regions = self._nixl.nixlRegDList(self._segment(self._gpu), [region])
        self._agent.registerMem(regions, self._backends)
        location = _POOL.pack(pool.data_ptr(), pool.nbytes, self._gpu)
        self.peer = Peer(name, location + self._agent.getLocalMD())
        # This has the time at which each connected peer was last used.
        self._connected: dict[str, float] = {}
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
        wait = _FIRST_POLL_SECONDS
        while True:
            try:
                read = self._requests.get(timeout=wait if pending else None)
                if read is None:
                    return
                pending.append(read)
                wait = _FIRST_POLL_SECONDS
            except queue.Empty:
                wait = min(wait * _POLL_BACKOFF, _LONGEST_POLL_SECONDS)
            pending = [read for read in pending if not self._advance(read)]

    def _advance(self, read: _Read) -> bool:
        """Posts or polls a read, and returns whether it has ended.

        Releasing a handle does not stop its writes, so a read is kept until UCX ends it.
        """
        failure = None
        try:
            if read.handle is None:
                status = self._post(read)
            else:
                status = self._agent.getXferStatus(read.handle)
            if status == self._nixl.NIXL_IN_PROG:
                if read.peer.name in self._connected:
                    self._connected[read.peer.name] = time.monotonic()
                return False
        except Exception as error:
            # NIXL's errors share no base class of their own.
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
        # NIXL may have dropped a lost peer, and its handles, by itself.
        with contextlib.suppress(Exception):
            if read.handle is not None:
                self._agent.releaseXferReq(read.handle)
        if disconnect and read.handle is not None and read.peer.name in self._connected:
            self._disconnect(read.peer.name)

    def _disconnect(self, name: str) -> None:
        del self._connected[name]
        with contextlib.suppress(Exception):
            self._agent.invalidateRemoteMD(name)
