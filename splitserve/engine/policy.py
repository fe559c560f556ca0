"""The scheduler's choices: the order of prompts, the size of a step, and whom to preempt.

A policy only reads sequences. The scheduler keeps every limit and does all the bookkeeping, so no
policy can leak a block or corrupt an answer. Workers use `fair_policy.FairShortestFirst`, unless
the caller of `run_worker` passes another.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from splitserve.engine.costs import StepCosts, Work
from splitserve.engine.sequence import Sequence


class StepBudget(NamedTuple):
    """Prompts are added to a step until it reaches either limit."""

    prompt_tokens: float = math.inf
    # This is for the whole step, its decoding sequences included.
    seconds: float = math.inf
    # The step may take this much longer if its first prompt can then end in it.
    seconds_to_spare: float = 0


class SchedulingPolicy(Protocol):
    def order_prompts(self, prompts: list[Sequence], costs: StepCosts) -> list[Sequence]:
        """The order in which prompts get blocks and a share of the next step.

        It is called before every step, with all the sequences that are not decoding yet.
        """

    def budget(self, prompts: list[Sequence], streams: Work, costs: StepCosts) -> StepBudget:
        """The size of a step in which the decoding sequences make up `streams`."""

    def charge_prompt(self, sequence: Sequence, seconds: float) -> None:
        """Notes that a prompt was given this much of a step, or blocks for this much work."""

    def charge_streams(self, sequences: list[Sequence], seconds: float) -> None:
        """Notes that these sequences decode together for this long while prompts wait."""

    def displaceable(
        self, newcomer: Sequence, candidates: list[Sequence], costs: StepCosts
    ) -> list[Sequence]:
        """Those that must give up their blocks if the newcomer needs them, first to go first."""

    def choose_victim(self, candidates: list[Sequence]) -> Sequence:
        """The sequence to preempt when a decoding one needs a block and none is left."""


@dataclass(frozen=True)
class FirstComeFirstServed:
    """The oldest prompt takes all that it can, and the youngest sequence is preempted.

    Its steps do not depend on timing, which makes it the baseline for benchmarks and tests.
    """

    prompt_tokens_beside_decodes: int = 128

    def order_prompts(self, prompts: list[Sequence], costs: StepCosts) -> list[Sequence]:
        return sorted(prompts, key=lambda sequence: sequence.arrival)

    def budget(self, prompts: list[Sequence], streams: Work, costs: StepCosts) -> StepBudget:
        if streams.stream_rows:
            return StepBudget(self.prompt_tokens_beside_decodes)
        return StepBudget()

    def charge_prompt(self, sequence: Sequence, seconds: float) -> None:
        """The order does not depend on what was served."""

    def charge_streams(self, sequences: list[Sequence], seconds: float) -> None:
        """The order does not depend on what was served."""

    def displaceable(
        self, newcomer: Sequence, candidates: list[Sequence], costs: StepCosts
    ) -> list[Sequence]:
        return []

    def choose_victim(self, candidates: list[Sequence]) -> Sequence:
        return max(candidates, key=lambda sequence: sequence.arrival)
