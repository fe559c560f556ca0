"""The calls into NIXL, and the settings that UCX is started with."""

import contextlib
import importlib
import os
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from splitserve.kvtransfer.transport import Peer, Spans, TransferError
from splitserve.kvtransfer.ucx_log import UcxLog

# An endpoint is the pool's address, its size and its GPU or -1, followed by NIXL's metadata.
_REGION = struct.Struct("<QQq")
_PROGRESS_DELAY_MICROSECONDS = 100_000
_DEFAULTS = {
    # Larger segments double the speed over TCP.
    "UCX_TCP_TX_SEG_SIZE": "256k",
    "UCX_TCP_RX_SEG_SIZE": "256k",
    # UCX otherwise connects with a blocking call. If it has picked an interface that drops packets,
    # that stops the reads from all peers for two minutes.
    "UCX_TCP_CONN_NB": "y",
    # Without this, UCX takes SIGHUP for itself.
    "UCX_DEBUG_SIGNO": "0",
}
# UCX warns of these as unused where its CUDA module is not loaded.
_CUDA_DEFAULTS = {
    # UCX otherwise reads through CUDA IPC only where it finds an NVLink, and over TCP elsewhere.
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
    # UCX's cache keeps a peer's whole pool mapped until this process ends. The pool of a worker
    # that has died would then stay allocated, and leave no room for the worker to restart.
    "UCX_CUDA_IPC_CACHE": "n",
}


def ucx_settings(device: torch.device, network_devices: str | None) -> dict[str, str]:
    """The variables to start UCX with. One that the user has set overrides its default here."""
    uses_cuda = device.type == "cuda" and not torch.version.hip
    defaults = _DEFAULTS | _CUDA_DEFAULTS if uses_cuda else _DEFAULTS
    settings = {name: value for name, value in defaults.items() if name not in os.environ}
    if network_devices:
        settings["UCX_NET_DEVICES"] = network_devices
    return settings


class Region(NamedTuple):
    """Memory that is registered with NIXL."""

    address: int
    size: int
    # This is -1 for the host's memory.
    gpu: int

    @classmethod
    def of_peer(cls, peer: Peer) -> Self:
        return cls(*_REGION.unpack_from(peer.endpoint))


class UcxAgent:
    """Exposes one pool, and reads from peers. Each failure is raised as a TransferError."""

    def __init__(self, package: str, name: str, pool: Tensor, network_devices: str | None) -> None:
        self.log = UcxLog.start()
        with _environment(ucx_settings(pool.device, network_devices) | self.log.settings):
            # NIXL's public wrapper fixes the progress thread's delay at 0, which spins a core.
            self._nixl = importlib.import_module(f"{package}._bindings")
            config = self._nixl.nixlAgentConfig()
            config.useProgThread = True
            config.pthrDelay = _PROGRESS_DELAY_MICROSECONDS
            config.useListenThread = False
            config.syncMode = self._nixl.NIXL_THREAD_SYNC_STRICT
            self._agent = self._nixl.nixlAgent(name, config)
            self._backends = [self._agent.createBackend("UCX", {})]
        # NIXL has only the addresses of these, so they are kept alive here.
        self._registered: list[Tensor] = []
        self.pool = self._register(pool)
        self.peer = Peer(name, _REGION.pack(*self.pool) + self._agent.getLocalMD())
        # Nothing uses this byte, so a read that may never end can be aimed at it.
        self.scratch = self._register(pool.new_empty(1))

    def enter_thread(self) -> None:
        if self.pool.gpu >= 0:
            torch.cuda.set_device(self.pool.gpu)

    def connect(self, peer: Peer) -> None:
        with _as_transfer_error():
            self._agent.loadRemoteMD(peer.endpoint[_REGION.size :])

    def disconnect(self, peer: Peer) -> None:
        """Lets go of the peer's memory. No transfer from it may be in flight."""
        # NIXL may have dropped a lost peer by itself.
        with contextlib.suppress(Exception):
            self._agent.invalidateRemoteMD(peer.name)

    @contextlib.contextmanager
    def reading(self, peer: Peer, target: Region, spans: Spans) -> Iterator[int]:
        """Posts a transfer, and gives its handle. Leaving the block does not stop its writes."""
        theirs, ours, lengths = spans.T
        with _as_transfer_error():
            local = self._descriptors(target, ours, lengths)
            remote = self._descriptors(Region.of_peer(peer), theirs, lengths)
            handle = self._agent.createXferReq(
                self._nixl.NIXL_READ, local, remote, peer.name, b"", self._backends
            )
        try:
            with _as_transfer_error():
                self._agent.postXferReq(handle, b"")
            yield handle
        finally:
            with contextlib.suppress(Exception):
                self._agent.releaseXferReq(handle)

    def is_in_flight(self, handle: int) -> bool:
        with _as_transfer_error():
            return bool(self._agent.getXferStatus(handle) == self._nixl.NIXL_IN_PROG)

    def wait_for_device(self) -> None:
        """Waits for the copies that UCX has queued on the GPU, which outlast their connection."""
        if self.pool.gpu >= 0:
            torch.cuda.synchronize(self.pool.gpu)

    def _register(self, memory: Tensor) -> Region:
        region = Region(memory.data_ptr(), memory.nbytes, memory.get_device())
        row = (region.address, region.size, max(region.gpu, 0), "")
        self._agent.registerMem(
            self._nixl.nixlRegDList(self._segment(region), [row]), self._backends
        )
        self._registered.append(memory)
        return region

    def _descriptors(self, region: Region, offsets: Spans, lengths: Spans) -> Any:
        devices = np.full_like(lengths, max(region.gpu, 0))
        rows = np.stack([region.address + offsets, lengths, devices], axis=1)
        return self._nixl.nixlXferDList(self._segment(region), rows.astype(np.uint64))

    def _segment(self, region: Region) -> Any:
        return self._nixl.DRAM_SEG if region.gpu < 0 else self._nixl.VRAM_SEG


@contextlib.contextmanager
def _as_transfer_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # NIXL's errors share no base class of their own.
        raise TransferError(str(error)) from None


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
