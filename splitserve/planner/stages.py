"""Cuts the layers into pipeline stages."""

from bisect import bisect_left
from itertools import accumulate, pairwise
from typing import NamedTuple


class _Split(NamedTuple):
    """A way to cut some leading layers into stages."""

    # The sum of the squares of the stages' sizes is least when they are most even.
    squares: int
    cuts: list[int]


def balance_stages(sizes: list[int], stages: int) -> list[range]:
    """The contiguous split with the lowest peak and, among those, the most even one."""
    totals = [0, *accumulate(sizes)]
    peak = _lowest_peak(sizes, stages)
    # This has the best split of each number of leading layers into the stages so far.
    best = {0: _Split(0, [0])}
    for _ in range(stages):
        longer: dict[int, _Split] = {}
        for start, split in best.items():
            for end in range(start + 1, len(totals)):
                size = totals[end] - totals[start]
                if size > peak:
                    break
                squares = split.squares + size * size
                if end not in longer or squares < longer[end].squares:
                    longer[end] = _Split(squares, [*split.cuts, end])
        best = longer
    return [range(start, end) for start, end in pairwise(best[len(sizes)].cuts)]


def _lowest_peak(sizes: list[int], stages: int) -> int:
    def fits(peak: int) -> bool:
        stages_used = 1
        filled = 0
        for size in sizes:
            if filled + size > peak:
                stages_used += 1
                filled = 0
            filled += size
        return stages_used <= stages

    candidates = range(max(sizes), sum(sizes) + 1)
    return candidates[bisect_left(candidates, True, key=fits)]
