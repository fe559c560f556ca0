"""Chooses among workers. Pure functions of what the router knows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

PolicyName = Literal["cache-aware", "round-robin"]

# A miss costs its own time and also fills a second cache with the same prefix.
MISS_WEIGHT = 4
# A stream slows its neighbours about as much as fetching this many prompt tokens delays one.
TOKENS_PER_STREAM = 256


@dataclass(frozen=True)
class Candidate:
    uncached_tokens: int
    queued_tokens: int
    requests: int
    free_tokens: int  # room in the cache, counting blocks that can be evicted


def prefill_cost(candidate: Candidate) -> float:
    return MISS_WEIGHT * candidate.uncached_tokens + candidate.queued_tokens


def decode_cost(candidate: Candidate) -> float:
    lacking = max(0, candidate.uncached_tokens - candidate.free_tokens)
    return (
        candidate.uncached_tokens + MISS_WEIGHT * lacking + TOKENS_PER_STREAM * candidate.requests
    )


def choose(
    policy: PolicyName,
    candidates: Sequence[Candidate],
    cost: Callable[[Candidate], float],
    turn: int,
) -> int:
    """The index of the winner. Equals take turns, so that new prefixes spread out."""
    if policy == "round-robin":
        return turn % len(candidates)
    costs = [cost(candidate) for candidate in candidates]
    least = min(costs)
    cheapest = [index for index, value in enumerate(costs) if value == least]
    return cheapest[turn % len(cheapest)]
