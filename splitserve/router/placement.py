"""Places an answer on a decode and a prefill replica, and books the load that it brings."""

from collections import Counter, deque
from collections.abc import Collection, Sequence
from itertools import count
from typing import Self

from splitserve.config import RoutingPolicyName
from splitserve.router import policy
from splitserve.router.policy import Candidate, Costs
from splitserve.router.store import Booking, Member, Store
from splitserve.v1.registry_pb2 import ROLE_DECODE, ROLE_PREFILL


class Placement:
    """Its bookings last until the `with` block ends."""

    def __init__(
        self,
        store: Store,
        decode: Member,
        prefill: Member | None = None,
        hashes: Sequence[bytes] = (),
        uncached_tokens: int = 0,
    ) -> None:
        self.decode, self.prefill = decode, prefill
        self._store = store
        # Booking the blocks too sends a burst with one new prefix to one worker.
        queued = Booking(queued_tokens=uncached_tokens)
        self._for_prompt = [(prefill, queued, hashes) if prefill else (decode, queued, ())]
        self._for_answer = decode, Booking(requests=1), hashes

    def __enter__(self) -> Self:
        for booking in (*self._for_prompt, self._for_answer):
            self._store.book(*booking)
        return self

    def __exit__(self, *_: object) -> None:
        self.prompt_done()
        self._store.unbook(*self._for_answer)

    def prompt_done(self) -> None:
        if self._for_prompt:
            self._store.unbook(*self._for_prompt.pop())


class Placer:
    def __init__(self, store: Store, policy_name: RoutingPolicyName) -> None:
        self.store = store
        self._policy = policy_name
        self._turns = count()
        self._forks = _Forks()

    def place(
        self, hashes: Sequence[bytes], length: int, room: int, avoid: Collection[Member] = ()
    ) -> Placement | None:
        """For `length` known tokens and `room` more. None if no decode worker can take them."""
        turn = next(self._turns)

        def best(role: int, tokens: int, costs: Costs) -> tuple[Member | None, int]:
            able = [
                member
                for member in self.store.members.values()
                if member.info.role == role and member.info.max_model_len >= tokens
                if member.is_ready and member not in avoid
            ]
            if not able:
                return None, 0
            candidates = [self._candidate(member, hashes, length) for member in able]
            winner = policy.choose(self._policy, candidates, costs, turn)
            return able[winner], candidates[winner].uncached_tokens

        prefill, to_prefill = best(ROLE_PREFILL, length - 1, policy.prefill_costs)
        costs = policy.decode_costs if prefill else policy.lone_decode_costs
        decode, to_fetch = best(ROLE_DECODE, length + room, costs)
        if decode is None:
            return None
        if cached := (prefill or decode).cached_blocks(hashes):
            self._forks.note(hashes[cached - 1])
        return Placement(self.store, decode, prefill, hashes, to_prefill if prefill else to_fetch)

    def _candidate(self, member: Member, hashes: Sequence[bytes], length: int) -> Candidate:
        blocks, size, booked = member.load.kv_blocks, member.info.block_size, member.booked
        sharers = 0
        if cached := member.cached_blocks(hashes):
            last = hashes[cached - 1]
            sharers = max(member.expected_blocks.get(last, 0), self._forks.counts.get(last, 0))
        return Candidate(
            length,
            length - cached * size,
            booked.queued_tokens,
            booked.requests,
            sharers,
            (blocks.free + blocks.cached) * size,
        )


class _Forks:
    """The blocks after which recent prompts left the cache.

    A conversation leaves at a new block each turn, and a system prompt at the same one each time.
    """

    REMEMBERED = 4096

    def __init__(self) -> None:
        self.counts: Counter[bytes] = Counter()
        self._order: deque[bytes] = deque()

    def note(self, block: bytes) -> None:
        self.counts[block] += 1
        self._order.append(block)
        if len(self._order) > self.REMEMBERED:
            oldest = self._order.popleft()
            if others := self.counts.pop(oldest) - 1:
                self.counts[oldest] = others
