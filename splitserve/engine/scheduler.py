"""Decides what each step computes. It handles integers, never tensors.

A sequence gets blocks for all its known tokens at once, first come first served, and then grows a
block at a time. When none is left, the youngest running one gives its blocks up and is recomputed
later. Hand-offs are not preempted, but each ends by itself, so the pool cannot deadlock.
"""

from collections import deque
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any

from splitserve.engine.sampling_params import SampleRequest, SamplingParams, Token
from splitserve.engine.sequence import Chunk, Finish, Sequence, State, Step
from splitserve.kvcache.block_pool import BlockPool
from splitserve.kvcache.blocks import blocks_for
from splitserve.kvcache.windows import Windows


@dataclass(frozen=True)
class Limits:
    block_size: int
    max_sequences: int
    max_step_tokens: int
    stages: int = 1  # steps in flight at once, one for each pipeline stage
    # Prompt tokens in a step that also serves streams, which would otherwise stall behind them.
    max_prompt_tokens_beside_streams: int = 128
    # Schedule a stream's next token before the last is back, so that the ranks never wait.
    looks_ahead: bool = False
    draft_tokens: int = 0
    model_drafts: bool = False  # or else they are looked up in the sequence


def _is_stream(sequence: Sequence) -> bool:
    is_last_token = sequence.computed == len(sequence.tokens) - 1
    return sequence.state is State.RUNNING and sequence.sampling is not None and is_last_token


def _is_drawing(sequence: Sequence) -> bool:
    """A step in flight is making its next token, and it has room for another after that."""
    made = len(sequence.tokens) - sequence.prompt_length
    has_room = sequence.sampling is not None and made + 1 < sequence.sampling.max_tokens
    is_sent = sequence.computed + sequence.in_flight == len(sequence.tokens)
    return sequence.state is State.RUNNING and is_sent and has_room


def _draw(sequence: Sequence, drafts: list[int]) -> SampleRequest:
    assert sequence.sampling
    history = sequence.tokens + drafts if sequence.sampling.has_penalties else []
    position = len(sequence.tokens) + len(drafts)
    return SampleRequest(sequence.sampling, position, sequence.prompt_length, history)


def _reusable_tokens(sequence: Sequence) -> int:
    if sequence.is_scoring:
        return len(sequence.prompt_scores or ())
    return len(sequence.tokens) - (sequence.sampling is not None)  # logits need a computed token


class Scheduler:
    def __init__(self, pool: BlockPool, limits: Limits, windows: Windows | None = None) -> None:
        self.pool = pool
        self.windows = windows
        self.limits = limits
        self.waiting: deque[Sequence] = deque()
        self.active: list[Sequence] = []  # those that hold blocks, oldest first
        self.stuck_blocks = 0  # quarantined for so long that they are not worth waiting for
        self.preemptions = 0
        self.computed_tokens = 0
        self.prompt_tokens = 0
        self.hit_tokens = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self._changed: set[Sequence] = set()

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence in any state. One in flight keeps its blocks until its step is back."""
        if sequence.state is State.WAITING:
            self.waiting.remove(sequence)
        if sequence.state is not State.FINISHED:
            self._finish(sequence, Finish.CANCELLED)

    def received(self, sequence: Sequence, tokens: int) -> None:
        """The hand-off has filled the first `tokens` entries."""
        sequence.state = State.RUNNING
        self._advance(sequence, tokens)

    def requeue(self, sequence: Sequence) -> None:
        """Takes a sequence's blocks and puts it first in line, to be recomputed here."""
        self._release(sequence)
        sequence.state, sequence.hand_off_from = State.WAITING, None
        self.waiting.appendleft(sequence)

    def take_changed(self) -> set[Sequence]:
        changed, self._changed = self._changed, set()
        return changed

    def has_room(self, steps_in_flight: int) -> bool:
        if not (self.limits.looks_ahead and steps_in_flight == 1):
            return steps_in_flight < self.limits.stages
        if not self.pool.available:  # a preemption must be able to choose among all
            return False
        # All wait for such a stream, or it would run at half speed.
        return not any(s.needs_its_tokens and _is_drawing(s) for s in self.active)

    def schedule(self) -> Step | None:
        if self.stuck_blocks:
            self._refuse_what_cannot_fit()
        step = Step([], [])
        budget = self.limits.max_step_tokens
        ahead = self.limits.looks_ahead
        streams = [s for s in self.active if _is_stream(s) or (ahead and _is_drawing(s))]
        # Streams are spread over the stages, or all but one stage would wait.
        seats = min(budget, -(-len(streams) // self.limits.stages))
        has_prompts = self.waiting or len(streams) < len(self.active)
        kept = self.limits.max_prompt_tokens_beside_streams if has_prompts else 0  # from drafts
        for sequence in streams:
            if len(step.chunks) >= seats:
                break
            if ahead and _is_drawing(sequence):
                budget -= self._take_unknown(step, sequence)
            elif not sequence.in_flight and self._grow(sequence):
                drafts = self._draft(sequence, budget - kept - (seats - len(step.chunks)))
                budget -= self._take_stream(step, sequence, drafts)
        if streams:
            budget = min(budget, self.limits.max_prompt_tokens_beside_streams)
        for sequence in self.active:
            if budget and sequence.state is State.RUNNING and not _is_stream(sequence):
                budget -= self._take(step, sequence, budget)
        for sequence in list(islice(self.waiting, self.limits.max_sequences)):
            if self._has_twin_at_work(sequence):
                continue
            if not self._admit(sequence, budget > 0):
                break
            if sequence.state is State.RUNNING:
                budget -= self._take(step, sequence, budget)
        rows = accumulate(len(chunk.draws) for chunk in step.chunks)
        for sequence, end in zip(step.sequences, rows, strict=True):
            sequence.draw_row = end - 1
        return step if step.chunks else None

    def update(self, step: Step, tokens: list[Token | None]) -> None:
        """`tokens` answers the step's draws, in order."""
        answers = iter(tokens)
        for sequence, chunk in zip(step.sequences, step.chunks, strict=True):
            self._settle(sequence, chunk, list(islice(answers, len(chunk.draws))))

    def _settle(self, sequence: Sequence, chunk: Chunk, answers: list[Token | None]) -> None:
        sequence.in_flight -= len(chunk.tokens)
        self.computed_tokens += len(chunk.tokens)
        scored = len(chunk.scored) - chunk.drafted
        scores, made = answers[:scored], chunk.accepted(answers[scored:])
        end = chunk.start + len(chunk.tokens) - chunk.drafted
        if scores and sequence.prompt_scores is not None:
            sequence.prompt_scores[chunk.start :] = filter(None, scores)
        finish = None if all(scores) and all(made) else Finish.NOT_A_NUMBER
        if not finish and end <= len(sequence.tokens):  # or its token was never taken
            if made and sequence.state is not State.FINISHED:
                finish = self._append(sequence, made)
                self.drafted_tokens += chunk.drafted
                self.accepted_tokens += len(sequence.tokens) - 1 - end
                end = len(sequence.tokens) - 1
            self._advance(sequence, end)
        if sequence.state is not State.FINISHED and finish:
            self._finish(sequence, finish)
        elif sequence.state is State.FINISHED and not sequence.in_flight:
            self._release(sequence)

    def _refuse_what_cannot_fit(self) -> None:
        room = self.pool.total - self.stuck_blocks
        for sequence in [s for s in self.waiting if self._blocks_needed(s) > room]:
            self.waiting.remove(sequence)
            self._finish(sequence, Finish.NO_ROOM)

    def _runnable(self) -> list[Sequence]:
        return [s for s in self.active if s.state is State.RUNNING and not s.in_flight]

    def _blocks_needed(self, sequence: Sequence) -> int:
        return blocks_for(len(sequence.tokens), self.limits.block_size)

    def _grow(self, sequence: Sequence) -> bool:
        while sequence.state is State.RUNNING:
            if len(sequence.blocks) >= self._blocks_needed(sequence):
                return True
            if self.pool.available:
                self._add_block(sequence)
            else:
                self.preemptions += 1
                self.requeue(self._runnable()[-1])
        return False

    def _add_block(self, sequence: Sequence) -> None:
        sequence.blocks = sequence.blocks + self.pool.allocate(1)  # a step may be reading the old

    def _has_twin_at_work(self, sequence: Sequence) -> bool:
        """Another is computing a block that this one needs, so waiting for it saves the work."""
        reusable = _reusable_tokens(sequence) // self.limits.block_size
        ours = sequence.hashes.of(sequence.tokens)
        for other in self.active:
            at, theirs = other.published, other.hashes.of(other.tokens)
            is_shared = at < min(reusable, len(ours), len(theirs)) and theirs[at] == ours[at]
            if is_shared and not self.pool.match(ours[at : at + 1]):
                return True
        return False

    def _admit(self, sequence: Sequence, can_compute: bool) -> bool:
        seats, windows = len(self.active) + 1, self.windows
        if seats > self.limits.max_sequences or (windows and not windows.has_room_for(seats)):
            return False
        size, known = self.limits.block_size, len(sequence.tokens)
        reusable = _reusable_tokens(sequence)
        names = sequence.hashes.of(sequence.tokens)
        matched = self.pool.match(names[: reusable // size])
        hit = matched[: windows.restorable(names[: len(matched)])] if windows else matched
        cached = len(hit) * size
        threshold = sequence.hand_off_from
        receives = threshold is not None and cached < reusable and known - cached >= threshold
        needed = self._blocks_needed(sequence) - len(hit)
        # A spare block for each stream keeps a newcomer from being preempted at once.
        spare = len(self.active) if sequence.sampling else 0
        if not (receives or can_compute) or needed + spare > self.pool.available_beside(hit):
            return False
        self.waiting.remove(sequence)
        self.active.append(sequence)
        self.pool.hold(hit)
        sequence.blocks, sequence.published = hit + self.pool.allocate(needed), len(hit)
        sequence.state = State.RECEIVING if receives else State.RUNNING
        if windows:
            windows.open(sequence, names[: len(hit)], len(matched), receives)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
            self.prompt_tokens += known
            self.hit_tokens += cached
        self._advance(sequence, cached)
        return True

    def _take(self, step: Step, sequence: Sequence, most: int) -> int:
        # A prompt's next chunk may follow the last down the pipeline, as stages keep their order.
        start, sampling = sequence.computed + sequence.in_flight, sequence.sampling
        if sequence.is_scoring:  # the plan has room for one row of logits for each sequence
            most = min(
                most, max(0, self.limits.max_sequences - sum(len(c.draws) for c in step.chunks))
            )
        if not (tokens := sequence.tokens[start : start + most]):
            return 0
        following = sequence.tokens[start + len(tokens) : start + len(tokens) + 1]
        draw = _draw(sequence, []) if sampling and not following else None
        scored: tuple[SampleRequest, ...] = ()
        if sampling and sequence.is_scoring:
            plain = SamplingParams(1, logprobs=sampling.logprobs or 0)
            successors = sequence.tokens[start + 1 : sequence.prompt_length][: len(tokens)]
            scored = tuple(SampleRequest(plain, 0, 0, [], given=token) for token in successors)
        successor = following[0] if following else sequence.successor
        return self._send(step, sequence, tokens, draw, scored=scored, successor=successor)

    def _draft(self, sequence: Sequence, most: int) -> list[int]:
        """Guesses, with blocks for them and for an MTP layer's next. None is worth a preemption."""
        limits, known = self.limits, len(sequence.tokens)
        if not limits.draft_tokens or sequence.guide or not sequence.sampling:
            return []  # a guide would have to go back over the wrong ones
        end = sequence.prompt_length + sequence.sampling.max_tokens
        most = max(0, min(most, limits.draft_tokens, end - known - 1))
        drafts = list(sequence.drafts[:most])
        if not limits.model_drafts:
            drafts = sequence.lookup.draft(sequence.tokens, most)
        wanted = min(end, known + len(drafts) + limits.draft_tokens * limits.model_drafts)
        lacking = blocks_for(wanted, limits.block_size) - len(sequence.blocks)
        for _ in range(min(lacking, self.pool.available - len(self.active))):
            self._add_block(sequence)
        return drafts[: len(sequence.blocks) * limits.block_size - known]

    def _take_stream(self, step: Step, sequence: Sequence, drafts: list[int]) -> int:
        """Each row draws as it would have in a step of its own, so drafts change no answer."""
        *checks, draw = (_draw(sequence, drafts[:count]) for count in range(len(drafts) + 1))
        tokens = [sequence.tokens[-1], *drafts]
        return self._send(step, sequence, tokens, draw, scored=tuple(checks), drafted=len(drafts))

    def _take_unknown(self, step: Step, sequence: Sequence) -> int:
        """The token that the step in flight is making. It is not worth a preemption."""
        assert sequence.sampling
        start = len(sequence.tokens)
        if start == len(sequence.blocks) * self.limits.block_size:
            if not self.pool.available:
                return 0
            self._add_block(sequence)
        draw = SampleRequest(sequence.sampling, start + 1, sequence.prompt_length, [])
        return self._send(step, sequence, [~sequence.draw_row], draw)

    def _send(
        self,
        step: Step,
        sequence: Sequence,
        tokens: list[int],
        draw: SampleRequest | None,
        **more: Any,
    ) -> int:
        start = sequence.computed + sequence.in_flight
        sequence.in_flight += len(tokens)
        if self.windows:
            self.windows.cover(sequence, start + len(tokens))
        step.sequences.append(sequence)
        step.chunks.append(
            Chunk(tokens, start, sequence.blocks, draw, window=sequence.window, **more)
        )
        return len(tokens)

    def _advance(self, sequence: Sequence, computed: int) -> None:
        sequence.computed = computed
        hashes = sequence.hashes.of(sequence.tokens)
        full = min(len(hashes), computed // self.limits.block_size)
        for index in range(sequence.published, full):
            self.pool.publish(sequence.blocks[index], hashes[index])
        if self.windows:
            self.windows.advance(sequence, hashes, range(sequence.published, full))
        sequence.published = full
        is_done = not sequence.sampling and computed == len(sequence.tokens)
        if is_done and sequence.state is State.RUNNING:
            sequence.state = State.PINNED
        self._changed.add(sequence)

    def _append(self, sequence: Sequence, made: list[Token | None]) -> Finish | None:
        assert sequence.sampling
        for token in filter(None, made):
            sequence.tokens.append(token.id)
            sequence.unsent.append(token)
            sequence.drafts = token.drafts
            if token.id in sequence.sampling.stop_tokens:
                return Finish.STOP
            if len(sequence.tokens) - sequence.prompt_length >= sequence.sampling.max_tokens:
                return Finish.LENGTH
        return None

    def _finish(self, sequence: Sequence, reason: Finish) -> None:
        if sequence.blocks and not sequence.in_flight:
            self._release(sequence)
        sequence.state, sequence.finish = State.FINISHED, reason
        self._changed.add(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.active.remove(sequence)
        self.pool.release(sequence.blocks)
        if self.windows:
            self.windows.close(sequence)
        sequence.blocks, sequence.computed = [], 0
