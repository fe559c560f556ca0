"""Cuts the layers into pipeline stages."""

from bisect import bisect_left
from itertools import accumulate


def balance_stages(sizes: list[int], stages: int) -> list[range]:
    """The contiguous split with the lowest peak and, among those, the most even one."""
    ends = [0, *accumulate(sizes)]
    peak = _lowest_peak(sizes, stages)
    # For each number of leading layers: the least sum of squared stage sizes, and its cuts.
    best: dict[int, tuple[int, list[int]]] = {0: (0, [0])}
    for _ in range(stages):
        longer: dict[int, tuple[int, list[int]]] = {}
        for start, (cost, cuts) in best.items():
            for end in range(start + 1, len(ends)):
                if (size := ends[end] - ends[start]) > peak:
                    break
                if end not in longer or cost + size * size < longer[end][0]:
                    longer[end] = cost + size * size, [*cuts, end]
        best = longer
    cuts = best[len(sizes)][1]
    return list(map(range, cuts, cuts[1:]))


def _lowest_peak(sizes: list[int], stages: int) -> int:
    def fits(peak: int) -> bool:
        used, filled = 1, 0
        for size in sizes:
            if filled + size > peak:
                used, filled = used + 1, 0
            filled += size
        return used <= stages

    candidates = range(max(sizes), sum(sizes) + 1)
    return candidates[bisect_left(candidates, True, key=fits)]
