"""The router's limits, given as flags, in front of a real worker that is stuck in a step."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.site import Site

pytestmark = pytest.mark.full


def test_a_busy_worker_stays_healthy_while_its_requests_are_refused_or_time_out(
    checkpoints, tmp_path
):
    limits = ["--max-queued-requests=1", "--stall-timeout=4"]
    with Site(tmp_path, checkpoints["v2"], router_flags=limits) as site:
        (decode,) = site.add_workers("decode")
        with site.fault("hang-rank-0"), ThreadPoolExecutor() as threads:
            stalled = threads.submit(site.post, [5])
            site.busy_decode([decode])
            assert site.post([5]).status_code == 429
            assert stalled.result().status_code == 504
            assert site.state(decode.id) == "ready"
            assert site.http.get("/health").status_code == 200
        site.wait_until_clean()
        site.matches([5])
