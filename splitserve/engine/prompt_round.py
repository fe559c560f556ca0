"""Gives prompts their blocks and their chunks of one step, in the policy's order."""

from splitserve.config import EngineConfig
from splitserve.engine.costs import MIN_CHUNK_TOKENS, StepCosts
from splitserve.engine.policy import SchedulingPolicy, StepBudget
from splitserve.engine.roster import Roster
from splitserve.engine.sequence import HANDOFF, Sequence, State
from splitserve.engine.step import Step, work_of

# One step more or less makes little difference to a prompt that needs this many.
_MANY_STEPS = 4


class PromptRound:
    """One pass over the prompts, after the decoding sequences have joined the step."""

    def __init__(
        self,
        config: EngineConfig,
        roster: Roster,
        policy: SchedulingPolicy,
        costs: StepCosts,
        step: Step,
        budget: StepBudget,
    ) -> None:
        self._config = config
        self._roster = roster
        self._policy = policy
        self._costs = costs
        self._step = step
        self._seconds = budget.seconds
        self._seconds_to_spare = budget.seconds_to_spare
        self._token_limit = int(min(config.step_tokens, step.token_count + budget.prompt_tokens))
        self._work = work_of(step.chunks)
        self._has_had_turn: set[Sequence] = set()
        self._is_step_full = False
        self._ends_a_prompt = False
        # This bounds the work of a round, however long the queue is.
        self._admissions_to_try = config.max_num_seqs

    def run(self, ordered: list[Sequence]) -> None:
        for sequence in ordered:
            if sequence.state is State.WAITING:
                self._try_to_admit(sequence)
            self._take_turn(sequence)

    def _try_to_admit(self, sequence: Sequence) -> None:
        if not self._admissions_to_try or (self._is_step_full and not sequence.fill_offers):
            return
        self._admissions_to_try -= 1
        if self._waits_for_shared_block(sequence):
            return
        match = self._roster.match(sequence)
        sequence.expected_hit = match.tokens
        is_filled = sequence.next_fill(match.tokens) is not None
        if not is_filled and not self._chunk_limit(sequence):
            # It lacks only a share of this step, which is no reason to hold up a hand-off.
            return
        if not self._roster.fits(sequence, match):
            self._roster.make_room(sequence, match, self._displaceable_by(sequence))
            match = self._roster.match(sequence)
        if not self._roster.fits(sequence, match):
            self._stop_admitting()
            return
        self._roster.admit(sequence, match)
        if any(offer.source == HANDOFF for offer in sequence.fill_offers):
            seconds = self._costs.chunk_seconds(sequence.next_position, sequence.tokens_left)
            self._policy.charge_prompt(sequence, seconds)

    def _stop_admitting(self) -> None:
        """No later prompt takes the blocks that an earlier one waits for, or it might never run."""
        self._admissions_to_try = 0

    def _waits_for_shared_block(self, sequence: Sequence) -> bool:
        sharer = self._roster.sharer_of(sequence)
        if sharer is None:
            return False
        if sharer.state is State.RECEIVING:
            # A transfer's blocks are usable only at its end, so it must be one that comes first.
            return sharer in self._has_had_turn
        # The sharer computes the block in this prompt's turn, since its own may be far off.
        if sharer.is_prompt:
            self._take_turn(sharer)
        return True

    def _displaceable_by(self, newcomer: Sequence) -> list[Sequence]:
        candidates = [
            other
            for other in self._roster.admitted
            if other.state in (State.RUNNING, State.RECEIVING) and other not in self._has_had_turn
        ]
        return self._policy.displaceable(newcomer, candidates, self._costs)

    def _take_turn(self, sequence: Sequence) -> None:
        if sequence in self._has_had_turn:
            return
        self._has_had_turn.add(sequence)
        if sequence.state is not State.RUNNING or sequence.must_yield:
            return
        limit = self._chunk_limit(sequence)
        if not limit:
            return
        if not self._roster.regain_blocks(sequence):
            self._stop_admitting()
            return
        start = sequence.next_position
        self._step.add_prompt(sequence, limit)
        if sequence.next_position > start:
            self._charge(sequence, start)
            self._ends_a_prompt |= not sequence.tokens_left

    def _charge(self, sequence: Sequence, start: int) -> None:
        """The first chunk of a step also pays what every step costs."""
        is_first = len(self._step.chunks) == 1
        before = 0 if is_first else self._costs.seconds(self._work)
        self._work = self._work.with_chunk(start, sequence.next_position - start)
        self._policy.charge_prompt(sequence, self._costs.seconds(self._work) - before)

    def _is_far_from_its_end(self, sequence: Sequence) -> bool:
        seconds = self._costs.chunk_seconds(sequence.next_position, sequence.tokens_left)
        return seconds > _MANY_STEPS * self._seconds

    def _can_end_in_spare_time(self, sequence: Sequence) -> bool:
        """Only a step's first prompt may, since a later one would delay that one's first token."""
        if self._work.prompt_tokens:
            return False
        whole = self._work.with_chunk(sequence.next_position, sequence.tokens_left)
        return self._costs.seconds(whole) <= self._seconds + self._seconds_to_spare

    def _chunk_limit(self, sequence: Sequence) -> int:
        """The most tokens that the step has room for. With too few, the step counts as full."""
        if self._is_step_full:
            return 0
        # A prompt that is wholly cached is still admitted by a step that has room.
        wanted = max(1, sequence.tokens_left)
        most = min(wanted, self._token_limit - self._step.token_count)
        limit = self._costs.tokens_within(self._seconds, self._work, sequence.next_position, most)
        is_cut_only_by_time = limit < most and most == wanted
        if is_cut_only_by_time and self._can_end_in_spare_time(sequence):
            limit = most
        least = min(most, MIN_CHUNK_TOKENS)
        if self._ends_a_prompt and self._is_far_from_its_end(sequence):
            # Its chunk would delay that prompt's first token, and gain its own almost nothing.
            limit = 0
        if limit < least:
            limit = 0 if self._work.prompt_tokens else least
        self._is_step_full = not limit
        if sequence.is_scoring_prompt:
            # Each scored token takes a row of logits, and memory is planned for max_num_seqs rows.
            limit = min(limit, max(0, self._config.max_num_seqs - self._step.sample_count))
        return limit
