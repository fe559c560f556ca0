"""One replica's cache memory, as leases and tiers use it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from splitserve.kvcache.spec import ALL_HEADS, HeadShare
from splitserve.kvcache.tiers.tier import Bytes, Rows
from splitserve.kvtransfer.speed import ReadSpeed
from splitserve.kvtransfer.transport import Peer, is_over_tcp

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """A rank from which blocks can be read."""

    peer: Peer
    layers: range
    # Where each cache group's pool begins in the rank's memory.
    offsets: Mapping[str, int]
    heads: HeadShare = ALL_HEADS


@dataclass(frozen=True)
class ReadResult:
    # Tensor-parallel ranks may each have a copy of the same bytes. These are each copy's checksums.
    checksums: list[list[int]]
    transport: str
    # All the ranks together read this much from the lender.
    nbytes: int


class BlockMemory(Protocol):
    """The cache memory of all of a replica's ranks."""

    @property
    def sources(self) -> list[Source]:
        """How another worker reaches each rank."""

    async def checksums(self, group: str, blocks: list[int]) -> list[int]:
        """The checksums of whole blocks, which are the same under any layout.

        It raises TransferError if a rank fails.
        """

    async def read(
        self, group: str, sources: list[Source], theirs: list[int], ours: list[int]
    ) -> ReadResult:
        """Copies block `theirs[i]` to `ours[i]`, or raises TransferError.

        It ends, either way, only once no more bytes can land.
        """

    def allocate_host(self, size: int) -> Bytes:
        """Host memory to and from which blocks are copied quickest."""

    async def copy_out(self, group: str, blocks: list[int], rows: Rows) -> list[int]:
        """Copies whole blocks to the host and returns their checksums, or raises TransferError."""

    async def copy_in(self, group: str, blocks: list[int], rows: Rows) -> list[list[int]]:
        """The reverse. Like `read`, it gives each copy's checksums once no more bytes can land."""


@dataclass
class TransferStats:
    # What carried the latest transfer.
    transport: str
    # If this worker should have a faster lane than TCP, this says so, with the remedy.
    tcp_warning: str = ""
    tcp_fallbacks: int = 0
    handoffs: int = 0
    failed_handoffs: int = 0
    checksum_failures: int = 0
    transferred_bytes: int = 0
    pulls: int = 0
    failed_pulls: int = 0
    saved_blocks: int = 0
    unsaved_blocks: int = 0
    # This is the speed of reads from other workers.
    speed: ReadSpeed = field(default_factory=ReadSpeed)

    def note_read(self, transport: str) -> None:
        self.transport = transport
        if self.tcp_warning and is_over_tcp(transport):
            if not self.tcp_fallbacks:
                log.warning("%s", self.tcp_warning)
            self.tcp_fallbacks += 1
