"""Tells which workers are much slower than their peers, and by how much.

The evidence is each worker's own cost model, and the time that it takes to answer probes. A worker
that gets no work cannot show that it has recovered, so what its model says fades while it is idle.
"""

import math
from collections.abc import Callable, Sequence

from splitserve.engine.costs import StepCosts, Work
from splitserve.router.store import Member

# Equal workers measure this differently by chance. A smaller difference must not move a
# conversation away from its cache, and the length of each worker's queue evens it out anyway.
_NOISE_RATIO = 2
NOISE_SECONDS = 0.01
_FADE_SECONDS = 5
# Workers are compared by the time of a short answer, or of a short prompt.
_REFERENCE_ANSWER_TOKENS = 16
_REFERENCE_PROMPT_TOKENS = 256

Reference = Callable[[StepCosts], float]


def short_answer(costs: StepCosts) -> float:
    step = Work(stream_rows=1, stream_keys=_REFERENCE_PROMPT_TOKENS)
    return _REFERENCE_ANSWER_TOKENS * costs.seconds(step)


def short_prompt(costs: StepCosts) -> float:
    return costs.chunk_seconds(0, _REFERENCE_PROMPT_TOKENS)


def paces(members: Sequence[Member], reference: Reference, now: float) -> list[float]:
    """How many times as long as the fastest each member takes. Within the noise, that is 1."""
    reported = [reference(member.costs) for member in members]
    # A worker of an earlier release reports no costs, and counts as one of the fastest.
    fastest = min(filter(None, reported), default=0)
    believed = [
        member.delay + fastest + max(0, seconds - fastest) * _credence(member, now)
        for member, seconds in zip(members, reported, strict=True)
    ]
    best = min(believed) + NOISE_SECONDS / _NOISE_RATIO
    return [seconds / best if seconds > _NOISE_RATIO * best else 1 for seconds in believed]


def _credence(member: Member, now: float) -> float:
    """This also notes whether the member is at work."""
    computed_tokens = member.load.counters.computed_tokens
    if computed_tokens != member.seen_computed_tokens:
        member.seen_computed_tokens = computed_tokens
        member.seen_working_at = now
    return math.exp((member.seen_working_at - now) / _FADE_SECONDS)
