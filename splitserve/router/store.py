"""What routers know: members, their cached blocks, booked load and hit counts."""

import math
import statistics
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from splitserve.engine.costs import StepCosts
from splitserve.engine.messages import costs_from_message
from splitserve.engine.sequence import Precedence
from splitserve.rpc.calls import OpenCalls
from splitserve.v1.registry_pb2 import ReplicaInfo, ReplicaLoad

_REMEMBERED_PROBES = 7

Key = TypeVar("Key")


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


class BookedPrompt(NamedTuple):
    precedence: Precedence
    # This is the time that computing it was predicted to take.
    seconds: float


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
    # The replica takes this many seconds to answer, by the median of its latest probes.
    delay: float = 0
    # At this time, the replica was first seen to have computed this many tokens.
    seen_working_at: float = -math.inf
    seen_computed_tokens: int = 0
    booked_here: Booking = field(default_factory=Booking)
    booked_elsewhere: Booking = field(default_factory=Booking)
    # These count this router's unfinished prompts, and its requests by their priority.
    booked_prompts: Counter[BookedPrompt] = field(default_factory=Counter)
    booked_priorities: Counter[int] = field(default_factory=Counter)
    # This many of this router's requests on a decode replica have no first token yet.
    starting_requests: int = 0
    # The prefix index has the hashes of the blocks that the replica has reported as cached.
    cached_hashes: set[bytes] = field(default_factory=set)
    # Requests in progress will bring these blocks. Each hash counts its requests.
    expected_hashes: Counter[bytes] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.id = ReplicaId(self.info.worker_id, self.info.replica)
        self.calls = OpenCalls()
        self._probe_seconds: deque[float] = deque([0] * _REMEMBERED_PROBES, _REMEMBERED_PROBES)

    def note_probe_time(self, seconds: float) -> None:
        self._probe_seconds.append(seconds)
        self.delay = statistics.median(self._probe_seconds)

    @property
    def costs(self) -> StepCosts:
        return costs_from_message(self.load.costs)

    @property
    def free_tokens(self) -> int:
        """The room in the replica's cache, counting blocks that can be evicted."""
        blocks = self.load.kv_blocks
        return (blocks.free + blocks.cached) * self.info.block_size

    @property
    def is_ready(self) -> bool:
        return self.is_healthy and not self.load.draining

    @property
    def booked(self) -> Booking:
        return self.booked_here.plus(self.booked_elsewhere)

    @property
    def streams(self) -> int:
        return self.booked.requests - self.starting_requests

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


def count_down(counts: Counter[Key], keys: Iterable[Key]) -> None:
    """Lowers each count by one. A key is removed at zero, so it is no longer `in` the counts."""
    for key in keys:
        remaining = counts.pop(key) - 1
        if remaining:
            counts[key] = remaining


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
