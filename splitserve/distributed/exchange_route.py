"""The fixed shapes in which a graph exchanges tokens, whatever experts they choose.

Room for every token on every rank would make the traffic grow with the ranks. A route has room
only for what a rank is likely to be sent, so it may overflow, and the step is then run again.

The fewer tokens a pair of ranks exchange, the more their number varies. Among many ranks, a few
neighbours therefore pool their tokens first: each takes those for the ranks that have its own place
in the other pools, and forwards them.
"""

import math
from functools import cache
from typing import NamedTuple

from splitserve.layout import Layout

# A route has room for a rank whose experts are chosen this many times as often as the mean.
_BUSIEST_SHARE = 1.25
# If all ranks were so busy, a layer would overflow with this probability.
_OVERFLOW_CHANCE = 1e-4
# A host has at most this many GPUs, as a rule.
_LARGEST_POOL = 8
# A further hop, or checking for an overflow, must save this many rows to be worth its delay.
_DELAY_ROWS = 256


class Route(NamedTuple):
    ranks: int
    # A rank has at most this many tokens.
    tokens: int
    # This many consecutive ranks pool their tokens. With 1, tokens go straight to their experts.
    pool: int
    # A rank sends this many rows to each pool.
    capacity: int

    @property
    def can_overflow(self) -> bool:
        return self.capacity < self.pool * self.tokens

    @property
    def pooled_rows(self) -> int:
        """The rows that a rank sends within its pool, which has room for every token."""
        return self.pool * self.tokens if self.pool > 1 else 0

    @property
    def delivered_rows(self) -> int:
        return self.ranks // self.pool * self.capacity

    @property
    def cost(self) -> int:
        delays = [self.pool > 1, self.can_overflow].count(True)
        return self.pooled_rows + self.delivered_rows + _DELAY_ROWS * delays


def hit_chance(groups: int, top_k: int, share: float = 1.0) -> float:
    """The probability that a token needs an expert group with `share` times the mean load."""
    return 1 - (1 - min(1, share / groups)) ** top_k


@cache
def cheapest_route(layout: Layout, top_k: int, tokens: int) -> Route:
    """Its cost never falls as the tokens grow, so it bounds the rows of any smaller step."""
    ranks = layout.stage_ranks
    chance = hit_chance(layout.ep, top_k, _BUSIEST_SHARE)
    routes = [Route(ranks, tokens, pool=1, capacity=tokens)]
    for pool in range(1, _LARGEST_POOL + 1):
        if ranks % pool == 0:
            pairs = ranks * ranks // pool
            capacity = _binomial_bound(pool * tokens, chance, _OVERFLOW_CHANCE / pairs)
            routes.append(Route(ranks, tokens, pool, capacity))
    return min(routes, key=lambda route: route.cost)


def _binomial_bound(trials: int, chance: float, tail: float) -> int:
    """The least count that the successes exceed with a probability of at most `tail`."""
    if chance >= 1:
        return trials
    total = 0.0
    for count in range(trials, 0, -1):
        ways = math.lgamma(trials + 1) - math.lgamma(count + 1) - math.lgamma(trials - count + 1)
        total += math.exp(ways + count * math.log(chance) + (trials - count) * math.log1p(-chance))
        if total > tail:
            return count
    return 0
