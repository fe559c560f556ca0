"""What routers know: members, their cached blocks, booked load and hit counts."""

import math
import statistics
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from splitserve.engine.costs import StepCosts
from splitserve.engine.messages import costs_from_message
from splitserve.engine.sequence import Precedence
from splitserve.kvcache.blocks import count_down
from splitserve.kvcache.places import MEMORY
from splitserve.router.prefix_index import PrefixIndex
from splitserve.rpc.calls import OpenCalls
from splitserve.v1.registry_pb2 import ReplicaInfo, ReplicaLoad

_REMEMBERED_PROBES = 7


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
    # The replica had switched roles this many times when `info.role` was set.
    role_switches: int = 0
    index: PrefixIndex = field(default_factory=PrefixIndex)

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


class Store(Protocol):
    """Every call is answered from the router's own memory, so none can hold up a request."""

    # The keys are `hits.FIELDS`.
    hit_counts: Counter[str]

    @property
    def members(self) -> Mapping[ReplicaId, Member]: ...

    def join(self, member: Member) -> None:
        """Adds a member, in place of any with the same id."""

    def leave(self, member: Member) -> None: ...

    def report(
        self,
        member: Member,
        load: ReplicaLoad,
        stored: Iterable[bytes],
        evicted: Iterable[bytes],
        place: str = MEMORY,
    ) -> None: ...

    def book(self, member: Member, booking: Booking, hashes: Sequence[bytes] = ()) -> None: ...

    def unbook(self, member: Member, booking: Booking, hashes: Sequence[bytes] = ()) -> None: ...

    def count_hits(self, counts: Mapping[str, int]) -> None: ...

    def is_vouched_for(self, member: Member) -> bool:
        """Whether some router still has it as a direct member."""


class MemoryStore:
    """The store of a router that shares nothing."""

    def __init__(self) -> None:
        self.members: dict[ReplicaId, Member] = {}
        self.hit_counts: Counter[str] = Counter()

    def join(self, member: Member) -> None:
        self.members[member.id] = member

    def leave(self, member: Member) -> None:
        # The replica may have joined again, as a new member, before its old call ended.
        if self.members.get(member.id) is member:
            del self.members[member.id]

    def report(
        self,
        member: Member,
        load: ReplicaLoad,
        stored: Iterable[bytes],
        evicted: Iterable[bytes],
        place: str = MEMORY,
    ) -> None:
        member.load = load
        member.index.update(place, stored, evicted)

    def book(self, member: Member, booking: Booking, hashes: Sequence[bytes] = ()) -> None:
        member.booked_here = member.booked_here.plus(booking)
        member.index.expected.update(hashes)

    def unbook(self, member: Member, booking: Booking, hashes: Sequence[bytes] = ()) -> None:
        member.booked_here = member.booked_here.minus(booking)
        count_down(member.index.expected, hashes)

    def count_hits(self, counts: Mapping[str, int]) -> None:
        self.hit_counts.update(counts)

    def is_vouched_for(self, member: Member) -> bool:
        return member.is_direct
