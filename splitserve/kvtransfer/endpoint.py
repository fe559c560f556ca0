"""One replica's cache memory, as either end of a lease uses it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from splitserve.kvtransfer.transport import Peer


@dataclass(frozen=True)
class Source:
    """A rank from which blocks can be read."""

    peer: Peer
    layers: range
    # Where each cache group's pool begins in the rank's memory.
    offsets: Mapping[str, int]


@dataclass(frozen=True)
class ReadResult:
    # Each tensor-parallel rank ends up with its own copy. These are each copy's checksums.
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


@dataclass
class TransferStats:
    # What carried the latest transfer.
    transport: str
    handoffs: int = 0
    failed_handoffs: int = 0
    checksum_failures: int = 0
    transferred_bytes: int = 0
