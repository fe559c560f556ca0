"""The default scheduling policy, which docs/scheduling.md describes.

Prompts go in order of priority, then of their tenants' fair shares, then of least remaining work.
The prompts of one tenant and one priority form a queue, half of whose compute is kept for its
oldest prompt. So a prompt waits for at most about twice the work that it found in its queue.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from splitserve.config import EngineConfig, LatencyTargets
from splitserve.engine.costs import StepCosts, Work
from splitserve.engine.executor import ExecutorTraits
from splitserve.engine.policy import StepBudget
from splitserve.engine.sequence import Precedence, Sequence, State
from splitserve.engine.step_length import StepLength

# Others may get this many steps ahead of the oldest prompt, so a short one passes it in one go.
STEPS_OF_CREDIT = 4
# Displacing a prompt may waste work, so its equal in priority must be this many times shorter.
_DISPLACEMENT_RATIO = 2


@dataclass
class _Queue:
    oldest: Sequence
    # This is the compute that the queue has had, divided by its tenant's weight.
    served_seconds: float
    # Its other prompts have had this much more compute than its oldest ones.
    owed_seconds: float = 0
    is_oldest_due: bool = False


class FairShortestFirst:
    def __init__(
        self, targets: LatencyTargets, stages: int = 1, tokens_beside_decodes: int | None = None
    ) -> None:
        self._step_length = StepLength(targets, stages)
        self._tokens_beside_decodes = tokens_beside_decodes or math.inf
        self._queues: dict[Precedence, _Queue] = {}

    def order_prompts(self, prompts: list[Sequence], costs: StepCosts) -> list[Sequence]:
        by_queue: dict[Precedence, list[Sequence]] = defaultdict(list)
        for sequence in prompts:
            by_queue[sequence.precedence].append(sequence)
        self._update_queues(by_queue, STEPS_OF_CREDIT * costs.efficient_step_seconds)

        # A prompt's turn is the share that its queue will have had by the time that it starts.
        turns = []
        for precedence, sequences in by_queue.items():
            queue = self._queues[precedence]
            share = queue.served_seconds
            for position, (seconds, sequence) in enumerate(_in_order(queue, sequences, costs)):
                turns.append((precedence.priority, share, position, sequence.arrival, sequence))
                share += seconds / precedence.weight
        return [turn[-1] for turn in sorted(turns)]

    def budget(self, prompts: list[Sequence], streams: Work, costs: StepCosts) -> StepBudget:
        if not streams.stream_rows:
            return StepBudget(seconds=self._step_length.for_prompts_alone(prompts, costs))
        seconds, to_spare = self._step_length.beside_streams(streams, costs)
        return StepBudget(self._tokens_beside_decodes, seconds, to_spare)

    def charge_prompt(self, sequence: Sequence, seconds: float) -> None:
        self._step_length.note_computed(sequence, seconds)
        queue = self._queues[sequence.precedence]
        queue.served_seconds += seconds / sequence.precedence.weight
        if sequence is queue.oldest:
            queue.owed_seconds = max(0, queue.owed_seconds - seconds)
        elif queue.oldest.state is not State.RECEIVING:
            # A prompt that is being received waits at its lender, which keeps its own account.
            queue.owed_seconds += seconds

    def charge_streams(self, sequences: list[Sequence], seconds: float) -> None:
        for sequence in sequences:
            if queue := self._queues.get(sequence.precedence):
                queue.served_seconds += seconds / len(sequences) / sequence.precedence.weight

    def displaceable(
        self, newcomer: Sequence, candidates: list[Sequence], costs: StepCosts
    ) -> list[Sequence]:
        def reluctance(sequence: Sequence) -> tuple[int, bool, int]:
            return (-sequence.precedence.priority, not sequence.is_prompt, -sequence.arrival)

        allowed = [other for other in candidates if self._may_displace(newcomer, other, costs)]
        return sorted(allowed, key=reluctance)

    def choose_victim(self, candidates: list[Sequence]) -> Sequence:
        """The youngest of the least urgent, of the tenant that holds the most for its weight."""
        held: dict[Precedence, float] = defaultdict(float)
        for sequence in candidates:
            held[sequence.precedence] += len(sequence.tokens) / sequence.precedence.weight

        def rank(sequence: Sequence) -> tuple[int, float, int]:
            return (sequence.precedence.priority, held[sequence.precedence], sequence.arrival)

        return max(candidates, key=rank)

    def _may_displace(self, newcomer: Sequence, other: Sequence, costs: StepCosts) -> bool:
        if other.precedence.priority != newcomer.precedence.priority:
            return other.precedence.priority > newcomer.precedence.priority
        their_queue = self._queues.get(other.precedence)
        if not (other.is_prompt and their_queue):
            return False
        if newcomer is their_queue.oldest and their_queue.is_oldest_due:
            return True
        # If the oldest prompt could lose its work again and again, it might never end.
        if other is their_queue.oldest and other.was_displaced:
            return False
        return _seconds_left(other, costs) > _DISPLACEMENT_RATIO * _seconds_left(newcomer, costs)

    def _update_queues(self, by_queue: dict[Precedence, list[Sequence]], credit: float) -> None:
        """Forgets the empty queues. A new one starts level, so that idle time earns nothing."""
        self._queues = {key: queue for key, queue in self._queues.items() if key in by_queue}
        least_served: dict[int, float] = {}
        for precedence, queue in self._queues.items():
            least = least_served.get(precedence.priority, math.inf)
            least_served[precedence.priority] = min(least, queue.served_seconds)

        for precedence, sequences in by_queue.items():
            oldest = min(sequences, key=lambda sequence: sequence.arrival)
            level = least_served.get(precedence.priority, 0)
            queue = self._queues.setdefault(precedence, _Queue(oldest, level))
            queue.oldest = oldest
            queue.is_oldest_due = queue.owed_seconds > credit


def default_policy(
    config: EngineConfig, targets: LatencyTargets, traits: ExecutorTraits
) -> FairShortestFirst:
    return FairShortestFirst(targets, traits.pipeline_stages, config.prompt_tokens_beside_decodes)


def _in_order(
    queue: _Queue, sequences: list[Sequence], costs: StepCosts
) -> list[tuple[float, Sequence]]:
    """A queue's prompts, each with the time that it still needs."""
    due = queue.oldest if queue.is_oldest_due else None

    def rank(timed: tuple[float, Sequence]) -> tuple[bool, float, int, int]:
        seconds, sequence = timed
        return (sequence is not due, seconds, sequence.tokens_left, sequence.arrival)

    return sorted(((_seconds_left(sequence, costs), sequence) for sequence in sequences), key=rank)


def _seconds_left(sequence: Sequence, costs: StepCosts) -> float:
    return costs.chunk_seconds(sequence.next_position, sequence.tokens_left)
