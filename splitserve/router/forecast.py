"""Predicts a request's time to first token, from workers' costs and the load booked on them.

It follows the workers' own order (`engine/fair_policy.py`), so an urgent or a short prompt is
predicted to wait less than a long one. It cannot know of the requests that are still to come.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from splitserve.config import LatencyTargets
from splitserve.engine.costs import Work
from splitserve.engine.fair_policy import STEPS_OF_CREDIT
from splitserve.engine.sequence import Precedence
from splitserve.engine.step_length import seconds_with_prompts
from splitserve.router.store import BookedPrompt, Member

# Other routers publish only their totals of tokens, which are priced as prompts of this length.
_TYPICAL_PROMPT_TOKENS = 1024
_STEPS_LOST_TO_AN_INTERRUPTION = 2
# A hand-off takes a step on prefill, and then one on decode for the first token.
_STEPS_OF_A_HANDOFF = 2


class Forecast(NamedTuple):
    """All are in seconds."""

    # The request would take this long on idle workers.
    alone: float = 0
    wait: float = 0
    # All the work that it may have to wait for will be done after this long.
    backlog: float = 0

    @property
    def first_token(self) -> float:
        return self.alone + self.wait

    def stretched(self, factor: float) -> "Forecast":
        return Forecast(*(factor * seconds for seconds in self))

    def seconds_until_it_fits(self, target: float) -> float:
        """0 if the request should be served now.

        One that would miss the target even alone fits once it need not wait, or it never would.
        """
        allowed_wait = max(0, target - self.alone)
        return self.backlog - allowed_wait if self.wait > allowed_wait else 0


def forecast_prompt(member: Member, prompt: BookedPrompt) -> Forecast:
    """The time until a member that does nothing but prompts has computed this one."""
    ours = prompt.precedence
    queued: dict[Precedence, float] = defaultdict(float)
    shorter = 0.0
    for other, count in member.booked_prompts.items():
        queued[other.precedence] += count * other.seconds
        if other.precedence == ours and other.seconds <= prompt.seconds:
            shorter += count * other.seconds
    elsewhere = _seconds_booked_elsewhere(member)
    total = sum(queued.values()) + elsewhere
    unfinished = max(0, 1 - member.load.begun_prompt_seconds / total) if total else 0

    own_queue = unfinished * (queued.pop(ours, 0) + elsewhere)
    ahead = unfinished * (shorter + elsewhere)
    step = member.costs.efficient_step_seconds
    # Beyond their credit, this prompt and those ahead of it get only half of the compute.
    for_the_oldest = max(0, ahead + prompt.seconds - STEPS_OF_CREDIT * step)
    wait = min(own_queue, ahead + for_the_oldest + member.load.step_seconds_left)
    backlog = own_queue
    seconds_per_weight = (wait + prompt.seconds) / ours.weight
    for theirs, booked in queued.items():
        seconds = unfinished * booked
        if theirs.priority < ours.priority:
            wait += seconds
        elif theirs.priority == ours.priority:
            wait += min(seconds, seconds_per_weight * theirs.weight)
        if theirs.priority <= ours.priority:
            backlog += seconds
    # Not even the most urgent prompt interrupts a step.
    wait = max(wait, member.load.step_seconds_left)
    return Forecast(prompt.seconds + member.delay, wait, max(backlog, wait))


def forecast_local_prompt(
    decode: Member, prompt: BookedPrompt, targets: LatencyTargets
) -> Forecast:
    """The same for a decode worker, whose prompts get only a share of its steps."""
    alone = forecast_prompt(decode, prompt)
    work = _work_of(decode, decode.streams)
    stream_seconds = decode.costs.seconds(work)
    if decode.streams <= 0 or not stream_seconds:
        return alone
    step_seconds = _seconds_with_prompts(decode, work, targets)
    shared = alone.stretched(step_seconds / (step_seconds - stream_seconds))
    # The streams' share counts as a wait, which ends when they do.
    extra = shared.alone - alone.alone
    return Forecast(alone.alone, shared.wait + extra, shared.backlog + extra)


def rides_along(decode: Member, start: int, end: int, targets: LatencyTargets) -> bool:
    """Whether a decode worker takes a prompt along in no more steps than a hand-off has.

    Its queue must be short too, unless prefill could help only by taking cores from it.
    """
    costs = decode.costs
    rows = decode.streams
    if decode.info.step_settings.shares_cores:
        # The requests that are starting will be streams by the time that this one has its turn.
        rows = decode.booked.requests
    elif _booked_seconds(decode) > costs.efficient_step_seconds:
        return False
    if rows <= 0:
        return False
    streams = _work_of(decode, rows)
    chunk_tokens = math.ceil((end - start) / _STEPS_OF_A_HANDOFF)
    step = streams.with_chunk(start, chunk_tokens)
    return costs.seconds(step) <= _seconds_with_prompts(decode, streams, targets)


def streams_delay(decode: Member, prompt: BookedPrompt) -> float:
    """What all of a decode worker's streams lose when it computes this prompt."""
    if prompt.seconds <= decode.costs.efficient_step_seconds:
        # A brief prompt rides along in a few of their steps.
        return 0
    if not _is_long(prompt, decode):
        return prompt.seconds * decode.streams
    # A long one also meets the streams that are about to start, and probably one that is to come.
    return prompt.seconds * (decode.booked.requests + 1)


def shared_cores_delay(decode: Member, prefill: Member, prompt: BookedPrompt) -> float:
    """What prefill's queue loses when decode computes a long prompt on the cores that they share.

    Such a prompt gains no more than that, and its long steps would leave newcomers nowhere to go.
    """
    shares_cores = all(member.info.step_settings.shares_cores for member in (decode, prefill))
    return _booked_seconds(prefill) if shares_cores and _is_long(prompt, decode) else 0


def interruption_seconds(prefill: Member, prompt: BookedPrompt) -> float:
    """What a long prompt loses when this one overtakes it, after which its steps start short."""
    step = prefill.costs.efficient_step_seconds
    overtakes = any(
        other.seconds > prompt.seconds and _is_long(other, prefill)
        for other in prefill.booked_prompts
    )
    return _STEPS_LOST_TO_AN_INTERRUPTION * step if overtakes else 0


def with_first_step(
    prompt: Forecast, decode: Member, priority: int, length: int, answer_tokens: float
) -> Forecast:
    """Adds the wait for room on a decode worker, and its step that samples the first token."""
    load = decode.load
    slots = decode.info.step_settings.max_num_seqs
    if load.waiting and decode.free_tokens < length:
        slots = load.running
    # A request displaces those that are less urgent.
    ahead = sum(count for other, count in decode.booked_priorities.items() if other <= priority)
    ahead += decode.booked_elsewhere.requests
    wait = 0.0
    if 0 < slots <= ahead:
        wait = (ahead + 1 - slots) / slots * answer_tokens * _step_seconds(decode, slots)
    alone = prompt.alone + _step_seconds(decode, min(ahead + 1, slots))
    return Forecast(alone, max(prompt.wait, wait), max(prompt.backlog, wait))


def _is_long(prompt: BookedPrompt, member: Member) -> bool:
    """A long prompt needs more steps than it could take in one go ahead of an older one."""
    return prompt.seconds > STEPS_OF_CREDIT * member.costs.efficient_step_seconds


def _seconds_with_prompts(decode: Member, streams: Work, targets: LatencyTargets) -> float:
    stages = decode.info.step_settings.pipeline_stages or 1
    return seconds_with_prompts(streams, decode.costs, targets, stages)


def _step_seconds(decode: Member, streams: int) -> float:
    return decode.costs.seconds(_work_of(decode, streams))


def _work_of(decode: Member, streams: int) -> Work:
    load = decode.load
    context = load.kv_blocks.in_use * decode.info.block_size / max(1, load.running)
    rows = max(0, streams)
    return Work(stream_rows=rows, stream_keys=rows * context)


def _booked_seconds(member: Member) -> float:
    ours = sum(count * prompt.seconds for prompt, count in member.booked_prompts.items())
    return ours + _seconds_booked_elsewhere(member)


def _seconds_booked_elsewhere(member: Member) -> float:
    tokens = member.booked_elsewhere.queued_tokens
    if not tokens:
        return 0
    return tokens / _TYPICAL_PROMPT_TOKENS * member.costs.prompt_seconds(0, _TYPICAL_PROMPT_TOKENS)
