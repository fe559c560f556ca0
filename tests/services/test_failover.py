"""Losing and draining workers, and a lone router, in the middle of requests."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from splitserve.router.failover import MAX_LOSSES_WITHOUT_A_TOKEN
from splitserve.rpc.channels import ChannelPool
from tests.support.client import random_prompt, wait_for
from tests.support.cluster import run
from tests.support.failover import disturb_a_stream
from tests.support.harness import SHORT_TIMEOUTS, Harness

PROMPT = random_prompt(70, "failover")
TIMEOUTS = replace(SHORT_TIMEOUTS, ping_interval=0.2, caller_ping=1.5, probe=1)


@pytest.fixture
def harness():
    with Harness(timeouts=TIMEOUTS) as harness:
        yield harness


@pytest.fixture
def prefill(harness):
    return harness.add_worker("prefill")


@pytest.fixture
def decodes(harness, prefill):
    return harness.add_workers("decode", "decode")


def test_a_killed_workers_answers_go_on_elsewhere_within_two_seconds(harness, decodes):
    killed = disturb_a_stream(harness, decodes, PROMPT, lambda worker: worker.kill(), n=2)
    assert killed.failovers == 2
    assert killed.longest_pause < 2


def test_a_frozen_worker_is_unready_loses_its_stream_and_comes_back(harness, decodes):
    with contextlib.ExitStack() as faults:
        frozen = disturb_a_stream(
            harness, decodes, PROMPT, lambda worker: faults.enter_context(worker.frozen())
        )
        assert frozen.failovers == 1
        assert harness.state(frozen.worker.id) in ("unready", None)
    harness.wait_until_ready(frozen.worker)


def test_a_worker_whose_python_hangs_loses_its_stream_though_it_answers_pings(harness, decodes):
    with contextlib.ExitStack() as faults:
        hung = disturb_a_stream(
            harness, decodes, PROMPT, lambda worker: faults.enter_context(worker.hung())
        )
    assert hung.failovers == 1


def test_a_worker_that_is_cut_off_loses_its_stream_frees_its_blocks_and_rejoins(harness, decodes):
    with contextlib.ExitStack() as faults:
        cut_off = disturb_a_stream(
            harness, decodes, PROMPT, lambda worker: faults.enter_context(worker.disconnected())
        )
    assert cut_off.failovers == 1
    harness.wait_until_ready(cut_off.worker)
    harness.wait_until_clean()


def test_a_frozen_prefill_worker_costs_a_recompute(harness, prefill, decodes):
    with prefill.frozen():
        reply = harness.matches(random_prompt(200, "no prefill"))
    assert reply["splitserve"]["prefill_worker"] is None
    harness.wait_until_ready(prefill)


@pytest.mark.parametrize("how", ["command", "SIGTERM"])
def test_a_drained_worker_finishes_its_stream_and_takes_no_more(harness, decodes, how):
    def drain(worker):
        with worker.holding_steps():
            if how == "command":
                assert run("drain", worker.id, "--url", harness.url, "--no-wait").returncode == 0
            else:
                worker.terminate()
            wait_for(lambda: harness.state(worker.id) == "draining")
            for token in (5, 6, 7):
                assert harness.complete([token])["splitserve"]["decode_worker"] != worker.id

    drained = disturb_a_stream(harness, decodes, PROMPT, drain)
    assert drained.failovers == 0
    wait_for(lambda: not drained.worker.is_running, 15)
    wait_for(lambda: harness.state(drained.worker.id) is None)
    assert "There is no worker" in run("drain", drained.worker.id, "--url", harness.url).stderr


def test_a_stream_that_outlasts_a_drain_goes_on_elsewhere():
    def drain(worker):
        with worker.holding_steps():
            worker.terminate()
            wait_for(lambda: not worker.is_running)

    with Harness(timeouts=replace(SHORT_TIMEOUTS, drain_timeout=0.3)) as harness:
        decodes = harness.add_workers("decode", "decode")
        assert disturb_a_stream(harness, decodes, PROMPT, drain).failovers == 1


def test_a_restarted_worker_is_not_credited_with_its_old_cache(harness, prefill, decodes):
    prompt = random_prompt(100, "restart")
    harness.complete(prompt)
    prefill.kill()
    wait_for(lambda: not harness.workers("prefill"))
    prefill.start()
    harness.wait_until_ready(prefill)
    reply = harness.matches(prompt + random_prompt(40, "more"))
    assert reply["splitserve"]["hits"] == {"memory": 0, "host": 0, "disk": 0, "peer": 96}
    assert reply["splitserve"]["prefill_worker"] == prefill.id


def test_a_request_that_kills_workers_is_stopped_after_three(harness):
    decodes = harness.add_workers(*["decode"] * 4)
    harness.shared.crash_token = 9
    response = harness.post([5, 9, 5])
    harness.shared.crash_token = None
    assert response.status_code == 500
    assert "not tried again" in response.json()["error"]["message"]
    harness.matches([5, 6])
    wait_for(lambda: len([worker for worker in decodes if worker.is_running]) == 1)


def test_a_request_is_not_blamed_for_lost_calls_to_workers_that_live(monkeypatch):
    """A router that wakes from a freeze finds its connections to all workers broken."""
    call = ChannelPool.call
    with Harness() as harness, socket.socket() as refusing:
        harness.add_workers(*["decode"] * MAX_LOSSES_WITHOUT_A_TOKEN)
        refusing.bind(("127.0.0.1", 0))
        broken = [f"127.0.0.1:{refusing.getsockname()[1]}"] * MAX_LOSSES_WITHOUT_A_TOKEN

        def call_over_a_broken_connection(pool, address, *arguments, **options):
            return call(pool, broken.pop() if broken else address, *arguments, **options)

        monkeypatch.setattr(ChannelPool, "call", call_over_a_broken_connection)
        assert harness.matches(PROMPT)["splitserve"]["failovers"] == MAX_LOSSES_WITHOUT_A_TOKEN


def test_a_stream_with_no_spare_waits_for_one(harness, decodes):
    def replace_all(_):
        for worker in decodes:
            worker.kill()
        wait_for(lambda: not harness.workers("decode"))
        harness.add_worker("decode")

    assert disturb_a_stream(harness, decodes, PROMPT, replace_all).failovers >= 1


def test_a_request_with_no_token_yet_waits_for_a_lone_router_to_restart(harness, decodes):
    (router,) = harness.routers
    harness.complete([5])
    router.kill()
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(harness.matches, [5, 6, 7], request_id="waiting")
        with pytest.raises(TimeoutError):
            answer.result(timeout=0.7)
        router.start()
        assert answer.result()["usage"]["completion_tokens"] == 6
    harness.wait_until_clean()
    assert harness.output.count("request=cmpl-waiting outcome=") == 1
