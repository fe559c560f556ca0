"""Speculative decoding: chooses the draft tokens that a decode step will verify.

Drafts come from the model's MTP layer, which attaches them to each sampled token, or from prompt
lookup. Every row is sampled as it would be in a step of its own, so drafts change no answer.
"""

from array import array
from weakref import WeakKeyDictionary

from splitserve.engine.sequence import Sequence
from splitserve.kvcache.manager import CacheManager

_NGRAM_LENGTHS = (4, 3, 2)
_TOKEN_BYTES = 4


class PromptLookup:
    """N-gram drafting: what followed the last few tokens before may follow them again.

    It searches the sequence as bytes, which is quick enough to need no index.
    """

    def __init__(self) -> None:
        self._bytes = bytearray()

    def draft(self, tokens: list[int], count: int) -> list[int]:
        """Returns `count` drafts or none. `tokens` must only ever grow."""
        self._bytes += array("I", tokens[len(self._bytes) // _TOKEN_BYTES :]).tobytes()
        for length in _NGRAM_LENGTHS:
            start = self._find_earlier_ending(length)
            if start is not None:
                followers = tokens[start + length : start + length + count]
                # A match near the end has too few followers, so they repeat, as a loop would.
                return (followers * count)[:count]
        return []

    def _find_earlier_ending(self, length: int) -> int | None:
        """The latest earlier position at which the last `length` tokens also occur."""
        ending = self._bytes[-_TOKEN_BYTES * length :]
        offset = len(self._bytes) - _TOKEN_BYTES * length
        while offset > 0:
            offset = self._bytes.rfind(ending, 0, offset + len(ending) - 1)
            if offset >= 0 and offset % _TOKEN_BYTES == 0:
                return offset // _TOKEN_BYTES
        return None


class Speculator:
    def __init__(self, cache: CacheManager, speculative_tokens: int, uses_mtp: bool) -> None:
        self._cache = cache
        self._speculative_tokens = speculative_tokens
        self._uses_mtp = uses_mtp
        self._lookups: WeakKeyDictionary[Sequence, PromptLookup] = WeakKeyDictionary()

    def propose(self, sequence: Sequence, budget: int, spare_blocks: int) -> list[int]:
        """Returns at most `budget` drafts, and gives the sequence blocks for them.

        No draft is worth a preemption, so `spare_blocks` are left for other sequences to grow.
        """
        # A guide cannot step back over rejected drafts.
        if not self._speculative_tokens or sequence.guide:
            return []
        assert sequence.allocation
        known = len(sequence.tokens)
        count = max(0, min(budget, self._speculative_tokens, sequence.max_length - known - 1))
        if self._uses_mtp:
            drafts = list(sequence.mtp_drafts[:count])
            # The MTP layer writes entries of its own while it makes the next step's drafts.
            wanted = known + len(drafts) + self._speculative_tokens
        else:
            drafts = self._lookup_for(sequence).draft(sequence.tokens, count)
            wanted = known + len(drafts)
        room = self._cache.grow(sequence.allocation, min(wanted, sequence.max_length), spare_blocks)
        return drafts[: room - known]

    def _lookup_for(self, sequence: Sequence) -> PromptLookup:
        if sequence not in self._lookups:
            self._lookups[sequence] = PromptLookup()
        return self._lookups[sequence]
