"""The calls into NIXL."""

import contextlib
import struct
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from splitserve.kvtransfer.nixl_libraries import load_bindings, nixl_package
from splitserve.kvtransfer.transport import Peer, Spans, TransferError
from splitserve.kvtransfer.ucx_log import UcxLog
from splitserve.kvtransfer.ucx_settings import ucx_environment, ucx_settings

# An endpoint is the pool's address, its size and its GPU or -1, followed by NIXL's metadata.
_REGION = struct.Struct("<QQq")
# An event wakes UCX's progress thread. libfabric's sleeps this long between polls, whatever comes.
_PROGRESS_DELAY_MICROSECONDS = {"ucx": 100_000, "libfabric": 500}


class NixlBackend(NamedTuple):
    """The library that NIXL moves bytes with. The other fields are for UCX."""

    name: Literal["ucx", "libfabric"]
    network_devices: str | None = None
    ports: range | None = None


class Region(NamedTuple):
    """Memory that is registered with NIXL."""

    address: int
    size: int
    # This is -1 for the host's memory.
    gpu: int

    @classmethod
    def of_peer(cls, peer: Peer) -> Self:
        return cls(*_REGION.unpack_from(peer.endpoint))


class NixlAgent:
    """Exposes one pool, and reads from peers. Each failure is raised as a TransferError."""

    def __init__(self, name: str, pool: Tensor, backend: NixlBackend) -> None:
        package = nixl_package()
        assert package
        # Over libfabric, NIXL may try for ever to post to a peer that has left.
        self.notices_lost_peers = backend.name == "ucx"
        self.log = UcxLog.start()
        with ucx_environment(ucx_settings(pool.device, backend.network_devices, backend.ports)):
            self._nixl = load_bindings(package)
            config = self._nixl.nixlAgentConfig()
            config.useProgThread = True
            config.pthrDelay = _PROGRESS_DELAY_MICROSECONDS[backend.name]
            config.useListenThread = False
            config.syncMode = self._nixl.NIXL_THREAD_SYNC_STRICT
            self._agent = self._nixl.nixlAgent(name, config)
            self._backends = [self._agent.createBackend(backend.name.upper(), {})]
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
