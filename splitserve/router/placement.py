"""Places an answer on a decode and a prefill replica, and books the load that it brings."""

import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from itertools import count
from typing import NamedTuple, Self

from splitserve.config import LatencyTargets, RoutingPolicyName
from splitserve.engine.sequence import DEFAULT_PRECEDENCE, Precedence
from splitserve.kvcache.blocks import count_down
from splitserve.router import forecast, pace, policy
from splitserve.router.forecast import Forecast
from splitserve.router.offered_load import OfferedLoad
from splitserve.router.policy import Candidate
from splitserve.router.scaling import Scaling
from splitserve.router.store import BookedPrompt, Booking, Member, Store
from splitserve.router.supply import Supplies, Supply
from splitserve.v1.common_pb2 import LenderOffer
from splitserve.v1.registry_pb2 import ROLE_DECODE, ROLE_PREFILL
from splitserve.v1.router_pb2 import WorkerNeed

_ONE_REQUEST = Booking(requests=1)
_REMEMBERED_BRANCH_POINTS = 4096
_REMEMBERED_ANSWERS = 64
_NO_TARGETS = LatencyTargets()


class Demand(NamedTuple):
    """What placing needs to know of an answer."""

    # These are the hashes of the blocks that a cache could supply, of `length` known tokens.
    hashes: Sequence[bytes] = ()
    length: int = 0
    # A worker must have room for this many more.
    room: int = 1
    precedence: Precedence = DEFAULT_PRECEDENCE


class _PromptPlan(NamedTuple):
    """One way to get a prompt computed."""

    member: Member
    uncached_tokens: int
    prompt: BookedPrompt
    supply: Supply


class Placement:
    """The replicas of one answer. Its load is booked on them for the length of a `with` block.

    The prompt's blocks are booked too, which sends a burst with one new prefix to one worker.
    """

    def __init__(
        self,
        store: Store,
        demand: Demand,
        decode: Member,
        plan: _PromptPlan | None = None,
        decode_lender: LenderOffer | None = None,
    ) -> None:
        self.demand = demand
        self.decode = decode
        self.prefill = plan.member if plan and plan.member is not decode else None
        # Each of the two may pull a prefix from another worker.
        self.decode_lender = decode_lender
        self.prefill_lender = plan.supply.lender if plan and self.prefill else None
        self.prompt = plan.prompt if plan else None
        self.uncached_tokens = plan.uncached_tokens if plan else 0
        self._store = store
        self._plan = plan
        # On decode, the blocks are booked with the answer and not with the prompt.
        self._prompt_hashes = demand.hashes if self.prefill else ()

    def __enter__(self) -> Self:
        if plan := self._plan:
            booking = Booking(queued_tokens=plan.uncached_tokens)
            self._store.book(plan.member, booking, self._prompt_hashes)
            plan.member.booked_prompts[plan.prompt] += 1
            self.decode.starting_requests += 1
        self._store.book(self.decode, _ONE_REQUEST, self.demand.hashes)
        self.decode.booked_priorities[self.demand.precedence.priority] += 1
        return self

    def __exit__(self, *_: object) -> None:
        self.prompt_done()
        self._store.unbook(self.decode, _ONE_REQUEST, self.demand.hashes)
        count_down(self.decode.booked_priorities, [self.demand.precedence.priority])

    def prompt_done(self) -> None:
        """Gives back the prompt's share of the load, once the prompt has been computed."""
        if plan := self._plan:
            self._plan = None
            booking = Booking(queued_tokens=plan.uncached_tokens)
            self._store.unbook(plan.member, booking, self._prompt_hashes)
            count_down(plan.member.booked_prompts, [plan.prompt])
            self.decode.starting_requests -= 1


class Placer:
    def __init__(
        self,
        store: Store,
        policy_name: RoutingPolicyName,
        targets: LatencyTargets = _NO_TARGETS,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.store = store
        self.targets = targets
        self._policy_name = policy_name
        self._clock = clock
        self.offered = OfferedLoad(clock)
        self._scaling = Scaling(targets, clock)
        self._turns = count()
        self._branch_points = _BranchPoints()
        self._answer_lengths: deque[int] = deque(maxlen=_REMEMBERED_ANSWERS)

    def place(self, demand: Demand, avoid: Collection[Member] = ()) -> Placement | None:
        """Returns None if no decode worker can take the answer."""
        turn = next(self._turns)
        supplies = Supplies(self.store.members.values(), demand.hashes)

        def choose(
            members: list[Member], costs_of: policy.CostFunction, reference: pace.Reference
        ) -> _PromptPlan:
            paces = pace.paces(members, reference, self._clock())
            supplied = [supplies.of(member) for member in members]
            candidates = [
                self._candidate(demand, *each)
                for each in zip(members, supplied, paces, strict=True)
            ]
            winner = policy.choose(self._policy_name, candidates, costs_of, turn)
            return _plan(members[winner], demand, supplied[winner])

        decode_members = self._eligible(ROLE_DECODE, demand.length + demand.room, avoid)
        if not decode_members:
            return None
        # Prefill is not given the prompt's last token, which decode runs itself.
        prefill_members = self._eligible(ROLE_PREFILL, demand.length - 1, avoid)
        if prefill_members:
            handoff = choose(prefill_members, policy.prefill_costs, pace.short_prompt)
            local = choose(decode_members, policy.decode_costs, pace.short_answer)
            plan = local if self._is_better_kept_local(local, handoff, demand) else handoff
        else:
            # These workers time a prompt for every request, but may not have timed an answer.
            local = choose(decode_members, policy.lone_decode_costs, pace.short_prompt)
            plan = local
        if branch_point := _last_hash(plan.member, demand, plan.supply):
            self._branch_points.note(branch_point)
        return Placement(self.store, demand, local.member, plan, local.supply.lender)

    def forecast(self, placement: Placement) -> Forecast:
        """The time to first token of a placement that has not been booked yet."""
        assert placement.prompt
        decode = placement.decode
        demand = placement.demand
        if placement.prefill:
            prompt = forecast.forecast_prompt(placement.prefill, placement.prompt)
        else:
            prompt = forecast.forecast_local_prompt(decode, placement.prompt, self.targets)
        lengths = self._answer_lengths or [demand.room]
        answer_tokens = sum(lengths) / len(lengths)
        priority = demand.precedence.priority
        return forecast.with_first_step(prompt, decode, priority, demand.length, answer_tokens)

    def note_answer(self, tokens: int) -> None:
        """The lengths of finished answers tell how soon a full decode worker will have room."""
        self._answer_lengths.append(tokens)
        self.offered.note_answer(tokens)

    def note_request(self, placement: Placement, answers: int, max_tokens: int) -> None:
        """Counts a new request as offered load. Its prompt is priced as prefill would do it."""
        assert placement.prompt
        length = placement.demand.length
        seconds = placement.prompt.seconds
        if not placement.prefill and (prefill := self._eligible(ROLE_PREFILL, 0, ())):
            seconds = prefill[0].costs.prompt_seconds(length - placement.uncached_tokens, length)
        self.offered.note_request(seconds, length, answers, max_tokens)

    def needed_workers(self) -> dict[str, WorkerNeed]:
        return self._scaling.needs(self.offered.traffic(), self.store.members.values())

    def _is_better_kept_local(
        self, local: _PromptPlan, handoff: _PromptPlan, demand: Demand
    ) -> bool:
        """Compares the delay to everyone, the streams here and the prompts there included."""
        decode = local.member
        if not decode.info.leaves_handoff_to_router:
            return False
        if local.uncached_tokens <= decode.info.block_size:
            return True
        if not (local.prompt.seconds and handoff.prompt.seconds):
            return False
        if forecast.rides_along(decode, local.supply.tokens, demand.length, self.targets):
            return True
        here = forecast.forecast_local_prompt(decode, local.prompt, self.targets).first_token
        here += forecast.streams_delay(decode, local.prompt)
        here += forecast.shared_cores_delay(decode, handoff.member, local.prompt)
        there = forecast.forecast_prompt(handoff.member, handoff.prompt).first_token
        there += forecast.interruption_seconds(handoff.member, handoff.prompt)
        # A prefill worker that once measured itself as slow would never get to measure again, so
        # the prompt itself counts for no more than it would on decode. A queue there still counts.
        on_decode = _plan(decode, demand, handoff.supply).prompt.seconds
        there -= max(0, handoff.prompt.seconds - on_decode)
        return here + pace.NOISE_SECONDS < there

    def _eligible(self, role: int, tokens: int, avoid: Collection[Member]) -> list[Member]:
        return [
            member
            for member in self.store.members.values()
            if member.info.role == role
            and member.info.max_model_len >= tokens
            and member.is_ready
            and member not in avoid
        ]

    def _candidate(
        self, demand: Demand, member: Member, supply: Supply, member_pace: float
    ) -> Candidate:
        sharers = 0
        if last_hash := _last_hash(member, demand, supply):
            in_progress = member.index.expected.get(last_hash, 0)
            sharers = max(in_progress, self._branch_points.counts.get(last_hash, 0))
        booked = member.booked
        return Candidate(
            prompt_tokens=demand.length,
            uncached_tokens=demand.length - supply.tokens,
            queued_tokens=booked.queued_tokens,
            requests=booked.requests,
            sharers=sharers,
            free_tokens=member.free_tokens,
            pace=member_pace,
            fetched_tokens=supply.tokens - supply.resident_tokens,
            fetch_effort=supply.effort,
        )


def _plan(member: Member, demand: Demand, supply: Supply) -> _PromptPlan:
    seconds = supply.pull_seconds + member.costs.prompt_seconds(supply.tokens, demand.length)
    prompt = BookedPrompt(demand.precedence, seconds)
    return _PromptPlan(member, demand.length - supply.tokens, prompt, supply)


def _last_hash(member: Member, demand: Demand, supply: Supply) -> bytes | None:
    """The hash of the last block that the member need not compute."""
    blocks = supply.tokens // member.info.block_size
    return demand.hashes[blocks - 1] if blocks else None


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
