"""What routers know: members, their cached blocks, booked load and hit counts."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from splitserve.rpc.calls import OpenCalls
from splitserve.v1.registry_pb2 import ReplicaInfo, ReplicaLoad


class ReplicaId(NamedTuple):
    worker: str
    replica: int


class Booking(NamedTuple):
    """Load that is counted at dispatch, since workers' reports come too late for a burst."""

    requests: int = 0
    queued_tokens: int = 0

    def plus(self, other: "Booking") -> "Booking":
        return Booking(self.requests + other.requests, self.queued_tokens + other.queued_tokens)

    def minus(self, other: "Booking") -> "Booking":
        return Booking(self.requests - other.requests, self.queued_tokens - other.queued_tokens)


@dataclass(eq=False)
class Member:
    """A router's view of one replica of a worker."""

    info: ReplicaInfo
    # This is the load as the replica last reported it.
    load: ReplicaLoad
    # A direct member reports to this router. A remote one is known only through another router.
    is_direct: bool = True
    is_healthy: bool = True
    # The latest probe that the replica answered was sent at this time, by `time.monotonic`.
    probed_at: float = -math.inf
    booked_here: Booking = field(default_factory=Booking)
    booked_elsewhere: Booking = field(default_factory=Booking)
    # The prefix index has the hashes of the blocks that the replica has reported as cached.
    cached_hashes: set[bytes] = field(default_factory=set)
    # Requests in progress will bring these blocks. Each hash counts its requests.
    expected_hashes: Counter[bytes] = field(default_factory=Counter)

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
        """Counts the leading blocks of a prompt that the replica has, or is about to have."""
        cached = _prefix_length(hashes, self.cached_hashes)
        expected = _prefix_length(hashes, self.expected_hashes)
        return max(cached, expected)


def _prefix_length(hashes: Sequence[bytes], held: Container[bytes]) -> int:
    """A cache evicts a prompt's tail first, so bisection finds the last block that it holds."""
    if not hashes or hashes[0] not in held:
        return 0
    missing_at_end = bisect_left(hashes[::-1], True, key=held.__contains__)
    return len(hashes) - missing_at_end


def count_down(counts: Counter[bytes], hashes: Iterable[bytes]) -> None:
    """Lowers each count by one. A hash is removed at zero, so it is no longer `in` the counts."""
    for block_hash in hashes:
        remaining = counts.pop(block_hash) - 1
        if remaining:
            counts[block_hash] = remaining


class Store(Protocol):
    """Every call is answered from the router's own memory, so none can hold up a request."""

    prompt_tokens: int
    hit_tokens: int

    @property
    def members(self) -> Mapping[ReplicaId, Member]: ...

    def join(self, member: Member) -> None:
        """Adds a member, in place of any with the same id."""

    def leave(self, member: Member) -> None: ...

    def report(
        self, member: Member, load: ReplicaLoad, stored: Iterable[bytes], evicted: Iterable[bytes]
    ) -> None: ...

    def book(self, member: Member, booking: Booking, hashes: Sequence[bytes] = ()) -> None: ...

    def unbook(self, member: Member, booking: Booking, hashes: Sequence[bytes] = ()) -> None: ...

    def count_hits(self, prompt_tokens: int, hit_tokens: int) -> None: ...

    def is_vouched_for(self, member: Member) -> bool:
        """Whether some router still has it as a direct member."""


class MemoryStore:
    """The store of a router that shares nothing."""

    def __init__(self) -> None:
        self.members: dict[ReplicaId, Member] = {}
        self.prompt_tokens = 0
        self.hit_tokens = 0

    def join(self, member: Member) -> None:
        self.members[member.id] = member

    def leave(self, member: Member) -> None:
        # The replica may have joined again, as a new member, before its old call ended.
        if self.members.get(member.id) is member:
            del self.members[member.id]

    def report(
        self, member: Member, load: ReplicaLoad, stored: Iterable[bytes], evicted: Iterable[bytes]
    ) -> None:
        member.load = load
        member.cached_hashes.update(stored)
        member.cached_hashes.difference_update(evicted)

    def book(self, member: Member, booking: Booking, hashes: Sequence[bytes] = ()) -> None:
        member.booked_here = member.booked_here.plus(booking)
        member.expected_hashes.update(hashes)

    def unbook(self, member: Member, booking: Booking, hashes: Sequence[bytes] = ()) -> None:
        member.booked_here = member.booked_here.minus(booking)
        count_down(member.expected_hashes, hashes)

    def count_hits(self, prompt_tokens: int, hit_tokens: int) -> None:
        self.prompt_tokens += prompt_tokens
        self.hit_tokens += hit_tokens

    def is_vouched_for(self, member: Member) -> bool:
        return member.is_direct
