"""Two routers on one Redis. The workers have joined only the first."""

import contextlib
import time

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.v1.router_pb2 import GenerateRequest, Resume
from splitserve.v1.router_pb2_grpc import RouterStub
from tests.support.checkpoints import TOLERANCE
from tests.support.cluster import cached_tokens, random_prompt, wait_for
from tests.support.site import RedisServer, Site, frozen


@pytest.fixture(scope="module")
def site(checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("routers")
    with (
        contextlib.closing(RedisServer()) as redis,
        Site(folder, checkpoints["v2"], 2, ["--redis", redis.url]) as site,
    ):
        site.redis = redis
        for seed in "12":  # hashes must not depend on it
            options = {"routers": site.addresses[:1], "env": {"PYTHONHASHSEED": seed}}
            site.add_workers("prefill", "decode", **options)
        yield site
        assert not any("Traceback" in service.output for service in site.all_services)


def all_are_ready(site):
    return all([w["state"] for w in site.status_of(i)["workers"]] == ["ready"] * 4 for i in (0, 1))


def generate(site, router, **fields):
    with grpc.insecure_channel(site.addresses[router]) as channel:
        return list(RouterStub(channel).Generate(GenerateRequest(**fields), timeout=30))


def hits(site, router, prompt):
    return generate(site, router, prompt_token_ids=prompt, max_tokens=1)[-1].usage.cached_tokens


def check_that_hits_cross(site, name):
    """By chance, half of the prompts would miss."""
    wait_for(lambda: all_are_ready(site))
    stems = [random_prompt(96, f"{name} {i}") for i in range(6)]
    assert [hits(site, i % 2, [*stem, 5]) for i, stem in enumerate(stems)] == [0] * 6
    time.sleep(1)  # a few rounds of sharing
    assert [hits(site, 1 - i % 2, stems[i] + random_prompt(30, i)) for i in (0, 2, 4, 1, 3, 5)] == [
        96
    ] * 6


def test_r5_a_prefix_warmed_through_one_router_is_a_hit_through_the_other(site):
    check_that_hits_cross(site, "shared")
    wait_for(lambda: [site.status_of(i)["prefix_cache"]["hit_tokens"] for i in (0, 1)] == [576] * 2)
    assert sum(w["counters"]["hit_tokens"] for w in site.workers("prefill")) == 6 * 96


def test_r2_a_slow_stopped_or_emptied_redis_costs_no_request_and_no_worker(site):
    def serves_for(seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            assert all_are_ready(site) and hits(site, 1, random_prompt(40, time.time())) == 0
            time.sleep(0.2)

    with frozen(site.redis.process):
        serves_for(3.5)
    site.redis.close()
    serves_for(1.5)
    site.redis.start()
    wait_for(lambda: len(site.redis.client.keys("*:index:*")) == 4)
    site.redis.client.flushall()
    serves_for(1.5)
    check_that_hits_cross(site, "after redis")


@settings(max_examples=15)
@given(cut=st.integers(1, 29), seed=st.integers(0, 9))
def test_a_resumed_call_continues_its_text_from_any_token(site, cut, seed):
    fields = {"prompt": "fox", "max_tokens": 30, "seed": seed, "ignore_eos": True, "stop": ["e!!"]}
    whole = generate(site, 0, **fields)
    tokens = [token for reply in whole for token in reply.token_ids]
    resume = Resume(answers={0: Resume.Answer(token_ids=tokens[:cut])})
    rest = generate(site, 1, **fields, resume=resume)
    assert [token for reply in rest for token in reply.token_ids] == tokens[cut:]
    assert "".join(r.text for r in whole).endswith("".join(r.text for r in rest))
    assert rest[-1].usage == whole[-1].usage


def test_r2_the_gateway_resumes_through_the_other_router_and_hits_return_after_a_restart(site):
    prompt, fields = (
        random_prompt(70, "router"),
        {"max_tokens": 120, "temperature": 1, "seed": 3, "n": 2},
    )
    site.complete(prompt)
    with site.fault("slow-steps"):
        expected = site.stream(prompt, **fields)
        reply = site.stream(prompt, lambda n: n == 20 and site.routers[0].process.kill(), **fields)
    for name in ("text", "token_ids"):
        assert [c[name] for c in reply["choices"]] == [c[name] for c in expected["choices"]]
    assert site.logprob_error(prompt, reply) <= TOLERANCE
    assert reply["usage"] == expected["usage"] and cached_tokens(reply) == 64
    assert reply["splitserve"]["failovers"] == 1

    site.routers[0] = site.router(0)
    wait_for(lambda: all_are_ready(site))
    time.sleep(1)  # workers that it met through Redis get their index in the next round
    assert [hits(site, 0, prompt) for _ in range(4)] == [64] * 4
    site.wait_until_clean()


def test_the_gateway_leaves_a_router_whose_python_hangs(site):
    wait_for(lambda: all_are_ready(site))
    with contextlib.ExitStack() as stack, site.fault("slow-steps"):

        def hang(count):
            if count == 5:
                busy = max((0, 1), key=lambda i: site.status_of(i)["requests"]["running"])
                stack.enter_context(site.fault(f"hang-loop-{site.routers[busy].process.pid}"))

        reply = site.stream([5, 6, 7], hang, max_tokens=120)
    assert site.logprob_error([5, 6, 7], reply) <= TOLERANCE
    assert (reply["usage"]["completion_tokens"], reply["splitserve"]["failovers"]) == (120, 1)
