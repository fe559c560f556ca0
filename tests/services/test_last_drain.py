"""Draining the last decode worker, which leaves the cluster unable to serve."""

from dataclasses import replace

import pytest

from tests.support.command_line import run_in_process
from tests.support.harness import SHORT_TIMEOUTS, Harness

WARNING = "The last decode worker is draining"


@pytest.fixture
def harness():
    # With no probe in the time of a test, only the drain itself can change the router's health.
    timeouts = replace(SHORT_TIMEOUTS, probe_interval=600, drain_notice=600)
    with Harness(timeouts=timeouts) as harness:
        yield harness


def test_draining_the_last_decode_worker_warns_and_makes_the_cluster_unready_at_once(harness):
    def drain(worker):
        return harness.http.post(f"/workers/{worker.id}/drain").json().get("warning", "")

    prefill, spare, last = harness.add_workers("prefill", "decode", "decode")
    assert drain(spare) == ""
    assert harness.http.get("/health").status_code == 200
    assert WARNING not in harness.output

    assert WARNING in drain(last)
    assert harness.http.get("/health").status_code == 503
    assert drain(prefill) == ""
    assert harness.output.count(WARNING) == 1
    assert WARNING in run_in_process("drain", last.id, "--url", harness.url, "--no-wait").stderr


def test_a_signal_to_the_last_decode_worker_does_the_same(harness):
    harness.add_worker("decode").terminate()
    harness.expect(WARNING)
    assert harness.http.get("/health").status_code == 503
