"""Expert-parallel load balancing (EPLB): places experts, and redundant copies of the busiest."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from splitserve.kernels.sizes import ceil_div
from splitserve.models.shard import ExpertSlots

# The search stops once the busiest group has no more than this times the mean load.
_EVEN_ENOUGH = 1.02
# About this many ways to spend the spare slots are tried.
_ATTEMPTS = 16
# A swap must lower the busiest group's load by this share, so that the swapping ends.
_LEAST_GAIN = 1e-4


def slots_per_group(experts: int, redundant: int, groups: int) -> int:
    """All groups have as many slots, so copies also fill what an uneven division leaves."""
    return min(experts, ceil_div(experts + redundant, groups))


def place_experts(loads: Sequence[int], groups: int, slots: int) -> ExpertSlots:
    """This is deterministic, so every rank finds the same. Equal loads keep the stored order."""
    if groups == 1 or len(set(loads)) == 1:
        return [
            [(group * slots + slot) % len(loads) for slot in range(slots)]
            for group in range(groups)
        ]
    # Copying only the busiest can leave more large shares than groups, so that some groups get
    # two. It may then be better to spend part of the spare slots on idle experts.
    spare = groups * slots - len(loads)
    attempts = []
    for for_busiest in range(spare, -1, -max(1, spare // _ATTEMPTS)):
        placement = _place(loads, _count_copies(loads, groups, for_busiest, spare), groups)
        peak = max(group_loads(placement, loads))
        attempts.append((peak, placement))
        if peak <= _EVEN_ENOUGH * sum(loads) / groups:
            break
    _, best = min(attempts)
    return best


def group_loads(placement: ExpertSlots, loads: Sequence[int]) -> list[float]:
    """Each group's tokens, if an expert's copies share its tokens equally."""
    copies = np.bincount(np.ravel(placement))
    shares = np.array(loads) / copies
    return [float(total) for total in shares[placement].sum(axis=1)]


def _count_copies(loads: Sequence[int], groups: int, for_busiest: int, spare: int) -> list[int]:
    """Gives `for_busiest` spare slots to the busiest experts, and the rest to the idlest."""
    copies = np.ones(len(loads), np.int64)
    for added in range(spare):
        shares = np.array(loads) / copies
        merit = shares if added < for_busiest else -shares
        copies[np.where(copies < groups, merit, -np.inf).argmax()] += 1
    return [int(count) for count in copies]


def _place(loads: Sequence[int], copies: list[int], groups: int) -> ExpertSlots:
    shares = np.array(loads, np.float64) / copies
    all_copies = np.repeat(np.arange(len(loads)), copies)
    busiest_first = all_copies[np.argsort(-shares[all_copies], kind="stable")]
    # Groups take copies in turn, so an expert's copies fall to different groups.
    table = busiest_first.reshape(-1, groups).T.copy()
    while _swap_with_busiest(table, shares):
        pass
    return [sorted(group) for group in table.tolist()]


def _swap_with_busiest(table: NDArray[np.int64], shares: NDArray[np.float64]) -> bool:
    """Makes the swap with the busiest group that leaves the pair's larger load least.

    `table` is [groups, slots], and holds the expert in each slot.
    """
    held = shares[table]
    totals = held.sum(axis=1)
    busiest = int(totals.argmax())
    # The arrays below are indexed by the busiest group's slot, the other group, and its slot.
    moved = held[busiest][:, None, None] - held
    peaks = np.maximum(totals[busiest] - moved, totals[:, None] + moved)
    # No swap may give a group a second copy of an expert.
    is_same = table[busiest][:, None, None] == table
    peaks[is_same.any(axis=2, keepdims=True) | is_same.any(axis=0, keepdims=True)] = np.inf
    slot, group, other_slot = np.unravel_index(peaks.argmin(), peaks.shape)
    if not peaks[slot, group, other_slot] < totals[busiest] * (1 - _LEAST_GAIN):
        return False
    expert = table[busiest, slot]
    table[busiest, slot] = table[group, other_slot]
    table[group, other_slot] = expert
    return True
