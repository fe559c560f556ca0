"""What routers know: members, their cached blocks, booked load and hit counts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from splitserve.v1.registry_pb2 import ReplicaInfo, ReplicaLoad


class ReplicaId(NamedTuple):
    worker: str
    replica: int


@dataclass
class Member:
    info: ReplicaInfo
    load: ReplicaLoad  # as last reported
    # Booked at dispatch, since reports come too late for a burst.
    requests: int = 0
    queued_tokens: int = 0

    @property
    def id(self) -> ReplicaId:
        return ReplicaId(self.info.worker_id, self.info.replica)


class Store(Protocol):
    """Every call is answered from the router's own memory, so none can hold up a request."""

    prompt_tokens: int
    hit_tokens: int

    @property
    def members(self) -> Mapping[ReplicaId, Member]: ...

    def join(self, member: Member) -> None:
        """Replaces a member of the same id, and forgets that one's blocks."""

    def leave(self, member: Member) -> None: ...

    def report(
        self, member: Member, load: ReplicaLoad, stored: Iterable[bytes], evicted: Iterable[bytes]
    ) -> None: ...

    def cached_blocks(self, hashes: Sequence[bytes]) -> dict[ReplicaId, int]:
        """How many leading blocks of a prompt each member holds."""

    def book(self, member: Member, requests: int = 0, queued_tokens: int = 0) -> None:
        """Negative amounts take a booking back."""

    def count_hits(self, prompt_tokens: int, hit_tokens: int) -> None: ...


class MemoryStore:
    def __init__(self) -> None:
        self.members: dict[ReplicaId, Member] = {}
        self.prompt_tokens = 0
        self.hit_tokens = 0
        self._blocks: dict[ReplicaId, set[bytes]] = {}

    def join(self, member: Member) -> None:
        self.members[member.id] = member
        self._blocks[member.id] = set()

    def leave(self, member: Member) -> None:
        if self.members.get(member.id) is member:  # it may have rejoined before its old call ended
            del self.members[member.id], self._blocks[member.id]

    def report(
        self, member: Member, load: ReplicaLoad, stored: Iterable[bytes], evicted: Iterable[bytes]
    ) -> None:
        if self.members.get(member.id) is member:
            member.load = load
            self._blocks[member.id].update(stored)
            self._blocks[member.id].difference_update(evicted)

    def cached_blocks(self, hashes: Sequence[bytes]) -> dict[ReplicaId, int]:
        return {
            replica: next((i for i, name in enumerate(hashes) if name not in held), len(hashes))
            for replica, held in self._blocks.items()
        }

    def book(self, member: Member, requests: int = 0, queued_tokens: int = 0) -> None:
        member.requests += requests
        member.queued_tokens += queued_tokens

    def count_hits(self, prompt_tokens: int, hit_tokens: int) -> None:
        self.prompt_tokens += prompt_tokens
        self.hit_tokens += hit_tokens
