"""The scheduler's choices: the order of prompts, the division of a step, and whom to preempt.

A policy only reads sequences. The scheduler keeps every limit and does all the bookkeeping, so no
policy can leak a block or corrupt an answer. To add one, implement `SchedulingPolicy` here. Workers
use `default_policy`, unless the caller of `run_worker` passes another.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

from splitserve.config import SMALL_PROMPT_SHARE, EngineConfig
from splitserve.engine.sequence import Sequence


class SchedulingPolicy(Protocol):
    def order_prompts(
        self, begun: list[Sequence], waiting: Iterable[Sequence]
    ) -> Iterable[Sequence]:
        """The order in which prompts get blocks and a share of the next step.

        `begun` prompts have their blocks, and are in order of admission. `waiting` ones have none,
        and are in order of arrival, after any that were preempted.
        """

    def prompt_budget(self, step_tokens: int, decodes: int) -> int:
        """The most of `step_tokens` that prompts may take while `decodes` sequences decode."""

    def chunk_tokens(self, sequence: Sequence, budget: int) -> int:
        """The most tokens for this prompt, when `budget` are left for it and those after it."""

    def choose_victim(self, candidates: list[Sequence]) -> Sequence:
        """The sequence to preempt, of `candidates` in order of admission."""


@dataclass(frozen=True)
class FirstComeFirstServed:
    """The oldest prompt takes all that it can, and the youngest sequence is preempted."""

    # A longer chunk of prompt would stall the decoding sequences that share its step.
    prompt_tokens_beside_decodes: int = SMALL_PROMPT_SHARE

    def order_prompts(
        self, begun: list[Sequence], waiting: Iterable[Sequence]
    ) -> Iterable[Sequence]:
        return chain(begun, waiting)

    def prompt_budget(self, step_tokens: int, decodes: int) -> int:
        return min(step_tokens, self.prompt_tokens_beside_decodes) if decodes else step_tokens

    def chunk_tokens(self, sequence: Sequence, budget: int) -> int:
        return budget

    def choose_victim(self, candidates: list[Sequence]) -> Sequence:
        return candidates[-1]


def default_policy(config: EngineConfig) -> SchedulingPolicy:
    return FirstComeFirstServed(config.prompt_tokens_beside_decodes or SMALL_PROMPT_SHARE)
