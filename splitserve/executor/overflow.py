"""Runs a graph's work again, eagerly, when its expert exchange has had no room for some token."""

from torch import Tensor

from splitserve.distributed.expert_exchange import ExpertExchange
from splitserve.kernels.runtime import Work

_MOST_SKIPPED_REPLAYS = 63


class OverflowGuard:
    """All of a stage's ranks learn of an overflow together, so they all take the same path.

    Cache entries are written by position, so the second run replaces all that the first one wrote.
    Routing that overflows once is likely to do so again. Each overflow therefore doubles the number
    of steps that skip the graph, and each success halves it.
    """

    def __init__(self, exchange: ExpertExchange | None) -> None:
        self._exchange = exchange
        self._skips_left = 0
        self._next_skips = 0

    def run(self, replay: Work, run_eagerly: Work, hidden: Tensor) -> None:
        """`hidden` has a row for each token. It is the one input that the work may change."""
        exchange = self._exchange
        if exchange is None or not exchange.can_overflow(len(hidden)):
            replay()
            return
        if self._skips_left:
            self._skips_left -= 1
            run_eagerly()
            return

        original = hidden.clone()
        replay()
        if not exchange.has_overflowed():
            self._next_skips //= 2
            return
        self._skips_left = self._next_skips
        self._next_skips = min(2 * self._next_skips + 1, _MOST_SKIPPED_REPLAYS)
        hidden.copy_(original)
        run_eagerly()
