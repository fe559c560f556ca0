"""Places experts, and redundant copies of the busiest, so that ranks are evenly loaded."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from splitserve.kernels.sizes import ceil_div
from splitserve.models.shard import ExpertSlots

_EVEN_ENOUGH = 1.02


def slots_per_group(experts: int, redundant: int, groups: int) -> int:
    """All groups have as many slots, so copies also fill what an uneven division leaves."""
    return min(experts, ceil_div(experts + redundant, groups))


def place_experts(loads: Sequence[int], groups: int, slots: int) -> ExpertSlots:
    """Deterministic, so every rank finds the same placement. Equal loads keep the stored order."""
    if groups == 1 or len(set(loads)) == 1:
        return [[(g * slots + s) % len(loads) for s in range(slots)] for g in range(groups)]
    # Copying only the busiest can leave more large shares than groups, so that some groups get
    # two. It may then be better to spend part of the spare slots on idle experts.
    spare, best = groups * slots - len(loads), None
    for for_busiest in range(spare, -1, -max(1, spare // 16)):
        placement = _place(loads, _count_copies(loads, groups, for_busiest, spare), groups)
        peak = max(group_loads(placement, loads))
        best = min(best or (peak, placement), (peak, placement))
        if peak <= _EVEN_ENOUGH * sum(loads) / groups:
            break
    assert best
    return best[1]


def _place(loads: Sequence[int], copies: list[int], groups: int) -> ExpertSlots:
    shares = np.array(loads, np.float64) / copies
    busiest_first = np.repeat(np.arange(len(loads)), copies)
    busiest_first = busiest_first[np.argsort(-shares[busiest_first], kind="stable")]
    # Dealt like cards, an expert's copies fall to different groups.
    table = busiest_first.reshape(-1, groups).T.copy()
    while _improve(table, shares):
        pass
    return [sorted(group) for group in table.tolist()]


def group_loads(placement: ExpertSlots, loads: Sequence[int]) -> list[float]:
    """An expert's copies share its tokens equally."""
    copies = np.bincount(np.ravel(placement))
    return [float(total) for total in (np.array(loads) / copies)[placement].sum(axis=1)]


def _count_copies(loads: Sequence[int], groups: int, for_busiest: int, spare: int) -> list[int]:
    copies = np.ones(len(loads), np.int64)
    for added in range(spare):
        shares = np.array(loads) / copies
        merit = shares if added < for_busiest else -shares
        copies[np.where(copies < groups, merit, -np.inf).argmax()] += 1
    return [int(count) for count in copies]


def _improve(table: NDArray[np.int64], shares: NDArray[np.float64]) -> bool:
    """Makes the swap with the busiest group that leaves the pair's larger load least."""
    held = shares[table]  # [groups, slots]
    totals = held.sum(axis=1)
    top = int(totals.argmax())
    moved = held[top][:, None, None] - held  # [our slot, their group, their slot]
    peaks = np.maximum(totals[top] - moved, totals[:, None] + moved)
    is_twin = table[top][:, None, None] == table
    peaks[is_twin.any(axis=2, keepdims=True) | is_twin.any(axis=0, keepdims=True)] = np.inf
    ours, group, theirs = np.unravel_index(peaks.argmin(), peaks.shape)
    if not peaks[ours, group, theirs] < totals[top] * (1 - 1e-4):
        return False
    table[top, ours], table[group, theirs] = table[group, theirs], table[top, ours]
    return True
