"""Measures how quickly a source delivers blocks, to decide whether computing them is quicker."""

import time
from collections import deque

# A read may wait this long for a step or a thread, however fast its source is.
_WAIT_SECONDS = 0.05

_KEPT_READS = 8
# The first reads from a peer also connect to it, so fewer than this say nothing.
_LEAST_READS = 3
# A source that is shunned is measured no more, so it gets another chance after this long.
_MEMORY_SECONDS = 60


class ReadSpeed:
    def __init__(self) -> None:
        # Each read has its time, and its seconds for a token.
        self._reads: deque[tuple[float, float]] = deque(maxlen=_KEPT_READS)

    def note(self, tokens: int, seconds: float) -> None:
        self._reads.append((time.monotonic(), max(0, seconds - _WAIT_SECONDS) / tokens))

    @property
    def seconds_per_token(self) -> float:
        """The best of the recent reads, since one stall says little. It is 0 if they are few."""
        oldest = time.monotonic() - _MEMORY_SECONDS
        recent = [seconds for read_at, seconds in self._reads if read_at >= oldest]
        return min(recent) if len(recent) >= _LEAST_READS else 0
