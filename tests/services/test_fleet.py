"""One gateway in front of several routers and clusters."""

from collections import Counter
from dataclasses import replace

import pytest

from splitserve.config import RoutingConfig
from splitserve.gateway import discovery, upstream
from splitserve.gateway.spreading import Spreader
from tests.support.client import (
    cached_tokens,
    random_prompt,
    router_status,
    steady_load,
    wait_for,
    wait_for_more,
)
from tests.support.command_line import run_in_process
from tests.support.harness import SHORT_TIMEOUTS, Harness
from tests.support.harness.model import Weights

OLD = Weights(0, "old")
NEW = Weights(1, "new")
BY_FINGERPRINT = {weights.fingerprint: weights for weights in (OLD, NEW)}


def named(*names):
    return [RoutingConfig(served_model_name=[name]) for name in names]


def start_cluster(harness, router, weights=OLD):
    return harness.add_workers("prefill", "decode", routers=[router], weights=weights)


def received(harness):
    return [router_status(address)["requests"]["received"] for address in harness.router_addresses]


def wait_until_all_serve(harness):
    wait_for(lambda: harness.complete([5]) and all(received(harness)))


def check_weights(harness, prompt, reply):
    weights = BY_FINGERPRINT[reply["system_fingerprint"]]
    assert harness.logprob_error(prompt, reply, weights=weights) <= harness.tolerance


@pytest.mark.parametrize("stops_all_at_once", [False, True])
def test_a_rolling_update_fails_no_request_and_splices_no_answer(stops_all_at_once):
    with Harness(routers=2) as harness:
        old_router, new_router = harness.routers
        old_workers = start_cluster(harness, old_router)

        def send(number):
            prompt = random_prompt(40, number)
            # Several prompts of one request must get the same weights.
            if number % 3 == 0:
                reply = harness.complete([prompt, prompt], max_tokens=20)
            else:
                reply = harness.stream(prompt, max_tokens=20)
            return prompt, reply

        with harness.slow_steps(), steady_load(send, clients=6) as results:
            wait_for_more(results, 10)
            start_cluster(harness, new_router, NEW)
            wait_for(lambda: results[-1][1]["system_fingerprint"] == "new")
            wait_for_more(results, 10)
            for service in [old_router, *old_workers] if stops_all_at_once else [old_router]:
                service.terminate()
            wait_for(lambda: not old_router.is_running)
            wait_for_more(results, 20)

        for prompt, reply in results:
            assert all(len(choice["token_ids"]) == 20 for choice in reply["choices"])
            check_weights(harness, prompt, reply)
        fingerprints = [reply["system_fingerprint"] for _, reply in results]
        assert set(fingerprints[:10]) == {"old"}
        assert set(fingerprints[-10:]) == {"new"}


def test_two_models_are_listed_routed_and_counted_apart():
    with Harness(routers=named("a", "b")) as harness:
        start_cluster(harness, harness.routers[0], OLD)
        _, b_decode = start_cluster(harness, harness.routers[1], NEW)
        assert [model["id"] for model in harness.http.get("/v1/models").json()["data"]] == [
            "a",
            "b",
        ]
        prompt = random_prompt(40, "models")
        for name, expected in [("b", ("b", "new")), ("a", ("a", "old")), ("", ("a", "old"))]:
            reply = harness.complete(prompt, model=name)
            assert (reply["model"], reply["system_fingerprint"]) == expected
            check_weights(harness, prompt, reply)
        assert harness.http.post("/tokenize", json={"model": "b", "prompt": "x"}).is_success
        for path in ("/v1/completions", "/tokenize"):
            refusal = harness.http.post(path, json={"model": "c", "prompt": "x"})
            assert refusal.status_code == 404
            assert "These are: 'a', 'b'." in refusal.text

        assert len(harness.status()["workers"]) == 4
        only_b = harness.http.get("/status?model=b").json()
        assert [cluster["fingerprint"] for cluster in only_b["clusters"]] == ["new"]
        assert "Weights: new" in run_in_process("status", "--url", harness.url).stdout
        assert harness.metrics("splitserve_requests_total", model="b", outcome="finished") == [1]
        assert harness.metrics("splitserve_wanted_workers", role="decode") == [1, 1]
        assert harness.metrics("vllm:num_requests_running", model_name="b") == [0]

        harness.http.post("/reset_prefix_cache").raise_for_status()
        assert [cached_tokens(harness.complete(prompt, model=name)) for name in "ab"] == [0, 0]
        assert harness.http.post(f"/workers/{b_decode.id}/drain").is_success
        harness.expect(
            f"(?s){b_decode.id} has joined.*{b_decode.id} is draining.*{b_decode.id} has left"
        )


def test_a_model_whose_routers_are_lost_is_unavailable_and_the_other_serves_on():
    timeouts = replace(SHORT_TIMEOUTS, spare_router=0.3, router_retry_interval=0.05)
    with Harness(routers=named("a", "b"), timeouts=timeouts) as harness:
        for router in harness.routers:
            start_cluster(harness, router)
        harness.routers[1].kill()
        statuses = [harness.post([5], model=name).status_code for name in "abca"]
        assert statuses == [200, 503, 404, 200]


@pytest.mark.parametrize("shares_workers", [True, False])
def test_routers_take_even_shares_and_conversations_keep_their_hits(monkeypatch, shares_workers):
    spreader = Spreader()
    monkeypatch.setattr(upstream, "Spreader", lambda: spreader)
    with Harness(routers=2) as harness:
        for router in harness.routers:
            harness.add_worker("decode", routers=None if shares_workers else [router])
        wait_until_all_serve(harness)
        # The gateway would otherwise make up for the uneven shares of those first requests.
        spreader._leads.clear()
        before = received(harness)
        conversations = [random_prompt(70, number) for number in range(20)]
        for turn in range(3):
            for prompt in conversations:
                reply = harness.complete(prompt, max_tokens=1)
                assert cached_tokens(reply) >= (64 if turn else 0)
                prompt += random_prompt(10, turn)
        counts = [now - then for now, then in zip(received(harness), before, strict=True)]
        assert all(24 <= count <= 36 for count in counts), counts
        assert harness.status()["requests"]["received"] == sum(received(harness))
        assert len(harness.status()["clusters"]) == (1 if shares_workers else 2)


def test_routers_come_and_go_with_their_name_and_no_stream_is_cut(monkeypatch):
    listed = []

    async def look_up(target):
        if not listed:
            raise OSError("DNS is away.")
        return list(listed) if target == harness.routers[0].address else []

    monkeypatch.setattr(discovery, "look_up", look_up)
    with Harness(routers=2) as harness:
        first, second = harness.router_addresses
        harness.add_worker("decode")

        def routers():
            return Counter(harness.status()["clusters"][0]["routers"])

        listed[:] = [first]
        wait_for(lambda: routers() == {first: 1})

        def move_the_name(count):
            if count == 3:
                listed[:] = [second]
                wait_for(lambda: routers() == {second: 1})

        with harness.slow_steps():
            reply = harness.stream([5, 6], move_the_name, max_tokens=150)
        assert reply["usage"]["completion_tokens"] == 150
        assert reply["splitserve"]["failovers"] == 0
        listed.clear()
        for _ in range(3):
            harness.matches([5, 6])
        assert received(harness) == [1, 3]


def test_refused_requests_raise_the_wanted_workers():
    with Harness(routing=RoutingConfig(max_queued_requests=1), max_num_seqs=1) as harness:
        assert wait_for(lambda: harness.metrics("splitserve_wanted_workers", role="decode")) == [1]
        worker = harness.add_worker("decode")
        worker.executor.step_seconds = 0.02
        harness.complete([5], max_tokens=25)
        assert harness.metrics("splitserve_wanted_workers") == [0, 1]

        # Each of these would take half a second, and the rate is taken over at least 20 s.
        with steady_load(lambda _: harness.post([5], max_tokens=25).status_code) as statuses:
            wait_for_more(statuses, 400)
            assert harness.metrics("vllm:kv_cache_usage_perc") > [0]
        assert statuses.count(200) < 40
        assert harness.metrics("splitserve_wanted_workers", role="decode") >= [5]
