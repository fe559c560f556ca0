"""Chooses the decode workers of one request, at first and each time that one is lost."""

import asyncio
import math
import time
from collections.abc import Iterator

import grpc

from splitserve.config import Timeouts
from splitserve.router.placement import Demand, Placement, Placer
from splitserve.router.request import Job
from splitserve.router.store import Member
from splitserve.rpc.calls import CallError, OtherWeightsError, TryLaterError, TurnedAwayError
from splitserve.v1.registry_pb2 import ROLE_DECODE

# A request may itself be what kills its workers, so it is not offered to them all.
MAX_LOSSES_WITHOUT_A_TOKEN = 3
MAX_LOSSES = 10

_SPARE_WORKER_POLL_SECONDS = 0.05

# These members have sent an answer away, each after so many switches of its role.
Refusers = dict[Member, int]


class Failover:
    def __init__(self, job: Job, placer: Placer, timeouts: Timeouts) -> None:
        # This has the time at which each worker was lost, by its id.
        self.lost_workers: dict[str, float] = {}
        self._job = job
        self._placer = placer
        self._timeouts = timeouts
        self._lost_since_last_token: set[str] = set()
        # A request's answers stay together on this replica, where the prompt is cached.
        self._current: Member | None = None

    async def should_give_up(self) -> bool:
        """Waits to see whether the lost workers live, before the request is blamed for them.

        A router that has been frozen or cut off loses its calls to all workers at once.
        """
        timeouts = self._timeouts
        deadline = time.monotonic() + timeouts.reconnect + timeouts.probe_interval + timeouts.probe
        while self._has_lost_too_many:
            if time.monotonic() >= deadline:
                return True
            await asyncio.sleep(_SPARE_WORKER_POLL_SECONDS)
            self._forget_survivors()
        return False

    def _forget_survivors(self) -> None:
        for member in self._placer.store.members.values():
            worker_id = member.id.worker
            if member.probed_at > self.lost_workers.get(worker_id, math.inf):
                del self.lost_workers[worker_id]
                self._lost_since_last_token.discard(worker_id)

    @property
    def _has_lost_too_many(self) -> bool:
        return (
            len(self._lost_since_last_token) >= MAX_LOSSES_WITHOUT_A_TOKEN
            or len(self.lost_workers) >= MAX_LOSSES
        )

    def note_token(self) -> None:
        self._lost_since_last_token.clear()

    def note_loss(self, worker_id: str) -> None:
        # A worker's replicas fail together. Each is unhealthy until it next answers a probe.
        for member in self._placer.store.members.values():
            if member.id.worker == worker_id:
                member.is_healthy = False
        self.lost_workers[worker_id] = time.monotonic()
        self._lost_since_last_token.add(worker_id)

    def place_beside_the_others(self) -> Placement:
        """Places a further answer where the request already runs, with no need of prefill."""
        assert self._current
        return Placement(self._placer.store, Demand(precedence=self._job.precedence), self._current)

    async def place(self, answer: list[int], refusers: Refusers, is_retry: bool) -> Placement:
        """Places an answer, given its tokens so far. One that was cut waits for a spare worker."""
        demand = self._demand_of(answer)
        deadline = time.monotonic()
        if is_retry or self._job.is_resumed:
            deadline += self._timeouts.spare_worker
        while True:
            self._check_weights()
            placement = self._try_to_place(demand, refusers)
            if placement:
                if self._current is None and not self._job.is_resumed:
                    job = self._job
                    self._placer.note_request(placement, job.answers, job.sampling.max_tokens)
                    self._refuse_if_late(placement)
                self._current = placement.decode
                return placement
            if time.monotonic() >= deadline:
                break
            await asyncio.sleep(_SPARE_WORKER_POLL_SECONDS)
        if is_retry:
            message = "The decode worker was lost, and no other that fits this request is ready."
            raise CallError(grpc.StatusCode.UNAVAILABLE, message)
        raise TurnedAwayError("No decode worker that fits this request is ready.")

    def _refuse_if_late(self, placement: Placement) -> None:
        targets = self._placer.targets
        if targets.target_ttft_ms is None:
            return
        forecast = self._placer.forecast(placement)
        if seconds := forecast.seconds_until_it_fits(targets.ttft_seconds):
            raise TryLaterError(
                f"The first token would take about {1000 * forecast.first_token:,.0f} ms, and "
                f"--target-ttft-ms is {targets.target_ttft_ms:,g}.",
                seconds,
            )

    def _check_weights(self) -> None:
        """All of a router's workers may have been replaced since the request began."""
        weights = self._job.model.weights
        for member in self._placer.store.members.values():
            if not weights.are_held_by(member.info):
                raise OtherWeightsError(weights.fingerprint, member.info.fingerprint)

    def _demand_of(self, answer: list[int]) -> Demand:
        job = self._job
        hashes = job.hashes + job.hashes_added_by(answer) if answer else job.hashes
        room = max(1, job.min_room - len(answer))
        return Demand(hashes, len(job.prompt) + len(answer), room, job.precedence)

    def _try_to_place(self, demand: Demand, refusers: Refusers) -> Placement | None:
        # One that has switched roles since then may have come back to decode.
        refusing = [
            member for member, switches in refusers.items() if member.role_switches == switches
        ]
        for avoided in self._members_to_avoid():
            placement = self._placer.place(demand, {*avoided, *refusing})
            if placement:
                return placement
        return None

    def _members_to_avoid(self) -> Iterator[list[Member]]:
        """Yields ever laxer choices: all but the current replica, the lost workers, and none."""
        members = self._placer.store.members.values()
        if self._current and self._current.id.worker not in self.lost_workers:
            yield [
                member
                for member in members
                if member.info.role == ROLE_DECODE and member is not self._current
            ]
        if self.lost_workers:
            yield [member for member in members if member.id.worker in self.lost_workers]
        yield []
