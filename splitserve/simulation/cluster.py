"""Sends requests through the real placement to simulated replicas, as the services would."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np

from splitserve.config import LatencyTargets
from splitserve.engine.fair_policy import default_policy
from splitserve.engine.messages import step_settings
from splitserve.engine.policy import SchedulingPolicy
from splitserve.engine.sampling_params import SamplingParams
from splitserve.engine.sequence import FillOffer, Sequence, State
from splitserve.router.placement import Demand, Placement, Placer
from splitserve.router.store import Member, MemoryStore
from splitserve.simulation.clock import Clock
from splitserve.simulation.replica import ReplicaProfile, SimulatedReplica
from splitserve.v1.registry_pb2 import ROLE_DECODE, ROLE_PREFILL, ReplicaInfo, Role

# The calls of a hand-off and the read of its last blocks take about this long.
_HANDOFF_SECONDS = 0.01
# A gateway and a router add about this much to a request, as `bench overhead` measures it.
_SERVICES_SECONDS = 0.004
_NO_TARGETS = LatencyTargets()

PolicyMaker = Callable[[ReplicaProfile], SchedulingPolicy]


@dataclass(frozen=True)
class SimulatedRequest:
    at: float
    # A trace's prompts would not all fit in memory, so each is made when it arrives.
    make_prompt: Callable[[], list[int]]
    answer_tokens: int


@dataclass
class Outcome:
    arrived_at: float
    answer_tokens: int
    uncached_tokens: int = 0
    first_token_at: float | None = None
    ended_at: float = 0

    @property
    def first_token_seconds(self) -> float:
        assert self.first_token_at is not None
        return self.first_token_at - self.arrived_at


class SimulatedCluster:
    def __init__(
        self,
        prefill: list[ReplicaProfile],
        decode: list[ReplicaProfile],
        targets: LatencyTargets = _NO_TARGETS,
        make_policy: PolicyMaker | None = None,
        always_hands_off: bool = False,
    ) -> None:
        """All replicas must have one block size, and room for the longest request."""
        self.clock = Clock()
        self.outcomes: list[Outcome] = []
        self.replicas: dict[Member, SimulatedReplica] = {}
        self._always_hands_off = always_hands_off
        self._waiting = 0
        self._store = MemoryStore()
        self._worker_numbers = count()
        self.placer = Placer(self._store, "cache-aware", targets, lambda: self.clock.now)

        def usual_policy(profile: ReplicaProfile) -> SchedulingPolicy:
            return default_policy(profile.config, targets, profile.traits)

        self._make_policy = make_policy or usual_policy
        self.prefill = [self.join(ROLE_PREFILL, each) for each in prefill]
        self.decode = [self.join(ROLE_DECODE, each) for each in decode]

    def run(self, requests: Iterable[SimulatedRequest], most_waiting: float = math.inf) -> None:
        """No more requests arrive once `most_waiting` of them await their first token."""
        is_swamped = False

        def arrive(request: SimulatedRequest) -> None:
            nonlocal is_swamped
            is_swamped = is_swamped or self._waiting >= most_waiting
            if not is_swamped:
                self._arrive(request)

        for request in requests:
            self.clock.at(request.at, partial(arrive, request))
        self.clock.run()

    def token_gap_seconds(self, percentile: float) -> float:
        gaps = [gap for replica in self.decode for gap in replica.token_gaps]
        if not gaps:
            return 0
        seconds, counts = np.array(gaps).T
        return float(np.percentile(seconds, percentile, weights=counts, method="inverted_cdf"))

    def drain(self, replica: SimulatedReplica) -> None:
        """The replica gets no new requests, and finishes those that it has."""
        (member,) = [member for member, each in self.replicas.items() if each is replica]
        del self.replicas[member]
        self._store.leave(member)

    def join(self, role: "Role.ValueType", profile: ReplicaProfile) -> SimulatedReplica:
        info = ReplicaInfo(
            worker_id=f"worker-{next(self._worker_numbers)}",
            role=role,
            block_size=profile.config.block_size,
            max_model_len=profile.cache_tokens,
            step_settings=step_settings(profile.config, profile.traits),
            leaves_handoff_to_router=not self._always_hands_off,
        )
        replica = SimulatedReplica(profile, self._make_policy(profile), self.clock)
        member = Member(info, replica.load())
        self._store.join(member)
        self.replicas[member] = replica
        return replica

    def _report(self) -> None:
        for member, replica in self.replicas.items():
            changes = replica.cache.take_changes()
            stored = [block_hash for block_hash, is_stored in changes.items() if is_stored]
            self._store.report(member, replica.load(), stored, changes.keys() - stored)

    def _arrive(self, request: SimulatedRequest) -> None:
        self._report()
        prompt = request.make_prompt()
        cache = self.decode[0].cache
        hashes = cache.new_hashes("")
        cacheable = hashes.of(prompt)[: (len(prompt) - 1) // cache.block_size]
        placement = self.placer.place(Demand(cacheable, len(prompt), request.answer_tokens))
        assert placement, "no replica has room for a request"
        self.placer.note_request(placement, answers=1, max_tokens=request.answer_tokens)
        sequence = Sequence(prompt, hashes, SamplingParams(request.answer_tokens), len(prompt))
        outcome = Outcome(self.clock.now, request.answer_tokens)
        self.outcomes.append(outcome)
        call = _Call(self.clock, sequence, outcome, self.replicas[placement.decode])
        call.bookings.enter_context(placement)
        call.bookings.callback(self.placer.note_answer, request.answer_tokens)
        call.on_first_token = partial(self._on_first_token, placement)
        self._waiting += 1
        prefill = self.replicas[placement.prefill] if placement.prefill else None
        self.clock.after(_SERVICES_SECONDS, partial(call.start, prefill))

    def _on_first_token(self, placement: Placement) -> None:
        self._waiting -= 1
        placement.prompt_done()


class _Call:
    """Does for one request what the decode and prefill services do."""

    def __init__(
        self, clock: Clock, sequence: Sequence, outcome: Outcome, decode: SimulatedReplica
    ) -> None:
        self.bookings = ExitStack()
        self.on_first_token: Callable[[], None] = lambda: None
        self._clock = clock
        self._sequence = sequence
        self._outcome = outcome
        self._decode = decode
        self._prefill: SimulatedReplica | None = None
        self._lent: Sequence | None = None
        self._is_reading = False
        self._prefill_hit: int | None = None

    def start(self, prefill: SimulatedReplica | None) -> None:
        add = partial(self._decode.add, self._sequence, self._on_decode_change)
        if prefill is None:
            self._clock.after(self._decode.queueing_seconds, add)
            return
        self._prefill = prefill
        self._sequence.fill_offers = [FillOffer(self._sequence.input_tokens)]
        add()

    def _on_decode_change(self) -> None:
        sequence = self._sequence
        if sequence.state is State.RECEIVING and not self._is_reading:
            if sequence.must_yield:
                self._end_lease(valid_tokens=0)
            elif self._lent is None:
                self._open_lease()
        if sequence.output and self._outcome.first_token_at is None:
            hit = sequence.cached_tokens if self._prefill_hit is None else self._prefill_hit
            self._outcome.uncached_tokens = sequence.prompt_length - (hit or 0)
            self._outcome.first_token_at = self._clock.now
            self.on_first_token()
        if sequence.finish_reason:
            self._outcome.ended_at = self._clock.now
            self._decode.remove(sequence)
            self.bookings.close()

    def _open_lease(self) -> None:
        assert self._prefill
        tokens = self._sequence.tokens[:-1]
        hashes = self._prefill.cache.new_hashes("")
        self._lent = Sequence(tokens, hashes, sampling=None, prompt_length=len(tokens))
        self._prefill.add(self._lent, self._on_prefill_change)

    def _on_prefill_change(self) -> None:
        assert self._lent and self._prefill
        if self._lent.state is State.PINNED and not self._is_reading:
            self._is_reading = True
            self._prefill_hit = self._lent.cached_tokens
            # Each worker had planned a step before it heard of this request.
            queued = self._prefill.queueing_seconds + self._decode.queueing_seconds
            end = partial(self._end_lease, len(self._lent.tokens))
            self._clock.after(_HANDOFF_SECONDS + queued, end)

    def _end_lease(self, valid_tokens: int) -> None:
        if self._lent and self._prefill:
            self._prefill.remove(self._lent)
        self._lent = None
        self._is_reading = False
        self._decode.end_fill(self._sequence, valid_tokens)
