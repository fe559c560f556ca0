"""Losing workers in the middle of requests."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from splitserve.launch.restarts import restart_delay
from tests.support.checkpoints import TOLERANCE
from tests.support.cluster import cached_tokens, in_parallel, random_prompt, run, wait_for
from tests.support.site import Site, frozen

SAMPLED = {"max_tokens": 150, "temperature": 1, "seed": 7, "frequency_penalty": 0.5}


@pytest.fixture(scope="module")
def site(checkpoints, tmp_path_factory):
    with Site(tmp_path_factory.mktemp("failover"), checkpoints["v3"]) as site:
        site.prefill, *site.decodes = site.add_workers("prefill", "decode", "decode")
        with site.fault("slow-steps"):
            yield site
        assert not any("Traceback" in service.output for service in site.all_services)


@pytest.fixture(autouse=True)
def two_decode_workers(request):
    if "site" in request.fixturenames:
        site = request.getfixturevalue("site")
        site.decodes = [worker for worker in site.decodes if worker.process.poll() is None]
        site.decodes += site.add_workers(*["decode"] * (2 - len(site.decodes)))
        wait_for(lambda: [w["state"] for w in site.workers("decode")] == ["ready"] * 2)
        site.wait_until_clean()


def disturbed(site, prompt, disturb, **fields):
    """A stream whose decode worker is disturbed after its tenth event, which must not show."""
    expected, times = site.stream(prompt, **fields, cache_salt="undisturbed"), []
    site.wait_until_clean()

    def on_event(count):
        times.append(time.monotonic())
        if count == 10:
            disturb(site.busy_decode(site.decodes))

    reply = site.stream(prompt, on_event, **fields)
    for name in ("text", "token_ids", "finish_reason"):
        assert [c[name] for c in reply["choices"]] == [c[name] for c in expected["choices"]]
    assert reply["usage"] == expected["usage"] and site.logprob_error(prompt, reply) <= TOLERANCE
    return reply["splitserve"]["failovers"], max(b - a for a, b in pairwise(times))


def test_a_killed_workers_answers_go_on_elsewhere_within_two_seconds(site):
    failovers, pause = disturbed(
        site, random_prompt(70, "killed"), lambda worker: worker.process.kill(), **SAMPLED, n=2
    )
    print(f"pause: {pause:.3f} s")
    assert failovers == 2 and pause < 2


def test_r8_a_frozen_worker_is_unready_loses_its_stream_and_comes_back(site):
    stack, victims = contextlib.ExitStack(), []

    def freeze(worker):
        victims.append(worker.id)
        stack.enter_context(frozen(worker.process))

    with stack:
        assert disturbed(site, random_prompt(70, "frozen"), freeze, **SAMPLED)[0] == 1
        assert site.state(victims[0]) in ("unready", None)
    wait_for(lambda: site.state(victims[0]) == "ready")


def test_a_worker_whose_python_hangs_loses_its_stream_though_it_answers_pings(site):
    with contextlib.ExitStack() as stack:

        def hang(worker):
            stack.enter_context(site.fault(f"hang-loop-{worker.process.pid}"))

        assert disturbed(site, random_prompt(70, "hung"), hang, **SAMPLED)[0] == 1


def test_a_frozen_prefill_worker_costs_a_recompute(site):
    with frozen(site.prefill.process):
        assert (
            site.matches(random_prompt(200, "no prefill"))["splitserve"]["prefill_worker"] is None
        )
    wait_for(lambda: site.state(site.prefill.id) == "ready")


@pytest.mark.parametrize("how", ["command", "SIGTERM"])
def test_a_drained_worker_finishes_its_stream_and_takes_no_more(site, how):
    leaving = []

    def drain(worker):
        leaving.append(worker)
        if how == "command":
            assert run("drain", worker.id, "--url", site.url, "--no-wait").returncode == 0
        else:
            worker.process.terminate()
        wait_for(lambda: site.state(worker.id) == "draining")
        others = [site.complete([5 + i])["splitserve"]["decode_worker"] for i in range(3)]
        assert worker.id not in others

    assert disturbed(site, random_prompt(70, how), drain, **SAMPLED | {"max_tokens": 250})[0] == 0
    assert leaving[0].process.wait(15) == 0
    assert "There is no worker" in run("drain", leaving[0].id, "--url", site.url).stderr


def test_r1_a_restarted_worker_is_not_credited_with_its_old_cache(site):
    prompt, address = random_prompt(100, "restart"), site.prefill.address
    site.complete(prompt)
    site.prefill.process.kill()
    wait_for(lambda: not site.workers("prefill"))
    site.prefill = site.worker("prefill", "--grpc-port", address.rpartition(":")[2])
    site.prefill.id = wait_for(lambda: site.workers("prefill"))[0]["id"]
    reply = site.matches(prompt + random_prompt(40, "more"))
    assert (cached_tokens(reply), reply["splitserve"]["prefill_worker"]) == (0, site.prefill.id)


def test_a_burst_with_one_new_prefix_computes_it_once(site):
    head, before = random_prompt(320, "burst"), site.counter("prefill", "computed_tokens")
    replies = in_parallel(site.complete, [head + random_prompt(21, i) for i in range(8)])
    site.wait_until_clean()
    assert site.counter("prefill", "computed_tokens") - before == 320 + 8 * 20
    assert sorted(map(cached_tokens, replies)) == [0] + [320] * 7


def test_a_request_that_kills_workers_is_stopped_after_three(site):
    site.decodes += site.add_workers("decode", "decode")
    with site.fault("poison"):
        response = site.post([5, 1, 5])
    assert response.status_code == 500 and "not tried again" in response.json()["error"]["message"]
    site.matches([5, 6])
    wait_for(lambda: sum(worker.process.poll() is None for worker in site.decodes) == 1)


def test_a_stream_with_no_spare_waits_for_one(site):
    with ThreadPoolExecutor() as threads:

        def replace_all(_):
            for worker in site.decodes:
                worker.process.kill()
            threads.submit(lambda: site.decodes.extend(site.add_workers("decode")))

        assert disturbed(site, random_prompt(70, "alone"), replace_all, **SAMPLED)[0] >= 1


def test_a_request_with_no_token_yet_waits_for_a_lone_router_to_restart(site):
    site.complete([5])
    site.routers[0].process.kill()
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(site.matches, [5, 6, 7], request_id="patient")
        site.routers[0] = site.router(0)
        assert reply.result()["usage"]["completion_tokens"] == 6
    logs = "".join(service.output for service in site.all_services)
    assert logs.count("request=cmpl-patient outcome=") == 1


def test_restarts_back_off_until_a_service_has_been_stable():
    delays = [0]
    for _ in range(9):
        delays.append(restart_delay(delays[-1], seconds_in_service=1))
    assert delays[1:] == [0.5, 1, 2, 4, 8, 16, 32, 60, 60]
    assert restart_delay(60, seconds_in_service=100) == 0.5
