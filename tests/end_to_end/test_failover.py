"""Real decode workers that get real signals in the middle of a stream.

tests/services/test_failover.py has the router's other ways of coping with a lost worker.
"""

import contextlib

import pytest

from splitserve.launch.restarts import restart_delay
from tests.support.client import random_prompt, wait_for
from tests.support.cluster import run
from tests.support.failover import disturb_a_stream
from tests.support.site import Site, frozen


@pytest.fixture(scope="module")
def site(checkpoints, tmp_path_factory):
    with Site(tmp_path_factory.mktemp("failover"), checkpoints["v3"]) as site:
        _, *site.decodes = site.add_workers("prefill", "decode", "decode")
        yield site
        assert "Traceback" not in site.output


@pytest.fixture
def decodes(site):
    """Two ready decode workers. Any that another test has ended is replaced."""
    site.decodes = [worker for worker in site.decodes if worker.is_running]
    site.decodes += site.add_workers(*["decode"] * (2 - len(site.decodes)))
    wait_for(lambda: [worker["state"] for worker in site.workers("decode")] == ["ready"] * 2)
    site.wait_until_clean()
    return site.decodes


def test_a_killed_workers_answers_go_on_elsewhere_within_two_seconds(site, decodes):
    prompt = random_prompt(70, "killed")
    killed = disturb_a_stream(site, decodes, prompt, lambda worker: worker.kill(), n=2)
    assert killed.failovers == 2
    assert killed.longest_pause < 2


@pytest.mark.full
def test_a_frozen_worker_is_unready_loses_its_stream_and_comes_back(site, decodes):
    with contextlib.ExitStack() as faults:

        def freeze(worker):
            faults.enter_context(frozen(worker.process))

        disturbance = disturb_a_stream(site, decodes, random_prompt(70, "frozen"), freeze)
        assert disturbance.failovers == 1
        assert site.state(disturbance.worker.id) in ("unready", None)
    site.wait_until_ready(disturbance.worker)


@pytest.mark.full
def test_a_worker_whose_python_hangs_loses_its_stream_though_it_answers_pings(site, decodes):
    with contextlib.ExitStack() as faults:

        def hang(worker):
            faults.enter_context(site.hung(worker))

        assert disturb_a_stream(site, decodes, random_prompt(70, "hung"), hang).failovers == 1


@pytest.mark.full
@pytest.mark.parametrize("how", ["command", "SIGTERM"])
def test_a_drained_worker_finishes_its_stream_and_exits(site, decodes, how):
    def drain(worker):
        # Steps are held, so that the stream cannot end before the drain has begun.
        with site.fault("hang-rank-0"):
            if how == "command":
                assert run("drain", worker.id, "--url", site.url, "--no-wait").returncode == 0
            else:
                worker.process.terminate()
            wait_for(lambda: site.state(worker.id) == "draining")
        for token in (5, 6, 7):
            assert site.complete([token])["splitserve"]["decode_worker"] != worker.id

    drained = disturb_a_stream(site, decodes, random_prompt(70, how), drain)
    assert drained.failovers == 0
    assert drained.worker.process.wait(15) == 0


def test_restarts_back_off_until_a_service_has_been_stable():
    delays = [0]
    for _ in range(9):
        delays.append(restart_delay(delays[-1], seconds_in_service=1))
    assert delays[1:] == [0.5, 1, 2, 4, 8, 16, 32, 60, 60]
    assert restart_delay(60, seconds_in_service=100) == 0.5
