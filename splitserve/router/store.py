"""What routers know: members, their cached blocks, booked load and hit counts."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from splitserve.rpc.calls import OpenCalls
from splitserve.v1.registry_pb2 import ReplicaInfo, ReplicaLoad


class ReplicaId(NamedTuple):
    worker: str
    replica: int


class Booking(NamedTuple):
    """Load that is counted at dispatch, since reports come too late for a burst."""

    requests: int = 0
    queued_tokens: int = 0

    def plus(self, other: "Booking", times: int = 1) -> "Booking":
        return Booking(self[0] + times * other[0], self[1] + times * other[1])


@dataclass(eq=False)
class Member:
    info: ReplicaInfo
    load: ReplicaLoad  # as last reported
    is_direct: bool = True  # it reports to this router, and is not only known through another
    is_healthy: bool = True
    booked_here: Booking = field(default_factory=Booking)
    booked_elsewhere: Booking = field(default_factory=Booking)
    blocks: set[bytes] = field(default_factory=set)
    expected_blocks: Counter[bytes] = field(default_factory=Counter)  # of requests in progress

    def __post_init__(self) -> None:
        self.id = ReplicaId(self.info.worker_id, self.info.replica)
        self.calls = OpenCalls()

    @property
    def is_ready(self) -> bool:
        return self.is_healthy and not self.load.draining

    @property
    def booked(self) -> Booking:
        return self.booked_here.plus(self.booked_elsewhere)

    def cached_blocks(self, hashes: Sequence[bytes]) -> int:
        """How many leading blocks of a prompt it has. It bisects, as caches evict tails first."""
        backward, found = hashes[::-1], 0
        for names in (self.blocks, self.expected_blocks):
            if hashes and hashes[0] in names:
                absent = bisect_left(backward, True, key=names.__contains__)
                found = max(found, len(hashes) - absent)
        return found


class Store(Protocol):
    """Every call is answered from the router's own memory, so none can hold up a request."""

    prompt_tokens: int
    hit_tokens: int

    @property
    def members(self) -> Mapping[ReplicaId, Member]: ...

    def join(self, member: Member) -> None:
        """Replaces a member of the same id."""

    def leave(self, member: Member) -> None: ...

    def report(
        self, member: Member, load: ReplicaLoad, stored: Iterable[bytes], evicted: Iterable[bytes]
    ) -> None: ...

    def book(self, member: Member, booking: Booking, blocks: Sequence[bytes] = ()) -> None: ...

    def unbook(self, member: Member, booking: Booking, blocks: Sequence[bytes] = ()) -> None: ...

    def count_hits(self, prompt_tokens: int, hit_tokens: int) -> None: ...

    def is_vouched_for(self, member: Member) -> bool:
        """Some router still has it as a direct member."""


class MemoryStore:
    def __init__(self) -> None:
        self.members: dict[ReplicaId, Member] = {}
        self.prompt_tokens = 0
        self.hit_tokens = 0

    def join(self, member: Member) -> None:
        self.members[member.id] = member

    def leave(self, member: Member) -> None:
        if self.members.get(member.id) is member:  # it may have rejoined before its old call ended
            del self.members[member.id]

    def report(
        self, member: Member, load: ReplicaLoad, stored: Iterable[bytes], evicted: Iterable[bytes]
    ) -> None:
        member.load = load
        member.blocks.update(stored)
        member.blocks.difference_update(evicted)

    def book(self, member: Member, booking: Booking, blocks: Sequence[bytes] = ()) -> None:
        member.booked_here = member.booked_here.plus(booking)
        member.expected_blocks.update(blocks)

    def unbook(self, member: Member, booking: Booking, blocks: Sequence[bytes] = ()) -> None:
        member.booked_here = member.booked_here.plus(booking, -1)
        expected = member.expected_blocks
        for name in blocks:
            if others := expected.pop(name) - 1:
                expected[name] = others

    def count_hits(self, prompt_tokens: int, hit_tokens: int) -> None:
        self.prompt_tokens += prompt_tokens
        self.hit_tokens += hit_tokens

    def is_vouched_for(self, member: Member) -> bool:
        return member.is_direct
