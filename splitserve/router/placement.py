"""Places an answer on a decode and a prefill replica, and books the load that it brings."""

from collections import Counter, deque
from collections.abc import Collection, Sequence
from itertools import count
from typing import Self

from splitserve.config import RoutingPolicyName
from splitserve.router import policy
from splitserve.router.policy import Candidate
from splitserve.router.store import Booking, Member, Store, count_down
from splitserve.v1.registry_pb2 import ROLE_DECODE, ROLE_PREFILL

_ONE_REQUEST = Booking(requests=1)
_REMEMBERED_BRANCH_POINTS = 4096


class Placement:
    """The replicas of one answer. Its load is booked on them for the length of a `with` block.

    The prompt's blocks are booked too, which sends a burst with one new prefix to one worker.
    """

    def __init__(
        self,
        store: Store,
        decode: Member,
        prefill: Member | None = None,
        hashes: Sequence[bytes] = (),
        uncached_tokens: int = 0,
    ) -> None:
        self.decode = decode
        self.prefill = prefill
        self._store = store
        self._hashes = hashes
        self._prompt_member = prefill or decode
        self._prompt_booking = Booking(queued_tokens=uncached_tokens)
        # On decode, the blocks are booked with the answer and not with the prompt.
        self._prompt_hashes = hashes if prefill else ()
        self._is_prompt_booked = False

    def __enter__(self) -> Self:
        self._store.book(self._prompt_member, self._prompt_booking, self._prompt_hashes)
        self._is_prompt_booked = True
        self._store.book(self.decode, _ONE_REQUEST, self._hashes)
        return self

    def __exit__(self, *_: object) -> None:
        self.prompt_done()
        self._store.unbook(self.decode, _ONE_REQUEST, self._hashes)

    def prompt_done(self) -> None:
        """Gives back the prompt's share of the load, once the prompt has been computed."""
        if self._is_prompt_booked:
            self._is_prompt_booked = False
            self._store.unbook(self._prompt_member, self._prompt_booking, self._prompt_hashes)


class Placer:
    def __init__(self, store: Store, policy_name: RoutingPolicyName) -> None:
        self.store = store
        self._policy_name = policy_name
        self._turns = count()
        self._branch_points = _BranchPoints()

    def place(
        self, hashes: Sequence[bytes], length: int, room: int, avoid: Collection[Member] = ()
    ) -> Placement | None:
        """Places `length` known tokens and `room` more, or returns None if no decode worker can."""
        turn = next(self._turns)

        def choose(members: list[Member], costs_of: policy.CostFunction) -> tuple[Member, int]:
            candidates = [self._candidate(member, hashes, length) for member in members]
            winner = policy.choose(self._policy_name, candidates, costs_of, turn)
            return members[winner], candidates[winner].uncached_tokens

        decode_members = self._eligible(ROLE_DECODE, length + room, avoid)
        if not decode_members:
            return None
        # Prefill is not given the prompt's last token, which decode runs itself.
        prefill_members = self._eligible(ROLE_PREFILL, length - 1, avoid)
        if prefill_members:
            prefill, uncached_tokens = choose(prefill_members, policy.prefill_costs)
            decode, _ = choose(decode_members, policy.decode_costs)
        else:
            prefill = None
            decode, uncached_tokens = choose(decode_members, policy.lone_decode_costs)
        cached_blocks = (prefill or decode).cached_blocks(hashes)
        if cached_blocks:
            self._branch_points.note(hashes[cached_blocks - 1])
        return Placement(self.store, decode, prefill, hashes, uncached_tokens)

    def _eligible(self, role: int, tokens: int, avoid: Collection[Member]) -> list[Member]:
        return [
            member
            for member in self.store.members.values()
            if member.info.role == role
            and member.info.max_model_len >= tokens
            and member.is_ready
            and member not in avoid
        ]

    def _candidate(self, member: Member, hashes: Sequence[bytes], length: int) -> Candidate:
        cached_blocks = member.cached_blocks(hashes)
        sharers = 0
        if cached_blocks:
            last_hash = hashes[cached_blocks - 1]
            in_progress = member.expected_hashes.get(last_hash, 0)
            sharers = max(in_progress, self._branch_points.counts.get(last_hash, 0))
        block_size = member.info.block_size
        blocks = member.load.kv_blocks
        booked = member.booked
        return Candidate(
            prompt_tokens=length,
            uncached_tokens=length - cached_blocks * block_size,
            queued_tokens=booked.queued_tokens,
            requests=booked.requests,
            sharers=sharers,
            free_tokens=(blocks.free + blocks.cached) * block_size,
        )


class _BranchPoints:
    """Counts recent prompts by the last block that they found in a cache.

    A conversation branches off at a new block each turn, and a system prompt at the same one each
    time, so a high count marks a prefix that many requests share.
    """

    def __init__(self) -> None:
        self.counts: Counter[bytes] = Counter()
        self._recent: deque[bytes] = deque()

    def note(self, block_hash: bytes) -> None:
        self.counts[block_hash] += 1
        self._recent.append(block_hash)
        if len(self._recent) > _REMEMBERED_BRANCH_POINTS:
            count_down(self.counts, [self._recent.popleft()])
