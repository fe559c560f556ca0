"""Turning a running worker to prefill or to decode."""

import contextlib
from dataclasses import replace

import pytest

from splitserve.config import RoutingConfig, Security
from tests.support.client import (
    cached_tokens,
    random_prompt,
    router_status,
    steady_load,
    wait_for,
    wait_for_more,
)
from tests.support.command_line import run_in_process
from tests.support.harness import Harness, services
from tests.support.site import RedisServer


@pytest.fixture
def harness():
    with Harness() as running:
        yield running


def switch(harness, worker, role):
    response = harness.set_role(worker.id, role)
    assert response.json() == {"id": worker.id, "role": role}


def test_switches_under_load_lose_no_token(harness):
    prefill, first, second = harness.add_workers("prefill", "decode", "decode")

    def send(number):
        prompt = random_prompt(70, number)
        return prompt, harness.stream(prompt, max_tokens=40)

    changes = [(first, "prefill"), (prefill, "decode"), (second, "prefill"), (first, "decode")]
    with harness.slow_steps(), steady_load(send, clients=6) as results:
        for worker, role in changes:
            wait_for_more(results, 6)
            switch(harness, worker, role)
        wait_for_more(results, 12)
    for prompt, reply in results:
        assert reply["usage"]["completion_tokens"] == 40
        harness.check_logprobs(prompt, reply)
    traces = [reply["splitserve"] for _, reply in results]
    assert any(trace["failovers"] for trace in traces)
    assert {trace["prefill_worker"] for trace in traces} >= {prefill.id, first.id, second.id}
    assert {trace["decode_worker"] for trace in traces[-6:]} <= {prefill.id, first.id}
    harness.wait_until_clean()
    assert f"{first.id} has switched to prefill." in harness.output


def test_one_answer_follows_any_number_of_switches(harness):
    workers = harness.add_workers("decode", "prefill")

    def swap_roles(count):
        if count % 10 == 0 and count <= 120:
            switch(harness, workers[1], "decode")
            switch(harness, workers[0], "prefill")
            workers.reverse()

    prompt = random_prompt(50, "swaps")
    with harness.slow_steps():
        reply = harness.stream(prompt, swap_roles, max_tokens=400)
    harness.check_logprobs(prompt, reply)
    assert reply["usage"]["completion_tokens"] == 400
    assert reply["splitserve"]["failovers"] >= 6


def test_the_cache_stays_and_the_command_says_what_it_did(harness):
    first = harness.add_worker("decode")
    prompt = random_prompt(100, "kept")
    harness.matches(prompt)
    harness.add_worker("decode")
    result = run_in_process("role", first.id, "prefill", "--url", harness.url)
    assert result.stdout == f"{first.id} is a prefill worker.\n"
    assert [worker["id"] for worker in harness.workers("prefill")] == [first.id]
    assert cached_tokens(harness.matches(prompt)) == 96


def test_a_switch_that_cannot_work_is_refused_and_changes_nothing(harness, monkeypatch):
    usual = services.made_up_replica
    monkeypatch.setattr(
        services, "made_up_replica", lambda *given: replace(usual(*given), why_not_decode="Full.")
    )
    prefill, decode = harness.add_workers("prefill", "decode")
    for worker_id, role, status, cause in [
        (prefill.id, "decode", 409, "stays a prefill worker. Full."),
        (decode.id, "prefill", 409, "it is the last decode worker"),
        (decode.id, "both", 400, "prefill or decode, not 'both'"),
        ("decode-0", "prefill", 404, f"The workers are: {decode.id}"),
    ]:
        response = harness.set_role(worker_id, role)
        assert response.status_code == status
        assert cause in response.json()["error"]["message"]
    assert harness.matches(random_prompt(50, "after"))["splitserve"]["prefill_worker"] == prefill.id


def test_a_router_that_knows_a_worker_only_through_redis_follows_its_role():
    with (
        contextlib.closing(RedisServer()) as redis,
        Harness(routers=2, routing=RoutingConfig(redis=redis.url)) as harness,
    ):
        worker, _ = harness.add_workers("decode", "decode", routers=harness.routers[:1])
        switch(harness, worker, "prefill")

        def roles():
            return [each["role"] for each in router_status(harness.routers[1].address)["workers"]]

        wait_for(lambda: roles() == ["prefill", "decode"])


def test_only_an_operator_may_switch_and_anyone_may_ask_if_the_gateway_lives(tmp_path):
    tenants = tmp_path / "tenants.yaml"
    tenants.write_text("tenants:\n  - name: lab\n    keys: [lab-key]\n")
    with Harness(security=Security(["key"], tenants, secret="secret")) as harness:
        harness.http.headers["authorization"] = "Bearer lab-key"
        assert harness.set_role("decode-0", "prefill").status_code == 403
        del harness.http.headers["authorization"]
        assert harness.http.get("/live").status_code == 200
        assert harness.http.get("/health").status_code == 503
