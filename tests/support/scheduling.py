"""Steps a scheduler with a made-up model, whose cache entries record their whole prefix.

Whenever an entry is read it is compared with the reader's tokens, so a block that was reused,
shared or left unwritten by mistake fails the test at once.
"""

from collections import Counter

from splitserve.config import EngineConfig
from splitserve.engine.costs import StepCosts
from splitserve.engine.executor import ExecutorTraits
from splitserve.engine.policy import FirstComeFirstServed
from splitserve.engine.sampling_params import SampledToken, SamplingParams
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import DEFAULT_PRECEDENCE, PEER, FillOffer, Sequence, State
from splitserve.kvcache.manager import CacheManager
from splitserve.kvcache.sliding_window import WindowBudget
from splitserve.kvcache.spec import FULL, CacheGroup, CacheSpec

BLOCK = 4
# A sliding-window group's name, and how many positions a token reads in it, its own included.
WINDOWS = {"window": 7, "narrow": 3}


def next_token(tokens):
    return hash(tuple(tokens)) % 3


def sample_after(tokens):
    """The next token, with MTP drafts of which only the first few are right."""
    right_drafts = len(tokens) % 7
    continued = [*tokens]
    for index in range(6):
        error = 1 if index > right_drafts else 0
        continued.append(next_token(continued) + error)
    return SampledToken(continued[len(tokens)], drafts=tuple(continued[len(tokens) + 1 :]))


class World:
    """`drafts` is "mtp" or "lookup". Each of `windows` has room for `window_sequences`."""

    def __init__(
        self,
        blocks,
        max_num_seqs=8,
        step_tokens=16,
        stages=1,
        overlaps=False,
        drafts=None,
        windows=(),
        window_sequences=0,
        policy=None,
        costs=None,
    ):
        self.config = EngineConfig(
            block_size=BLOCK,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=step_tokens,
            speculative_tokens=5 if drafts else 0,
        )
        self.lookahead = 1 if drafts == "mtp" else 0
        sliding = tuple(CacheGroup(name, (), BLOCK, 0, WINDOWS[name]) for name in windows)
        self.spec = CacheSpec(CacheGroup(FULL, (), BLOCK, 0), sliding, self.lookahead)
        sizes = {
            group.name: WindowBudget.of(group, self.config, stages).blocks(window_sequences)
            for group in sliding
        }
        self.cache = CacheManager.of(self.spec, {FULL: blocks, **sizes}, self.config, stages)
        policy = policy or FirstComeFirstServed(prompt_tokens_beside_decodes=6)
        traits = ExecutorTraits(stages, supports_overlap=overlaps, uses_mtp=drafts == "mtp")
        self.scheduler = Scheduler(self.config, self.cache, policy, traits)
        self.scheduler.cost_model.costs = costs or StepCosts()
        self.sequences = []
        self._entries = {}
        self._latest_samples = []

    def add(
        self,
        prompt,
        max_tokens=None,
        salt="",
        fill_end=None,
        min_uncached=0,
        pull_ends=(),
        precedence=DEFAULT_PRECEDENCE,
        **sampling,
    ):
        """Without `max_tokens`, the sequence is one that prefill computes for a reader."""
        params = SamplingParams(max_tokens, **sampling) if max_tokens else None
        sequence = Sequence(list(prompt), self.cache.new_hashes(salt), params, len(prompt))
        sequence.precedence = precedence
        sequence.fill_offers = [FillOffer(end, source=PEER) for end in pull_ends]
        if fill_end is not None:
            sequence.fill_offers.append(FillOffer(fill_end, min_uncached))
        self.sequences.append(sequence)
        self.scheduler.add(sequence)
        return sequence

    def fill(self, sequence, end):
        """Ends a sequence's transfer, which has delivered the entries before `end`."""
        self.cache.prepare_fill(sequence.allocation, sequence.next_fill(sequence.computed).end)
        known = [*sequence.tokens, 0]
        self._write(known, sequence.allocation, range(sequence.computed, end))
        self.scheduler.end_fill(sequence, end)

    def finish(self, step):
        """Computes a step and gives the scheduler its results."""
        assert step.token_count <= self.config.max_num_batched_tokens
        samples = []
        for sequence, chunk in zip(step.sequences, step.chunks, strict=True):
            samples += self._compute(sequence, chunk)
        self._latest_samples = samples
        self.scheduler.update(step, samples)

    def run(self):
        """Runs until nothing can be scheduled, and returns the chunk sizes of each step."""
        steps = []
        while step := self.scheduler.schedule():
            steps.append([len(chunk.tokens) for chunk in step.chunks])
            self.finish(step)
        return steps

    def check_ownership(self):
        admitted = [sequence for sequence in self.sequences if sequence.allocation]
        holders = Counter(block for sequence in admitted for block in sequence.allocation.blocks)
        assert self.cache.counts().in_use == len(holders)
        assert self.scheduler.stats().running == len(admitted) <= self.config.max_num_seqs
        for sequence in admitted:
            self._check_entries(sequence, sequence.allocation, sequence.computed)
            unfinished = sequence.allocation.blocks[sequence.computed // BLOCK :]
            assert all(holders[block] == 1 for block in unfinished)

    def check_empty(self):
        stats = self.scheduler.stats()
        assert (stats.running, stats.waiting) == (0, 0)
        for group in self.spec.groups:
            counts = self.cache.counts(group)
            assert counts.free + counts.cached == counts.total

    def _compute(self, sequence, chunk):
        given = chunk.tokens
        if chunk.pending_sample is not None:
            given = [self._latest_samples[chunk.pending_sample].id]
        tokens = sequence.tokens[: chunk.start] + given
        known = chunk.end - chunk.draft_count
        was_dropped = sequence.state is State.FINISHED and known > len(sequence.tokens)
        assert given
        assert was_dropped or tokens[:known] == sequence.tokens[:known]
        self._check_entries(sequence, chunk, chunk.start)

        positions = range(known, chunk.end + 1) if chunk.sample else range(0)
        sampled = [sample_after(tokens[:position]) for position in positions]
        following = [token.id for token in sampled] or [chunk.next_token]
        self._write(tokens[:known] + following, chunk, range(chunk.start, chunk.end))

        score_count = len(chunk.sample_requests) - len(sampled)
        requested = [request.position for request in chunk.sample_requests[score_count:]]
        assert requested == list(positions)
        for request in chunk.sample_requests[score_count:]:
            penalised = tokens[: request.position] if request.params.has_penalties else []
            assert request.resolved(self._latest_samples).earlier_tokens() == penalised
        # A score's logprob is its position, so that a misplaced one shows.
        scores = [
            SampledToken(request.given, position)
            for position, request in enumerate(chunk.sample_requests[:score_count], chunk.start)
        ]
        return scores + sampled

    def _slots(self, holder, position):
        """Where a chunk or an allocation keeps a position's entry, by group."""
        block, offset = divmod(position, BLOCK)
        slots = {FULL: (holder.blocks[block], offset)}
        for name, table in holder.windows.items():
            if block >= table.first:
                slots[name] = (table.blocks[block - table.first], offset)
        return slots

    def _write(self, tokens, holder, positions):
        for position in positions:
            for group, slot in self._slots(holder, position).items():
                self._entries[group, slot] = tokens[: position + 1 + self.lookahead]

    def _check_entries(self, sequence, holder, count):
        """Checks all that the token at position `count` would read."""
        first_read = {FULL: 0}
        for name, table in holder.windows.items():
            first_read[name] = max(0, count + 1 - WINDOWS[name])
            assert sequence.state is State.RECEIVING or table.first * BLOCK <= first_read[name]
        for position in range(count):
            expected = [*sequence.tokens, 0][: position + 1 + self.lookahead]
            for group, slot in self._slots(holder, position).items():
                assert position < first_read[group] or self._entries[group, slot] == expected
