"""Builds each step and applies its results. It handles integers, never tensors.

A step has a token for each decoding sequence, and then chunks of prompts (`prompt_round.py`). When
a decoding sequence needs a block and none is left, a running sequence is preempted. Sequences in a
transfer are not, but each transfer ends by itself, so the cache cannot deadlock. `SchedulingPolicy`
makes the choices, `Roster` knows who holds blocks, and `CacheManager` owns them.
"""

import math
from itertools import islice

from splitserve.config import EngineConfig
from splitserve.engine.cost_model import CostModel
from splitserve.engine.costs import StepCosts, Work
from splitserve.engine.executor import ExecutorTraits
from splitserve.engine.policy import SchedulingPolicy, StepBudget
from splitserve.engine.prompt_round import PromptRound
from splitserve.engine.roster import Roster, SchedulerStats
from splitserve.engine.sampling_params import Samples
from splitserve.engine.sequence import FinishReason, Sequence, State
from splitserve.engine.speculation import Speculator
from splitserve.engine.step import Chunk, Step
from splitserve.kvcache.manager import CacheManager


class Scheduler:
    def __init__(
        self,
        config: EngineConfig,
        cache: CacheManager,
        policy: SchedulingPolicy,
        traits: ExecutorTraits,
    ) -> None:
        self.cost_model = CostModel(traits.trial_steps)
        self._config = config
        self._cache = cache
        self._policy = policy
        self._stages = traits.pipeline_stages
        # Overlap scheduling plans a step before the last is back, so that the ranks never wait.
        # A pipeline overlaps by itself, and drafts must be verified before the next step is known.
        self._overlaps = (
            traits.supports_overlap and self._stages == 1 and not config.speculative_tokens
        )
        self._plans_early = traits.plans_early
        self._has_only_prompts_in_flight = False
        self._has_new_fill_offer = False
        self._speculator = Speculator(cache, config.speculative_tokens, traits.uses_mtp)
        self._roster = Roster(cache, config.max_num_seqs)

    @property
    def costs(self) -> StepCosts:
        return self.cost_model.costs

    def stats(self) -> SchedulerStats:
        return self._roster.stats()

    def begun_prompt_seconds(self) -> float:
        """The time that has gone into the prompts that are being computed or lent here."""
        return sum(
            self.costs.prompt_seconds(sequence.expected_hit, sequence.computed)
            for sequence in self._roster.admitted
            if sequence.is_prompt or sequence.state is State.PINNED
        )

    def take_changed(self) -> set[Sequence]:
        """The sequences that have advanced, finished or must yield since the last call."""
        return self._roster.take_changed()

    def add(self, sequence: Sequence) -> None:
        self._roster.add(sequence)
        self._has_new_fill_offer |= bool(sequence.fill_offers)

    def admit_fills(self) -> None:
        """Starts the fills of newcomers at once, since they need no share of a step."""
        if self._has_new_fill_offer:
            self._schedule_prompts(Step(self._cache), self._prompts(), StepBudget(prompt_tokens=0))

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence in any state. One in flight keeps its blocks until its step is back."""
        if sequence.state is not State.FINISHED:
            self._roster.finish(sequence, FinishReason.CANCELLED)

    def dismiss_answers(self) -> int:
        """Ends the answers that no fill is writing to. Returns how many there were."""
        answers = [
            sequence
            for sequence in self._roster.admitted + self._roster.waiting
            if sequence.sampling and sequence.state in (State.WAITING, State.RUNNING)
        ]
        for sequence in answers:
            self._roster.finish(sequence, FinishReason.DISMISSED)
        return len(answers)

    def end_fill(self, sequence: Sequence, valid_tokens: int) -> None:
        """Ends a fill after which the first `valid_tokens` have entries.

        If it brought nothing usable, the sequence starts over in other blocks, because an
        abandoned read may still write to these. A fill that had to yield is offered again.
        """
        offer = sequence.next_fill(sequence.computed)
        assert sequence.allocation and offer
        is_progress = valid_tokens > sequence.computed
        if is_progress and self._cache.can_resume(sequence.allocation, valid_tokens):
            sequence.fill_offers.remove(offer)
            self._roster.go_on_from(sequence, valid_tokens)
        elif sequence.must_yield:
            self._roster.preempt(sequence)
        else:
            sequence.fill_offers.remove(offer)
            self._roster.requeue(sequence)
            self._has_new_fill_offer |= bool(sequence.fill_offers)

    def can_schedule(self, steps_in_flight: int) -> bool:
        if steps_in_flight < self._stages:
            return True
        if not self._overlaps or steps_in_flight > 1:
            return False
        if self._has_only_prompts_in_flight and not self._plans_early:
            return False
        # A preemption must be able to choose among all sequences, so none may be in flight.
        if self._cache.is_exhausted:
            return False
        # A grammar needs the previous sample on the host, so its sequence could join only every
        # other overlapped step, and would run at half speed. The next step waits for it instead.
        admitted = self._roster.admitted
        return not any(sequence.guide and sequence.has_pending_token for sequence in admitted)

    def schedule(self) -> Step | None:
        """Plans the next step: first a token for each decoding sequence, then prompts."""
        self._refuse_what_cannot_fit()
        step = Step(self._cache)
        decodes = [
            sequence
            for sequence in self._roster.admitted
            if sequence.is_decoding or (self._overlaps and sequence.has_pending_token)
        ]
        streams = self._work_of_one_step(decodes)
        self._schedule_decodes(step, decodes, streams)

        prompts = self._prompts()
        budget = StepBudget(prompt_tokens=0)
        if prompts:
            budget = self._policy.budget(prompts, streams, self.costs)
            self._policy.charge_streams(step.sequences, self.costs.seconds(streams))
        self._schedule_prompts(step, prompts, budget)
        if not step.chunks:
            return None
        self._has_only_prompts_in_flight = not decodes
        return step

    def update(self, step: Step, samples: Samples) -> None:
        """Applies a finished step. `samples` answers its sample requests, in order."""
        remaining = iter(samples)
        for sequence, chunk in zip(step.sequences, step.chunks, strict=True):
            sequence.in_flight -= len(chunk.tokens)
            own_samples = list(islice(remaining, len(chunk.sample_requests)))
            reason = self._apply(sequence, chunk, own_samples)
            if sequence.state is State.FINISHED:
                self._roster.release_if_idle(sequence)
            elif reason:
                self._roster.finish(sequence, reason)
            elif sequence.must_yield and not sequence.in_flight:
                self._roster.preempt(sequence)
        self._roster.totals.computed_tokens += step.token_count

    def _prompts(self) -> list[Sequence]:
        begun = [sequence for sequence in self._roster.admitted if sequence.is_prompt]
        return begun + self._roster.waiting

    def _work_of_one_step(self, decodes: list[Sequence]) -> Work:
        """Decodes are spread over a pipeline's stages, or all but one stage would be idle."""
        rows = min(self._config.step_tokens, math.ceil(len(decodes) / self._stages))
        keys = sum(sequence.computed for sequence in decodes) / self._stages
        return Work(stream_rows=rows, stream_keys=keys)

    def _draft_budget(self, streams: Work) -> int:
        """Drafts get only the tokens that neither a decode nor a prompt could use."""
        if not self._config.speculative_tokens:
            return 0
        tokens = self._config.step_tokens - int(streams.stream_rows)
        if prompts := self._prompts():
            budget = self._policy.budget(prompts, streams, self.costs)
            most = int(min(tokens, budget.prompt_tokens))
            tokens -= self.costs.tokens_within(budget.seconds, streams, 0, most)
        return tokens

    def _schedule_decodes(self, step: Step, decodes: list[Sequence], streams: Work) -> None:
        draft_budget = self._draft_budget(streams)
        spare_blocks = len(self._roster.admitted)
        for sequence in decodes:
            if len(step.chunks) == streams.stream_rows:
                break
            if sequence.awaits_mask or sequence.must_yield:
                continue
            if self._overlaps and sequence.has_pending_token:
                # A token that is scheduled early is not worth a preemption.
                if self._grow(sequence, len(sequence.tokens) + 1):
                    step.add_pending(sequence)
            elif not sequence.in_flight and self._grow_or_preempt(sequence):
                drafts = self._speculator.propose(sequence, draft_budget, spare_blocks)
                draft_budget -= len(drafts)
                step.add_decode(sequence, drafts)

    def _schedule_prompts(self, step: Step, prompts: list[Sequence], budget: StepBudget) -> None:
        self._has_new_fill_offer = False
        if ordered := self._policy.order_prompts(prompts, self.costs):
            turns = PromptRound(self._config, self._roster, self._policy, self.costs, step, budget)
            turns.run(ordered)

    def _grow(self, sequence: Sequence, tokens: int) -> bool:
        assert sequence.allocation
        return self._cache.grow(sequence.allocation, tokens) >= tokens

    def _grow_or_preempt(self, sequence: Sequence) -> bool:
        """Makes room for a sequence's last token. Returns false if it was itself preempted."""
        while sequence.state is State.RUNNING:
            if self._grow(sequence, len(sequence.tokens)):
                return True
            candidates = [
                other
                for other in self._roster.admitted
                if other.state is State.RUNNING and not other.in_flight
            ]
            self._roster.preempt(self._policy.choose_victim(candidates))
        return False

    def _refuse_what_cannot_fit(self) -> None:
        """Fails the waiting sequences that need blocks of a stuck transfer."""
        stuck_tokens = self._cache.stuck_blocks * self._cache.block_size
        if not stuck_tokens:
            return
        for sequence in list(self._roster.waiting):
            if len(sequence.tokens) > self._cache.capacity_tokens - stuck_tokens:
                self._roster.finish(sequence, FinishReason.NO_ROOM)

    def _apply(self, sequence: Sequence, chunk: Chunk, samples: Samples) -> FinishReason | None:
        """Records one chunk's results. Returns a reason if they end the sequence."""
        score_count = len(chunk.inner_samples) - chunk.draft_count
        scores = samples[:score_count]
        accepted = chunk.accepted(samples[score_count:])
        if scores and sequence.prompt_scores is not None:
            sequence.prompt_scores[chunk.start :] = [score for score in scores if score]
        new_tokens = [token for token in accepted if token]
        if len(new_tokens) < len(accepted) or not all(scores):
            return FinishReason.NOT_A_NUMBER

        valid_tokens = chunk.end - chunk.draft_count
        if valid_tokens > len(sequence.tokens):
            # This chunk was scheduled early, for a token that the sequence ended without.
            return None
        reason = None
        if new_tokens and sequence.state is not State.FINISHED:
            reason = sequence.append(new_tokens)
            # Every token but the newest has an entry now, the accepted drafts included.
            accepted_drafts = len(sequence.tokens) - 1 - valid_tokens
            valid_tokens += accepted_drafts
            self._roster.totals.drafted_tokens += chunk.draft_count
            self._roster.totals.accepted_tokens += accepted_drafts
        self._roster.advance(sequence, valid_tokens)
        return reason
