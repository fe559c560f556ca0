"""Too much work, clients that misbehave, and the router's count of requests."""

import contextlib
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest

from splitserve.config import RoutingConfig
from splitserve.rpc import calls
from splitserve.v1.router_pb2 import GenerateRequest
from splitserve.v1.router_pb2_grpc import RouterStub
from tests.support.client import random_prompt, wait_for
from tests.support.harness import SHORT_TIMEOUTS, Harness

ENDLESS_STREAM = {"prompt": [5], "ignore_eos": True, "stream": True, "max_tokens": 80_000}


@contextlib.contextmanager
def serving(**routing_fields):
    """Gives a cluster and its decode worker. Afterwards, every request must be accounted for."""
    routing = RoutingConfig(**routing_fields)
    with Harness(routing=routing, kv_cache_tokens=90_000, max_model_len=81_920) as harness:
        _, decode = harness.add_workers("prefill", "decode")
        yield harness, decode
        harness.wait_until_clean()
        check_that_each_request_has_one_logged_outcome(harness)


def check_that_each_request_has_one_logged_outcome(harness):
    logged = re.findall(r"request=(\S+) outcome=(\w+)", harness.routers[0].output)
    outcomes = dict(logged)
    counts = harness.status()["requests"]
    assert len(outcomes) == len(logged) == counts.pop("received")
    assert Counter(outcomes.values()) == Counter(counts)


@contextlib.contextmanager
def unread_streams(harness, count, **fields):
    """Their clients read nothing, and leave at the end of the `with` block."""
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(harness.open_request(**ENDLESS_STREAM | fields))
        yield


def booked_requests(harness):
    (decode,) = harness.workers("decode")
    return decode["booked_requests"]


def everyone_counts(harness, requests):
    """Whether the router's bookings, the worker's own count and the router's are all this."""
    (decode,) = harness.workers("decode")
    running = harness.status()["requests"]["running"]
    return decode["booked_requests"] == decode["running"] == running == requests


def test_load_does_not_drift_after_cancels():
    with serving() as (harness, _):
        with harness.slow_steps(), unread_streams(harness, 3):
            with unread_streams(harness, 100, prompt=random_prompt(40, "cancelled")):
                wait_for(lambda: booked_requests(harness) == 103)
            wait_for(lambda: everyone_counts(harness, 3))
        wait_for(lambda: everyone_counts(harness, 0))


def test_past_the_queue_limit_the_answer_is_429_at_once():
    with (
        serving(max_queued_requests=120) as (harness, decode),
        decode.holding_steps(),
        unread_streams(harness, 120),
    ):
        wait_for(lambda: booked_requests(harness) == 120)
        # No step can run, so this reply did not wait for one.
        response = harness.post([5])
    assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    assert "--max-queued-requests" in response.json()["error"]["message"]


def test_a_request_that_gets_no_token_ends_at_its_deadline():
    with serving(stall_timeout=0.3) as (harness, decode), decode.holding_steps():
        response = harness.post([5])
    assert response.status_code == 504
    assert "--stall-timeout" in response.text


def test_a_client_that_never_reads_is_dropped_and_frees_its_blocks():
    with (
        serving(stall_timeout=2) as (harness, _),
        unread_streams(harness, 1, n=24, logprobs=20, max_tokens=3500),
    ):
        wait_for(lambda: harness.status()["requests"]["failed"] == 1, 120)
        harness.wait_until_clean()


def test_others_keep_moving_while_two_megabytes_are_tokenized():
    # The first prompt is just short enough not to be refused before it is tokenized.
    prompts = [*["é fox, " * 60_000] * 4, "fox " * 500_000]
    statuses_meanwhile = []
    with serving() as (harness, _), ThreadPoolExecutor() as threads:
        refusals = [threads.submit(harness.post, prompt) for prompt in prompts]
        while not all(refusal.done() for refusal in refusals):
            assert harness.http.get("/health").status_code == 200
            statuses_meanwhile.append(harness.post("A fox", max_tokens=1).status_code)
    assert [refusal.result().status_code for refusal in refusals] == [400] * 5
    assert "the prompt alone has" in refusals[0].result().text
    assert statuses_meanwhile.count(200) > len(refusals)


def test_every_request_has_one_logged_outcome_and_no_prompt_is_logged():
    with serving() as (harness, _):
        harness.complete("a secret", request_id="mine\nforged")
        harness.post("a secret", temperature=-1)
        # The gateway refuses this one itself, so no router hears of it.
        harness.post("a secret", temperature="secret")
    assert "request=cmpl-mine%0Aforged outcome=finished" in harness.routers[0].output
    assert harness.gateway.output.count("outcome=rejected") == 1
    assert "secret" not in harness.output


@pytest.mark.parametrize("resume", [{}, {"answers": {0: {}}}])
def test_a_resume_with_no_tokens_is_a_new_request_and_does_not_pass_the_queue(resume):
    with (
        serving(max_queued_requests=1) as (harness, decode),
        decode.holding_steps(),
        unread_streams(harness, 1),
        grpc.insecure_channel(harness.router) as channel,
    ):
        wait_for(lambda: booked_requests(harness) == 1)
        with pytest.raises(grpc.RpcError) as raised:
            next(
                RouterStub(channel).Generate(GenerateRequest(prompt="a", resume=resume), timeout=30)
            )
    assert raised.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_the_only_decode_worker_keeps_taking_requests_while_it_is_too_busy_for_a_probe(monkeypatch):
    # The test decides how long the worker is busy, however slow the machine is.
    monkeypatch.setattr(calls, "MAX_MISSED_PROBES", 10_000)
    probes = []
    note_probe = calls.OpenCalls.note_probe

    def record_probe(self, was_answered):
        probes.append(was_answered)
        note_probe(self, was_answered)

    monkeypatch.setattr(calls.OpenCalls, "note_probe", record_probe)
    timeouts = replace(SHORT_TIMEOUTS, probe=0.5)
    with Harness(timeouts=timeouts) as harness, ThreadPoolExecutor() as threads:
        decode = harness.add_worker("decode")
        with decode.hung():
            probes.clear()
            wait_for(lambda: False in probes)
            assert harness.state(decode.id) == "ready"
            reply = threads.submit(harness.matches, [5])
            wait_for(lambda: booked_requests(harness) == 1)
        assert reply.result()["splitserve"]["failovers"] == 0
        with decode.hung():
            monkeypatch.setattr(calls, "MAX_MISSED_PROBES", 2)
            wait_for(lambda: harness.http.get("/health").status_code == 503)
