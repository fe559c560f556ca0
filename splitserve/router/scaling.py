"""Works out how many workers of each role the offered load needs. See docs/autoscaling.md."""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable
from statistics import NormalDist, median

from splitserve.config import LatencyTargets
from splitserve.engine.costs import StepCosts, Work
from splitserve.router.offered_load import Traffic
from splitserve.router.store import Member
from splitserve.v1.registry_pb2 import ROLE_DECODE, ROLE_PREFILL
from splitserve.v1.router_pb2 import WorkerNeed

# This share of prompts may wait for longer than the target leaves them.
_LATE_SHARE = 0.05
# Decode has room for this many standard deviations more streams than the mean.
_STREAM_DEVIATIONS = 1
# Without a target, streams may slow each other down to this many times a lone one's gap.
_GAP_RATIO_WITHOUT_TARGET = 4
# Spare workers are searched for in steps of this size.
_SPARE_STEP = 0.01
_MOST_SPARE_STEPS = 1 << 20
# A need falls only once it has been lower for this long, and by more than this share.
_HOLD_SECONDS = 600
_LEAST_FALL = 0.07
_NORMAL = NormalDist()


class Scaling:
    def __init__(self, targets: LatencyTargets, clock: Callable[[], float]) -> None:
        self._targets = targets
        self._clock = clock
        self._dampers = {"prefill": _Damper(), "decode": _Damper()}
        # A role is remembered even if all its workers die.
        self._examples: dict[int, list[Member]] = {}

    def needs(self, traffic: Traffic, members: Iterable[Member]) -> dict[str, WorkerNeed]:
        """A cluster that has never had a prefill worker is taken to want none."""
        members = list(members)
        for role in {member.info.role for member in members}:
            self._examples[role] = [member for member in members if member.info.role == role]
        prefill = self._examples.get(ROLE_PREFILL)
        decode = self._examples.get(ROLE_DECODE)

        needs = {"decode": WorkerNeed()}
        if decode:
            needs["decode"] = _decode_need(traffic, decode, self._targets)
        if prefill:
            needs["prefill"] = _prompts_need(traffic, prefill, self._targets)
        elif decode:
            prompts = _prompts_need(traffic, decode, self._targets)
            needs["decode"].busy += prompts.busy
            needs["decode"].spare += prompts.spare
        now = self._clock()
        return {role: self._dampers[role].follow(need, now) for role, need in needs.items()}


class _Damper:
    """A need rises at once, and falls late."""

    def __init__(self) -> None:
        self._held = WorkerNeed()
        self._recent: deque[tuple[float, WorkerNeed]] = deque()

    def follow(self, need: WorkerNeed, now: float) -> WorkerNeed:
        # Only a need that no later one has passed can be the window's peak.
        while self._recent and _total(self._recent[-1][1]) <= _total(need):
            self._recent.pop()
        self._recent.append((now, need))
        while self._recent[0][0] < now - _HOLD_SECONDS:
            self._recent.popleft()
        _, peak = self._recent[0]
        if not (1 - _LEAST_FALL) * _total(self._held) <= _total(peak) <= _total(self._held):
            self._held = peak
        return self._held


def _total(need: WorkerNeed) -> float:
    return need.busy + need.spare


def _prompts_need(traffic: Traffic, members: list[Member], targets: LatencyTargets) -> WorkerNeed:
    """Prompts queue for replicas, so this is Erlang's formula, as Halfin and Whitt have it."""
    busy = traffic.rate * traffic.prompt_seconds
    if not busy:
        return WorkerNeed()
    # Without a target that can be met, a prompt may wait for as long as computing it takes.
    allowed_wait = targets.ttft_seconds - traffic.prompt_seconds
    if not 0 < allowed_wait < math.inf:
        allowed_wait = traffic.prompt_seconds
    # A newcomer finds this much left of a prompt that is being computed.
    seconds_left = traffic.prompt_seconds_squared / traffic.prompt_seconds / 2

    def is_enough(steps: int) -> bool:
        spare = steps * _SPARE_STEP
        deviations = spare / math.sqrt(busy)
        density = _NORMAL.pdf(deviations)
        waiting_share = density / (density + deviations * _NORMAL.cdf(deviations))
        return waiting_share * math.exp(-spare * allowed_wait / seconds_left) <= _LATE_SHARE

    spare = bisect_left(range(_MOST_SPARE_STEPS), True, key=is_enough) * _SPARE_STEP
    return _in_workers(busy, spare, members)


def _decode_need(traffic: Traffic, members: list[Member], targets: LatencyTargets) -> WorkerNeed:
    """By Little's law, the streams are the tokens a second times the gap between two tokens."""
    info = members[0].info
    costs = StepCosts(*map(median, zip(*(member.costs for member in members), strict=True)))
    context = max(1, traffic.prompt_tokens + traffic.answer_tokens / 2)
    stages = info.step_settings.pipeline_stages or 1

    def gap(streams: float) -> float:
        rows = streams / stages
        return stages * costs.seconds(Work(stream_rows=rows, stream_keys=rows * context))

    longest_gap = targets.itl_seconds
    if not gap(1) <= longest_gap < math.inf:
        longest_gap = _GAP_RATIO_WITHOUT_TARGET * gap(1)
    cache_tokens = median(member.load.kv_blocks.total for member in members) * info.block_size
    most = min(info.step_settings.max_num_seqs, int(cache_tokens / context))
    room = max(1, bisect_right(range(1, most + 1), longest_gap, key=gap))

    streams = traffic.rate * traffic.answers * traffic.answer_tokens * gap(room)
    if not streams:
        return WorkerNeed()
    burst = _STREAM_DEVIATIONS * math.sqrt(streams)
    return _in_workers(streams / room, burst / room, members)


def _in_workers(busy_replicas: float, spare_replicas: float, members: list[Member]) -> WorkerNeed:
    replicas = members[0].info.replicas or 1
    return WorkerNeed(busy=busy_replicas / replicas, spare=spare_replicas / replicas)
