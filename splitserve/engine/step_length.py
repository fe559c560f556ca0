"""How long a step that computes prompts may take, and how long before its start it is planned.

A long step is efficient, but it delays the streams that share it, and any prompt that arrives
while it runs. Without targets, every length here is a multiple of the worker's own shortest step.
"""

import math

from splitserve.config import LatencyTargets
from splitserve.engine.costs import StepCosts, Work
from splitserve.engine.executor import ExecutorTraits
from splitserve.engine.sequence import Sequence

# A step aims below the inter-token target, because its time is only predicted.
_SHARE_OF_ITL_TARGET = 0.8
# Where the streams alone miss that target, prompts may still lengthen a step by this share.
_LEAST_PROMPT_RATIO = 0.25
# Without that target, a step may be this share longer if that saves a prompt another step.
_SHARE_TO_SPARE = 0.25
# A newcomer spends at most this share of its target on waiting for the step in progress.
_SHARE_OF_TTFT_TARGET = 0.25
# A lone prompt of up to this many efficient steps is not cut, which would make it a third slower.
_MOST_UNCUT_STEPS = 8
# A step is planned late by waiting until this share of the one before it is predicted to be left.
_SHARE_LEFT_FOR_PLANNING = 1 / 5
# The event loop may be this late, however short the step is.
_LEAST_PLANNING_SECONDS = 0.004


def planning_lead(step_seconds: float, traits: ExecutorTraits) -> float:
    """How long before a step's predicted end the next one is planned, if steps overlap."""
    if traits.plans_early or traits.pipeline_stages > 1:
        return step_seconds
    lead = max(_LEAST_PLANNING_SECONDS, _SHARE_LEFT_FOR_PLANNING * step_seconds)
    return min(lead, step_seconds)


def seconds_with_prompts(
    streams: Work, costs: StepCosts, targets: LatencyTargets, stages: int
) -> float:
    """The longest that prompts may make a step of these streams."""
    shortest = costs.seconds(streams.with_chunk(0, 1))
    if targets.target_itl_ms is None:
        # Prompts get half of the step.
        return 2 * shortest
    # A token passes through every stage of a pipeline, and each holds it for one step.
    allowed = _SHARE_OF_ITL_TARGET * targets.itl_seconds / stages
    return max(allowed, (1 + _LEAST_PROMPT_RATIO) * shortest)


class StepLength:
    """A prompt's steps start short and double, for as long as no other prompt overtakes it."""

    def __init__(self, targets: LatencyTargets, stages: int) -> None:
        self._targets = targets
        self._stages = stages
        # This prompt had the latest chunk.
        self._leader: Sequence | None = None
        # This much has been computed since a prompt was last overtaken, or shared with streams.
        self._quiet_seconds = math.inf
        # These are the arrival numbers of the newest prompt now, and as of the latest chunk.
        self._newest = -1
        self._newest_considered = -1

    def beside_streams(self, streams: Work, costs: StepCosts) -> tuple[float, float]:
        """The step's length, and what may be added to it to end a prompt."""
        self._quiet_seconds = 0
        seconds = seconds_with_prompts(streams, costs, self._targets, self._stages)
        has_target = self._targets.target_itl_ms is not None
        return seconds, 0 if has_target else _SHARE_TO_SPARE * seconds

    def for_prompts_alone(self, prompts: list[Sequence], costs: StepCosts) -> float:
        self._newest = max(prompt.arrival for prompt in prompts)
        seconds = costs.efficient_step_seconds
        # A newcomer may take the lead, so it does not inherit the leader's long steps.
        if self._newest <= self._newest_considered:
            seconds = max(seconds, self._for_leader(costs))
        if len(prompts) == 1:
            seconds = max(seconds, self._for_lone_prompt(prompts[0], costs))
        return min(seconds, _SHARE_OF_TTFT_TARGET * self._targets.ttft_seconds)

    def note_computed(self, prompt: Sequence, seconds: float) -> None:
        if self._unfinished_leader() not in (None, prompt):
            self._quiet_seconds = 0
        self._leader = prompt
        self._newest_considered = self._newest
        self._quiet_seconds += seconds

    def _unfinished_leader(self) -> Sequence | None:
        return self._leader if self._leader and self._leader.is_prompt else None

    def _for_lone_prompt(self, prompt: Sequence, costs: StepCosts) -> float:
        rest = costs.chunk_seconds(prompt.next_position, prompt.tokens_left)
        longest = min(_MOST_UNCUT_STEPS * costs.efficient_step_seconds, self._quiet_seconds)
        return rest if rest <= longest else 0

    def _for_leader(self, costs: StepCosts) -> float:
        leader = self._unfinished_leader()
        if leader is None:
            return 0
        first = leader.expected_hit
        so_far = costs.chunk_seconds(first, max(0, leader.next_position - first))
        # Any more room would go to another prompt, and delay this one's first token.
        rest = costs.chunk_seconds(leader.next_position, leader.tokens_left)
        return min(so_far, rest, self._quiet_seconds)
