"""Works out how much of a prompt each replica could have without computing it, and from where."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from splitserve.kvcache.places import DISK, HOST, MEMORY
from splitserve.router.store import Member
from splitserve.v1.common_pb2 import LenderOffer

# These rank the places by the effort of fetching from them. A pull from another worker counts as 1.
_EFFORT = {MEMORY: 0, HOST: 0.25, DISK: 0.5}


class Supply(NamedTuple):
    """The leading tokens of a prompt that one replica need not compute."""

    # Its cache has this many, or is about to.
    resident_tokens: int
    # It has this many once it has fetched all that it can.
    tokens: int
    # Fetching them is as much effort as pulling this many.
    effort: float
    lender: LenderOffer | None = None
    pull_seconds: float = 0


class Supplies:
    """The supplies of one prompt."""

    def __init__(self, members: Iterable[Member], hashes: Sequence[bytes]) -> None:
        self._hashes = hashes
        self._held = {member: member.index.held_blocks(hashes) for member in members}
        # A draining worker lends too.
        lenders = [member for member in self._held if member.info.lends and member.is_healthy]
        self._lender = max(lenders, key=self._merit_as_lender, default=None)

    def of(self, member: Member) -> Supply:
        own = self._own_supply(member)
        lender = self._lender
        if lender is None or not member.info.lends:
            return own
        tokens = max(self._held[lender].values()) * lender.info.block_size
        pulled = tokens - own.tokens
        speed = member.load.read_seconds_per_token
        if pulled <= 0 or not member.costs.is_reading_quicker(own.tokens, tokens, speed):
            return own
        offer = LenderOffer(worker_id=lender.id.worker, address=lender.info.address, tokens=tokens)
        return Supply(own.resident_tokens, tokens, own.effort + pulled, offer, pulled * speed)

    def _own_supply(self, member: Member) -> Supply:
        held = self._held[member]
        resident = max(held[MEMORY], member.index.expected_blocks(self._hashes))
        blocks = resident
        effort = 0.0
        for place, held_blocks in held.items():
            if held_blocks > blocks:
                effort += _EFFORT[place] * (held_blocks - blocks)
                blocks = held_blocks
        block_size = member.info.block_size
        return Supply(resident * block_size, blocks * block_size, effort * block_size)

    def _merit_as_lender(self, member: Member) -> tuple[int, ...]:
        """The longest prefix wins, then the faster place, then the less busy worker."""
        held = self._held[member].values()
        return (max(held), *held, -member.booked.requests)
