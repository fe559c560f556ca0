"""Builds each step and applies its results. It handles integers, never tensors.

A sequence gets blocks for all its known tokens at once, and then grows a block at a time. When no
block is left, a running sequence is preempted: it gives its blocks up and is recomputed later.
Sequences in a transfer are not preempted, but each transfer ends by itself, so the cache cannot
deadlock. `SchedulingPolicy` makes the choices, and `CacheManager` owns the blocks.
"""

import math
from collections import deque
from dataclasses import dataclass, replace
from itertools import count, islice

from splitserve.config import EngineConfig
from splitserve.engine.executor import ExecutorTraits
from splitserve.engine.policy import SchedulingPolicy
from splitserve.engine.sampling_params import Samples
from splitserve.engine.sequence import FinishReason, Sequence, State
from splitserve.engine.speculation import Speculator
from splitserve.engine.step import Chunk, Step
from splitserve.kvcache.manager import CacheManager

# Ranks keep tables by these numbers, so no two admissions in a process may share one.
_ADMISSIONS = count()


@dataclass
class SchedulerStats:
    # These are the sequences that hold blocks now, and those that wait for them.
    running: int = 0
    waiting: int = 0
    # These are totals since the start.
    preemptions: int = 0
    computed_tokens: int = 0
    prompt_tokens: int = 0
    hit_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Scheduler:
    def __init__(
        self,
        config: EngineConfig,
        cache: CacheManager,
        policy: SchedulingPolicy,
        traits: ExecutorTraits,
    ) -> None:
        self._config = config
        self._cache = cache
        self._policy = policy
        self._stages = traits.pipeline_stages
        # Overlap scheduling plans a step before the last is back, so that the ranks never wait.
        # A pipeline overlaps by itself, and drafts must be verified before the next step is known.
        self._overlaps = (
            traits.supports_overlap and self._stages == 1 and not config.speculative_tokens
        )
        self._speculator = Speculator(cache, config.speculative_tokens, traits.uses_mtp)
        self._waiting: deque[Sequence] = deque()
        # These are the sequences that hold blocks, in order of admission.
        self._admitted: list[Sequence] = []
        self._changed: set[Sequence] = set()
        self._totals = SchedulerStats()

    def stats(self) -> SchedulerStats:
        return replace(self._totals, running=len(self._admitted), waiting=len(self._waiting))

    def take_changed(self) -> set[Sequence]:
        """The sequences that have advanced or finished since the last call."""
        changed = self._changed
        self._changed = set()
        return changed

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence in any state. One in flight keeps its blocks until its step is back."""
        if sequence.state is not State.FINISHED:
            self._finish(sequence, FinishReason.CANCELLED)

    def end_fill(self, sequence: Sequence, valid_tokens: int) -> None:
        """Ends a transfer after which the first `valid_tokens` have entries. The rest are computed.

        If the transfer brought nothing usable, the sequence starts over in other blocks, because
        an abandoned read may still write to these.
        """
        assert sequence.allocation
        is_progress = valid_tokens > sequence.computed
        if is_progress and self._cache.can_resume(sequence.allocation, valid_tokens):
            sequence.state = State.RUNNING
            self._advance(sequence, valid_tokens)
        else:
            self._requeue(sequence)

    def can_schedule(self, steps_in_flight: int) -> bool:
        if steps_in_flight < self._stages:
            return True
        if not self._overlaps or steps_in_flight > 1:
            return False
        # A preemption must be able to choose among all sequences, so none may be in flight.
        if self._cache.is_exhausted:
            return False
        # A grammar needs the previous sample on the host, so its sequence could join only every
        # other overlapped step, and would run at half speed. The next step waits for it instead.
        return not any(sequence.guide and sequence.has_pending_token for sequence in self._admitted)

    def schedule(self) -> Step | None:
        """Plans the next step: first a token for each decoding sequence, then prompts."""
        self._refuse_what_cannot_fit()
        step = Step(self._cache)
        decodes = [
            sequence
            for sequence in self._admitted
            if sequence.is_decoding or (self._overlaps and sequence.has_pending_token)
        ]
        self._schedule_decodes(step, decodes)
        tokens_left = self._config.step_tokens - step.token_count
        self._schedule_prompts(step, self._policy.prompt_budget(tokens_left, len(decodes)))
        return step if step.chunks else None

    def update(self, step: Step, samples: Samples) -> None:
        """Applies a finished step. `samples` answers its sample requests, in order."""
        remaining = iter(samples)
        for sequence, chunk in zip(step.sequences, step.chunks, strict=True):
            sequence.in_flight -= len(chunk.tokens)
            own_samples = list(islice(remaining, len(chunk.sample_requests)))
            reason = self._apply(sequence, chunk, own_samples)
            if sequence.state is State.FINISHED:
                self._release_if_idle(sequence)
            elif reason:
                self._finish(sequence, reason)
        self._totals.computed_tokens += step.token_count

    def _schedule_decodes(self, step: Step, decodes: list[Sequence]) -> None:
        step_tokens = self._config.step_tokens
        # Decodes are spread over the pipeline's stages, or all but one stage would be idle.
        batch_size = min(step_tokens, math.ceil(len(decodes) / self._stages))
        # Drafts get only the tokens that neither a decode nor a prompt could use.
        draft_budget = step_tokens - batch_size
        if self._waiting or len(decodes) < len(self._admitted):
            draft_budget -= self._policy.prompt_budget(step_tokens, len(decodes))
        for sequence in decodes:
            if len(step.chunks) == batch_size:
                break
            if sequence.awaits_mask:
                continue
            if self._overlaps and sequence.has_pending_token:
                # A token that is scheduled early is not worth a preemption.
                if self._grow(sequence, len(sequence.tokens) + 1):
                    step.add_pending(sequence)
            elif not sequence.in_flight and self._grow_or_preempt(sequence):
                drafts = self._speculator.propose(sequence, draft_budget, len(self._admitted))
                draft_budget -= len(drafts)
                step.add_decode(sequence, drafts)

    def _schedule_prompts(self, step: Step, budget: int) -> None:
        token_limit = step.token_count + budget
        begun = [
            sequence
            for sequence in self._admitted
            if sequence.state is State.RUNNING and not sequence.is_decoding
        ]
        ordered = self._policy.order_prompts(begun, self._waiting)
        is_admitting = True
        # Looking no further than this bounds the work of a step, however long the queue is.
        for sequence in list(islice(ordered, len(begun) + self._config.max_num_seqs)):
            tokens_left = token_limit - step.token_count
            if sequence.state is State.WAITING and is_admitting:
                if self._shares_unfinished_block(sequence):
                    continue
                # Nothing overtakes a sequence that cannot be admitted, or it might never be.
                is_admitting = self._admit(sequence, can_compute=tokens_left > 0)
            if sequence.state is State.RUNNING:
                step.add_prompt(sequence, self._chunk_limit(step, sequence, tokens_left))

    def _chunk_limit(self, step: Step, sequence: Sequence, tokens_left: int) -> int:
        limit = min(tokens_left, self._policy.chunk_tokens(sequence, tokens_left))
        if sequence.is_scoring_prompt:
            # Each scored token takes a row of logits, and memory is planned for max_num_seqs rows.
            limit = min(limit, self._config.max_num_seqs - step.sample_count)
        return limit

    def _shares_unfinished_block(self, sequence: Sequence) -> bool:
        """Whether another sequence is computing a block of this one, which waiting would save."""
        ours = sequence.block_hashes()
        reusable_blocks = min(len(ours), sequence.reusable_tokens // self._cache.block_size)
        for other in self._admitted:
            assert other.allocation
            index = other.allocation.published
            theirs = other.block_hashes()
            is_shared = index < min(reusable_blocks, len(theirs)) and theirs[index] == ours[index]
            if is_shared and not self._cache.is_cached(ours[index]):
                return True
        return False

    def _admit(self, sequence: Sequence, can_compute: bool) -> bool:
        """Gives a waiting sequence its blocks, if it fits and can make a start."""
        if len(self._admitted) >= self._config.max_num_seqs:
            return False
        reusable_blocks = sequence.reusable_tokens // self._cache.block_size
        match = self._cache.match(sequence.block_hashes()[:reusable_blocks])
        fill_end = sequence.fill_end(match.tokens)
        if fill_end is None and not can_compute:
            return False
        # A spare block for each admitted sequence keeps a newcomer from being preempted at once.
        spare_blocks = 0 if sequence.is_prefill_only else len(self._admitted)
        length = len(sequence.tokens)
        if not self._cache.can_reserve(match, length, spare_blocks):
            return False

        self._waiting.remove(sequence)
        self._admitted.append(sequence)
        sequence.allocation = self._cache.reserve(match, length, sequence.input_tokens, fill_end)
        sequence.admission = next(_ADMISSIONS)
        sequence.state = State.RUNNING if fill_end is None else State.RECEIVING
        if sequence.cached_tokens is None:
            sequence.cached_tokens = match.tokens
            self._totals.prompt_tokens += length
            self._totals.hit_tokens += match.tokens
        self._advance(sequence, match.tokens)
        return True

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
                for other in self._admitted
                if other.state is State.RUNNING and not other.in_flight
            ]
            self._totals.preemptions += 1
            self._requeue(self._policy.choose_victim(candidates))
        return False

    def _refuse_what_cannot_fit(self) -> None:
        """Fails the waiting sequences that need blocks of a stuck transfer."""
        stuck_tokens = self._cache.stuck_blocks * self._cache.block_size
        if not stuck_tokens:
            return
        for sequence in list(self._waiting):
            if len(sequence.tokens) > self._cache.capacity_tokens - stuck_tokens:
                self._finish(sequence, FinishReason.NO_ROOM)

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
            self._totals.drafted_tokens += chunk.draft_count
            self._totals.accepted_tokens += accepted_drafts
        self._advance(sequence, valid_tokens)
        return reason

    def _advance(self, sequence: Sequence, computed: int) -> None:
        assert sequence.allocation
        sequence.computed = computed
        self._cache.commit(sequence.allocation, sequence.block_hashes(), computed)
        is_complete = sequence.is_prefill_only and computed == len(sequence.tokens)
        if is_complete and sequence.state is State.RUNNING:
            sequence.state = State.PINNED
        self._changed.add(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        """Takes a sequence's blocks and puts it first in the queue, to be recomputed here."""
        self._release_if_idle(sequence)
        sequence.state = State.WAITING
        sequence.fill_offer = None
        self._waiting.appendleft(sequence)

    def _finish(self, sequence: Sequence, reason: FinishReason) -> None:
        if sequence.state is State.WAITING:
            self._waiting.remove(sequence)
        self._release_if_idle(sequence)
        sequence.state = State.FINISHED
        sequence.finish_reason = reason
        self._changed.add(sequence)

    def _release_if_idle(self, sequence: Sequence) -> None:
        """Gives a sequence's blocks back, unless a step in flight is still writing to them."""
        if sequence.allocation is None or sequence.in_flight:
            return
        self._admitted.remove(sequence)
        self._cache.release(sequence.allocation)
        sequence.allocation = None
        sequence.computed = 0
