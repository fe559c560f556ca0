"""Checks on two routers that share four workers through Redis, on the harness or for real."""

import contextlib
import time

import grpc

from splitserve.v1.router_pb2 import GenerateRequest
from splitserve.v1.router_pb2_grpc import RouterStub
from tests.support.client import random_prompt, router_status, wait_for

# Routers exchange their state with Redis several times in this many seconds.
SHARING_SECONDS = 1

_WORKERS = 4
_PREFIXES = 6
_PREFIX_TOKENS = 96


def generate(router_address, **fields):
    with grpc.insecure_channel(router_address) as channel:
        return list(RouterStub(channel).Generate(GenerateRequest(**fields), timeout=30))


def cached_tokens_through(router_address, prompt):
    replies = generate(router_address, prompt_token_ids=prompt, max_tokens=1)
    return replies[-1].usage.cached_tokens


def both_have_all_workers(cluster):
    return all(
        [worker["state"] for worker in router_status(address)["workers"]] == ["ready"] * _WORKERS
        for address in cluster.router_addresses
    )


def check_that_hits_cross(cluster):
    """Warms prefixes through each router, and asks for them through the other.

    A router that placed them by chance would miss half.
    """
    wait_for(lambda: both_have_all_workers(cluster))
    routers = cluster.router_addresses
    prefixes = [random_prompt(_PREFIX_TOKENS, f"prefix {index}") for index in range(_PREFIXES)]
    for index, prefix in enumerate(prefixes):
        assert cached_tokens_through(routers[index % 2], [*prefix, 5]) == 0
    time.sleep(SHARING_SECONDS)

    counts_before = _hit_counts(cluster)
    # In this order, a router that merely takes its workers in turn would miss too.
    for index in (0, 2, 4, 1, 3, 5):
        prompt = prefixes[index] + random_prompt(30, index)
        assert cached_tokens_through(routers[(index + 1) % 2], prompt) == _PREFIX_TOKENS
    expected_counts = [count + _PREFIXES * _PREFIX_TOKENS for count in counts_before]
    wait_for(lambda: _hit_counts(cluster) == expected_counts)


def check_that_a_hung_router_is_left(cluster, hung):
    """`hung(router)` is a context manager that stops that router's Python."""
    prompt = [5, 6, 7]
    wait_for(lambda: both_have_all_workers(cluster))
    with contextlib.ExitStack() as faults, cluster.slow_steps():

        def hang_the_router(count):
            if count == 5:
                faults.enter_context(hung(busiest_router(cluster)))

        reply = cluster.stream(prompt, hang_the_router, max_tokens=120)
    cluster.check_logprobs(prompt, reply)
    assert reply["usage"]["completion_tokens"] == 120
    assert reply["splitserve"]["failovers"] == 1


def busiest_router(cluster):
    statuses = map(router_status, cluster.router_addresses)
    running = [status["requests"]["running"] for status in statuses]
    return cluster.routers[running.index(max(running))]


def _hit_counts(cluster):
    """The tokens that have hit, as each router counts them and as the prefill workers do."""
    statuses = map(router_status, cluster.router_addresses)
    by_routers = [status["prefix_cache"]["hit_tokens"] for status in statuses]
    return [*by_routers, cluster.counter("prefill", "hit_tokens")]
