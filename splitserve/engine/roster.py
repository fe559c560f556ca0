"""A scheduler's sequences, and every change in which of them hold blocks.

A sequence gets blocks for all its known tokens at once, and then grows a block at a time. To make
room for a newcomer, it may have to give way:

- A prompt that is computed for a reader gives back only the blocks that it has not written, since
  the reader may be reading the others. It goes on once it can have all of them again. Whichever
  had all its blocks most recently can get them back, so such prompts cannot deadlock.
- Any other sequence is preempted: it gives up all its blocks, as soon as no step and no transfer
  writes to them, and waits again. What it had computed stays in the prefix cache for a while.
"""

from dataclasses import dataclass, replace
from itertools import count

from splitserve.engine.sequence import FinishReason, Sequence, State
from splitserve.kvcache.manager import CacheManager, PrefixMatch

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


class Roster:
    def __init__(self, cache: CacheManager, max_num_seqs: int) -> None:
        self.waiting: list[Sequence] = []
        # These are the sequences that hold blocks, in order of admission.
        self.admitted: list[Sequence] = []
        self.totals = SchedulerStats()
        self._cache = cache
        self._max_num_seqs = max_num_seqs
        self._arrivals = count()
        self._changed: set[Sequence] = set()

    def stats(self) -> SchedulerStats:
        return replace(self.totals, running=len(self.admitted), waiting=len(self.waiting))

    def take_changed(self) -> set[Sequence]:
        changed = self._changed
        self._changed = set()
        return changed

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        sequence.expected_hit = self.match(sequence).tokens
        self.waiting.append(sequence)

    def match(self, sequence: Sequence) -> PrefixMatch:
        return self._cache.match(sequence.reusable_hashes())

    def sharer_of(self, sequence: Sequence) -> Sequence | None:
        """A sequence that is about to have a block of this one, which waiting would save."""
        ours = sequence.block_hashes()
        reusable_blocks = min(len(ours), sequence.reusable_tokens // self._cache.block_size)
        for other in self.admitted:
            assert other.allocation
            index = other.allocation.published
            theirs = other.block_hashes()
            is_shared = index < min(reusable_blocks, len(theirs)) and theirs[index] == ours[index]
            if is_shared and not self._cache.is_cached(ours[index]):
                sequence.expected_hit = index * self._cache.block_size
                return other
        return None

    def fits(self, sequence: Sequence, match: PrefixMatch, blocks: int = 0, slots: int = 0) -> bool:
        """Whether a waiting sequence fits, if others give up these blocks and slots."""
        others = len(self.admitted) - slots
        # A spare block for each admitted sequence keeps a newcomer from being preempted at once.
        spare_blocks = 0 if sequence.is_prefill_only else others
        length = len(sequence.tokens)
        has_blocks = self._cache.can_reserve(match, length, spare_blocks - blocks, leaving=slots)
        return has_blocks and others < self._max_num_seqs

    def admit(self, sequence: Sequence, match: PrefixMatch) -> None:
        length = len(sequence.tokens)
        self.waiting.remove(sequence)
        self.admitted.append(sequence)
        sequence.allocation = self._cache.reserve(match, length, sequence.input_tokens)
        sequence.admission = next(_ADMISSIONS)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = match.tokens
            self.totals.prompt_tokens += length
            self.totals.hit_tokens += match.tokens
        self.go_on_from(sequence, match.tokens)

    def go_on_from(self, sequence: Sequence, cached_tokens: int) -> None:
        """After a hit or a fill, a sequence takes its next fill or else begins to compute."""
        if sequence.next_fill(cached_tokens):
            sequence.state = State.RECEIVING
        else:
            sequence.state = State.RUNNING
            sequence.fill_offers = []
        sequence.expected_hit = cached_tokens
        sequence.must_yield = False
        self.advance(sequence, cached_tokens)

    def make_room(self, newcomer: Sequence, match: PrefixMatch, others: list[Sequence]) -> None:
        """Has the first few of `others` give way, if that would be enough for the newcomer."""
        # Those that are giving way already count first, so that no more do than must.
        others = sorted(others, key=lambda other: not other.must_yield)
        blocks = 0
        slots = 0
        for position, other in enumerate(others):
            assert other.allocation
            if other.may_have_a_reader:
                blocks += self._cache.blocks_after(other.allocation, other.next_position)
            else:
                blocks += self._cache.unshared_blocks(other.allocation, match)
                slots += 1
            if self.fits(newcomer, match, blocks, slots):
                for displaced in others[: position + 1]:
                    self._displace(displaced)
                return

    def regain_blocks(self, sequence: Sequence) -> bool:
        """Whether an admitted prompt has all its blocks, once it has taken back any that it can."""
        assert sequence.allocation
        return self._cache.grow_fully(sequence.allocation, len(sequence.tokens))

    def advance(self, sequence: Sequence, computed: int) -> None:
        assert sequence.allocation
        sequence.computed = computed
        self._cache.commit(sequence.allocation, sequence.block_hashes(), computed)
        is_complete = sequence.is_prefill_only and computed == len(sequence.tokens)
        if is_complete and sequence.state is State.RUNNING:
            sequence.state = State.PINNED
        self._changed.add(sequence)

    def preempt(self, sequence: Sequence) -> None:
        self.totals.preemptions += 1
        self.requeue(sequence)

    def requeue(self, sequence: Sequence) -> None:
        """Takes a sequence's blocks, and has it wait for others."""
        sequence.expected_hit = sequence.computed
        self.release_if_idle(sequence)
        sequence.state = State.WAITING
        sequence.must_yield = False
        self.waiting.append(sequence)

    def finish(self, sequence: Sequence, reason: FinishReason) -> None:
        if sequence.state is State.WAITING:
            self.waiting.remove(sequence)
        self.release_if_idle(sequence)
        sequence.state = State.FINISHED
        sequence.finish_reason = reason
        self._changed.add(sequence)

    def release_if_idle(self, sequence: Sequence) -> None:
        """Gives a sequence's blocks back, unless a step in flight is still writing to them."""
        if sequence.allocation is None or sequence.in_flight:
            return
        self.admitted.remove(sequence)
        self._cache.release(sequence.allocation)
        sequence.allocation = None
        sequence.computed = 0

    def _displace(self, sequence: Sequence) -> None:
        assert sequence.allocation
        if sequence.may_have_a_reader:
            self._cache.shrink(sequence.allocation, sequence.next_position)
            # Ranks take it that the blocks of one admission only grow.
            sequence.admission = next(_ADMISSIONS)
            return
        sequence.was_displaced = True
        if sequence.state is State.RECEIVING or sequence.in_flight:
            sequence.must_yield = True
            self._changed.add(sequence)
        else:
            self.preempt(sequence)
