"""Two routers on one Redis. The workers have joined only the first."""

import contextlib
import time
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.config import RoutingConfig
from splitserve.v1.router_pb2 import Resume
from tests.support.client import cached_tokens, of_each_choice, random_prompt, wait_for
from tests.support.harness import SHORT_TIMEOUTS, Harness
from tests.support.site import RedisServer, frozen
from tests.support.two_routers import (
    SHARING_SECONDS,
    both_have_all_workers,
    busiest_router,
    cached_tokens_through,
    check_that_a_hung_router_is_left,
    check_that_hits_cross,
    generate,
)


@pytest.fixture
def redis():
    with contextlib.closing(RedisServer()) as server:
        yield server


@pytest.fixture
def harness(redis):
    timeouts = replace(SHORT_TIMEOUTS, probe=1.5)
    with Harness(routers=2, routing=RoutingConfig(redis=redis.url), timeouts=timeouts) as harness:
        harness.add_workers("prefill", "decode", "prefill", "decode", routers=harness.routers[:1])
        wait_for(lambda: both_have_all_workers(harness))
        yield harness


def test_a_prefix_warmed_through_one_router_is_a_hit_through_the_other(harness):
    check_that_hits_cross(harness)


def test_a_slow_stopped_or_emptied_redis_costs_no_request_and_no_worker(harness, redis):
    def serve_for(seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            assert both_have_all_workers(harness)
            new_prompt = random_prompt(40, time.time())
            assert cached_tokens_through(harness.routers[1].address, new_prompt) == 0
            time.sleep(0.2)

    with frozen(redis.process):
        serve_for(3.5)
    redis.close()
    serve_for(1.5)
    redis.start()
    wait_for(lambda: len(redis.client.keys("*:index:*")) == 4)
    redis.client.flushall()
    serve_for(1.5)
    check_that_hits_cross(harness)


def test_a_resumed_call_continues_its_text_from_any_token(harness):
    first_router, second_router = harness.router_addresses

    def tokens_of(replies):
        return [token for reply in replies for token in reply.token_ids]

    def text_of(replies):
        return "".join(reply.text for reply in replies)

    @settings(max_examples=15)
    @given(cut=st.integers(1, 29), seed=st.integers(0, 9))
    def resume_after(cut, seed):
        fields = {"prompt": "fox", "max_tokens": 30, "ignore_eos": True, "stop": ["e!!"]}
        whole = generate(first_router, **fields, seed=seed)
        resume = Resume(answers={0: Resume.Answer(token_ids=tokens_of(whole)[:cut])})
        rest = generate(second_router, **fields, seed=seed, resume=resume)
        assert tokens_of(rest) == tokens_of(whole)[cut:]
        assert text_of(whole).endswith(text_of(rest))
        assert rest[-1].usage == whole[-1].usage

    resume_after()


def test_the_gateway_resumes_through_the_other_router_and_hits_return_after_a_restart(harness):
    killed = []
    prompt = random_prompt(70, "router")
    fields = {"max_tokens": 120, "temperature": 1, "seed": 3, "n": 2}
    harness.complete(prompt)
    expected = harness.stream(prompt, **fields)
    time.sleep(SHARING_SECONDS)

    def kill_the_router(count):
        if count == 20:
            killed.append(busiest_router(harness))
            killed[0].kill()

    with harness.slow_steps():
        reply = harness.stream(prompt, kill_the_router, **fields)
    for field in ("text", "token_ids"):
        assert of_each_choice(reply, field) == of_each_choice(expected, field)
    harness.check_logprobs(prompt, reply)
    assert reply["usage"] == expected["usage"]
    assert cached_tokens(reply) == 64
    assert reply["splitserve"]["failovers"] == 1

    (router,) = killed
    router.start()
    wait_for(lambda: both_have_all_workers(harness))
    # A worker that the router met through Redis gets its prefix index only in the next round.
    time.sleep(SHARING_SECONDS)
    assert [cached_tokens_through(router.address, prompt) for _ in range(4)] == [64] * 4
    harness.wait_until_clean()


def test_the_gateway_leaves_a_router_whose_python_hangs(harness):
    check_that_a_hung_router_is_left(harness, hung=lambda router: router.hung())
