"""Spreads a model's requests over its routers, and keeps each conversation with its cache.

A conversation is known by its opening. A hash of that prefers one router, so that all gateways
agree without sharing anything. A gateway overrules the hash when that router has had more than
its share, and then remembers where the conversation went.
"""

import math
from collections import Counter, OrderedDict
from weakref import WeakKeyDictionary

import xxhash

from splitserve.gateway.router_link import RouterLink
from splitserve.v1.router_pb2 import GenerateRequest

_REMEMBERED_CONVERSATIONS = 65536
# A prompt that is no chat is known by this many characters, or a quarter as many tokens.
_OPENING_CHARACTERS = 256
_OPENING_TOKENS = _OPENING_CHARACTERS // 4
# A chat's system prompt and first question are within so many messages.
_OPENING_MESSAGES = 8
# A router may get this many requests more than its share before others are preferred.
_MOST_LEAD = 2
# A lead beyond this is forgiven, or a router that has joined would get all requests for long.
_MOST_REMEMBERED_LEAD = 16
# A conversation leaves its workers only if their router has this many times its share of the open
# requests, and some more.
_OVERLOAD_RATIO = 1.5
_OVERLOAD_REQUESTS = 8


class Spreader:
    def __init__(self) -> None:
        self._placed: OrderedDict[int, str] = OrderedDict()
        self._leads: WeakKeyDictionary[RouterLink, float] = WeakKeyDictionary()

    def choose(self, links: list[RouterLink], request: GenerateRequest, tenant: str) -> RouterLink:
        """All the links must lead to different routers that serve the request's model."""
        if len(links) == 1:
            return links[0]
        shares = _shares(links)
        opening = _opening(request, tenant)
        remembered = [link for link in links if link.id == self._placed.get(opening)]
        chosen = max(remembered or links, key=lambda link: _score(opening, link, shares[link]))

        alternatives = links
        may_be_cached = _has_history(request) or (remembered and _is_long(request))
        if may_be_cached and not _is_overloaded(chosen, shares):
            alternatives = [link for link in links if link.shares_workers_with(chosen)]
        if self._leads.get(chosen, 0) >= _MOST_LEAD or _is_overloaded(chosen, shares):
            chosen = min(alternatives, key=lambda link: self._leads.get(link, 0))

        for link, share in shares.items():
            lead = self._leads.get(link, 0) - share + (1 if link is chosen else 0)
            self._leads[link] = max(-_MOST_REMEMBERED_LEAD, min(lead, _MOST_REMEMBERED_LEAD))
        self._placed[opening] = chosen.id
        self._placed.move_to_end(opening)
        if len(self._placed) > _REMEMBERED_CONVERSATIONS:
            self._placed.popitem(last=False)
        return chosen


def _shares(links: list[RouterLink]) -> dict[RouterLink, float]:
    """Each decode worker counts once, in equal parts for the routers that have it."""
    routers_of = Counter(worker for link in links for worker in link.decode_workers)
    weights = {
        link: sum(1 / routers_of[worker] for worker in link.decode_workers) or 1 for link in links
    }
    total = sum(weights.values())
    return {link: weight / total for link, weight in weights.items()}


def _opening(request: GenerateRequest, tenant: str) -> int:
    parts = [tenant, request.cache_salt, request.prompt[:_OPENING_CHARACTERS]]
    parts += map(str, request.prompt_token_ids[:_OPENING_TOKENS])
    for message in request.messages[:_OPENING_MESSAGES]:
        if message.role == "assistant":
            break
        parts.append(message.content)
    return xxhash.xxh3_64_intdigest("\0".join(parts).encode())


def _has_history(request: GenerateRequest) -> bool:
    return any(message.role == "assistant" for message in request.messages[:_OPENING_MESSAGES])


def _is_long(request: GenerateRequest) -> bool:
    characters = sum(len(message.content) for message in request.messages[:_OPENING_MESSAGES])
    characters += len(request.prompt)
    return characters >= _OPENING_CHARACTERS or len(request.prompt_token_ids) >= _OPENING_TOKENS


def _score(opening: int, link: RouterLink, share: float) -> float:
    """Under this weighted rendezvous hashing, a router has the best score for its share of keys."""
    uniform = (xxhash.xxh32_intdigest(f"{opening} {link.id}".encode()) + 0.5) / 2**32
    return share / -math.log(uniform)


def _is_overloaded(link: RouterLink, shares: dict[RouterLink, float]) -> bool:
    fair = shares[link] * sum(len(each.calls) for each in shares)
    return len(link.calls) > _OVERLOAD_RATIO * fair + _OVERLOAD_REQUESTS
