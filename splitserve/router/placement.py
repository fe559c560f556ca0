"""Places a prompt on a decode and a prefill replica, and books the load that it brings."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

from splitserve.router import policy
from splitserve.router.policy import Candidate, PolicyName
from splitserve.router.request import Job
from splitserve.router.store import Member, Store
from splitserve.v1.registry_pb2 import ROLE_DECODE, ROLE_PREFILL


class UnavailableError(Exception):
    """No worker can take the request now, though one may later."""


@dataclass
class Placement:
    store: Store
    decode: Member
    prefill: Member | None = None
    queued_tokens: int = 0

    def prompt_done(self) -> None:
        if self.prefill and self.queued_tokens:
            self.store.book(self.prefill, queued_tokens=-self.queued_tokens)
            self.queued_tokens = 0


class Placer:
    def __init__(self, store: Store, policy_name: PolicyName) -> None:
        self._store = store
        self._policy = policy_name
        self._turns = count()

    @contextmanager
    def place(self, job: Job) -> Iterator[Placement]:
        store, turn, length = self._store, next(self._turns), len(job.prompt)
        cached = store.cached_blocks(job.hashes)

        def uncached(member: Member) -> int:
            return length - cached[member.id] * member.info.block_size

        def best(role: int, tokens: int, cost: Callable[[Candidate], float]) -> Member | None:
            able = [
                member
                for member in store.members.values()
                if member.info.role == role and member.info.max_model_len >= tokens
            ]
            candidates = [_candidate(member, uncached(member)) for member in able]
            return able[policy.choose(self._policy, candidates, cost, turn)] if able else None

        decode = best(ROLE_DECODE, length + job.least_room, policy.decode_cost)
        if decode is None:
            raise UnavailableError("No decode worker that fits this request is ready.")
        placement = Placement(store, decode, best(ROLE_PREFILL, length - 1, policy.prefill_cost))
        if placement.prefill:
            placement.queued_tokens = uncached(placement.prefill)
            store.book(placement.prefill, queued_tokens=placement.queued_tokens)
        store.book(decode, requests=job.answers)
        try:
            yield placement
        finally:
            placement.prompt_done()
            store.book(decode, requests=-job.answers)


def _candidate(member: Member, uncached_tokens: int) -> Candidate:
    blocks = member.load.kv_blocks
    free_tokens = (blocks.free + blocks.cached) * member.info.block_size
    return Candidate(uncached_tokens, member.queued_tokens, member.requests, free_tokens)
