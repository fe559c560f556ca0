"""How a gateway spreads requests over routers."""

from collections import Counter
from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from splitserve.gateway.router_link import RouterLink
from splitserve.gateway.spreading import Spreader
from splitserve.v1.router_pb2 import ChatMessage, GenerateRequest


@dataclass(eq=False)
class Link:
    id: str
    decode_workers: frozenset
    calls: tuple = ()
    shares_workers_with = RouterLink.shares_workers_with


def clusters(*sizes):
    return [
        Link(f"router {index}", frozenset(f"{index}/{worker}" for worker in range(size)))
        for index, size in enumerate(sizes)
    ]


def chat(number, turns=0):
    messages = [ChatMessage(role="system", content="Be brief. " * 99)]
    messages += [ChatMessage(role="user", content=f"Question {number}")]
    messages += [ChatMessage(role=role, content="More") for role in ("assistant", "user")] * turns
    return GenerateRequest(messages=messages)


@given(st.lists(st.integers(1, 5), min_size=2, max_size=4), st.booleans())
def test_clusters_get_shares_by_their_decode_workers(sizes, is_one_short_prompt):
    links = clusters(*sizes)
    spreader = Spreader()
    requests = [
        GenerateRequest(prompt="Hi") if is_one_short_prompt else chat(n) for n in range(100)
    ]
    counts = Counter(spreader.choose(links, request, "") for request in requests)
    for link, size in zip(links, sizes, strict=True):
        assert abs(counts[link] - 100 * size / sum(sizes)) <= 3 * (len(links) - 1)


def test_a_conversation_stays_with_its_cluster_and_other_gateways_mostly_agree():
    links = clusters(1, 1)
    spreader = Spreader()
    began = [spreader.choose(links, chat(number), "") for number in range(200)]
    assert [spreader.choose(links, chat(number, turns=2), "") for number in range(200)] == began
    elsewhere = [Spreader().choose(links, chat(number, turns=1), "") for number in range(200)]
    assert sum(ours is theirs for ours, theirs in zip(began, elsewhere, strict=True)) > 160


def test_a_conversation_leaves_a_cluster_that_is_swamped():
    links = clusters(1, 1)
    spreader = Spreader()
    first = spreader.choose(links, chat(0), "")
    first.calls = (None,) * 50
    assert spreader.choose(links, chat(0, turns=1), "") is not first
