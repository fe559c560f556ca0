"""The routing policies, which choose among workers. They are pure functions of what is known.

A cost is the work that a request would find and bring, times the worker's pace, plus a penalty for
missing its cache.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from splitserve.config import RoutingPolicyName

# A miss costs more than its own time: it also fills a second cache with the same prefix, which
# evicts what later requests need. The requests that share the prefix divide that cost among them.
UNSHARED_MISS_WEIGHT = 32
# Pulling a token's entries is taken to cost this share of computing them.
PULL_WEIGHT = 1 / 8
# On decode a miss costs only a transfer, so a whole prompt is worth no more than a few sequences.
SEQUENCES_PER_MISSED_PROMPT = 4
# A decoding sequence slows its neighbours about as much as this many prompt tokens delay one.
TOKENS_PER_SEQUENCE = 256
# Waiting for blocks to come free is worse than joining any likely number of sequences.
SEQUENCES_PER_FULL_CACHE = 64


class Candidate(NamedTuple):
    """One replica, as it would be for one request."""

    prompt_tokens: int
    # The replica would have to compute these.
    uncached_tokens: int
    # These two are the load that routers have booked on the replica.
    queued_tokens: int
    requests: int
    # This counts the requests, recent or in progress, that use exactly this cached prefix.
    sharers: int
    # This is the room in the replica's cache, counting blocks that can be evicted.
    free_tokens: int
    # The replica takes this many times as long as the fastest for the same work.
    pace: float = 1
    # It would fetch this many from its tiers or a lender, with the effort of pulling that many.
    fetched_tokens: int = 0
    fetch_effort: float = 0

    @property
    def work_tokens(self) -> float:
        return self.uncached_tokens + PULL_WEIGHT * self.fetch_effort


CostFunction = Callable[[Sequence[Candidate]], list[float]]


def prefill_costs(candidates: Sequence[Candidate]) -> list[float]:
    """Costs in tokens. A conversation stays with its cache, and a popular prefix spreads out."""
    best_cached = min(candidates, key=lambda candidate: (candidate.work_tokens, candidate.sharers))
    miss_penalty = max(0, UNSHARED_MISS_WEIGHT / (1 + best_cached.sharers) - 1)
    return [
        candidate.pace * (candidate.work_tokens + candidate.queued_tokens)
        + miss_penalty * candidate.work_tokens
        for candidate in candidates
    ]


def decode_costs(candidates: Sequence[Candidate]) -> list[float]:
    """Costs in decoding sequences."""
    return [_decode_cost(candidate) for candidate in candidates]


def _decode_cost(candidate: Candidate) -> float:
    missed_tokens = candidate.uncached_tokens + candidate.fetch_effort
    miss_cost = SEQUENCES_PER_MISSED_PROMPT * missed_tokens / candidate.prompt_tokens
    cost = candidate.pace * (candidate.requests + 1) + miss_cost
    if candidate.free_tokens < candidate.uncached_tokens + candidate.fetched_tokens:
        cost += SEQUENCES_PER_FULL_CACHE
    return cost


def lone_decode_costs(candidates: Sequence[Candidate]) -> list[float]:
    """Costs in tokens, for when there is no prefill worker and decode does both jobs."""
    both = zip(prefill_costs(candidates), decode_costs(candidates), strict=True)
    return [tokens + TOKENS_PER_SEQUENCE * sequences for tokens, sequences in both]


def choose(
    policy: RoutingPolicyName, candidates: Sequence[Candidate], costs_of: CostFunction, turn: int
) -> int:
    """Returns the index of the winner. Equals take turns, so that new prefixes spread out."""
    if policy == "round-robin":
        return turn % len(candidates)
    costs = costs_of(candidates)
    lowest = min(costs)
    cheapest = [index for index, cost in enumerate(costs) if cost == lowest]
    return cheapest[turn % len(cheapest)]
