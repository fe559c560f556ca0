"""Chooses among workers. Pure functions of what the router knows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from splitserve.config import RoutingPolicyName

# A miss costs more than its own time: it also fills a second cache with the same prefix, which
# evicts what later requests need. Those that share the prefix divide that cost among them.
LONE_MISS_WEIGHT = 32
# On decode a miss costs only a transfer, so a whole prompt is worth no more than a few streams.
STREAMS_PER_MISSED_PROMPT = 4
# A stream slows its neighbours about as much as computing this many prompt tokens delays one.
TOKENS_PER_STREAM = 256
# Waiting for blocks to come free is worse than joining any likely number of streams.
STREAMS_PER_FULL_CACHE = 64


class Candidate(NamedTuple):
    prompt_tokens: int
    uncached_tokens: int
    queued_tokens: int
    requests: int
    sharers: int  # requests, recent or in progress, that use just this cached prefix
    free_tokens: int  # room in the cache, counting blocks that can be evicted


Costs = Callable[[Sequence[Candidate]], list[float]]


def prefill_costs(candidates: Sequence[Candidate]) -> list[float]:
    """In tokens. A conversation stays with its cache, and a popular prefix spreads out."""
    _, sharers = min((c.uncached_tokens, c.sharers) for c in candidates)
    weight = max(1, LONE_MISS_WEIGHT / (1 + sharers))
    return [weight * c.uncached_tokens + c.queued_tokens for c in candidates]


def decode_costs(candidates: Sequence[Candidate]) -> list[float]:
    """In streams."""
    return [
        c.requests
        + STREAMS_PER_MISSED_PROMPT * c.uncached_tokens / c.prompt_tokens
        + STREAMS_PER_FULL_CACHE * (c.free_tokens < c.uncached_tokens)
        for c in candidates
    ]


def lone_decode_costs(candidates: Sequence[Candidate]) -> list[float]:
    """For when there is no prefill worker, and decode does both jobs."""
    both = zip(prefill_costs(candidates), decode_costs(candidates), strict=True)
    return [tokens + TOKENS_PER_STREAM * streams for tokens, streams in both]


def choose(
    policy: RoutingPolicyName, candidates: Sequence[Candidate], costs: Costs, turn: int
) -> int:
    """The index of the winner. Equals take turns, so that new prefixes spread out."""
    if policy == "round-robin":
        return turn % len(candidates)
    values = costs(candidates)
    least = min(values)
    cheapest = [index for index, value in enumerate(values) if value == least]
    return cheapest[turn % len(cheapest)]
