"""Too much work, clients that misbehave, and the books."""

import contextlib
import json
import re
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import random_prompt, wait_for
from tests.support.site import Site

LIMITS = ["--max-queued-requests=120", "--stall-timeout=4"]
CACHE = "--kv-cache-tokens=90000"


@pytest.fixture(scope="module")
def site(checkpoints, tmp_path_factory):
    with Site(tmp_path_factory.mktemp("overload"), checkpoints["v2"], 1, LIMITS, [CACHE]) as site:
        site.add_workers("prefill", "decode")
        yield site


@pytest.fixture(autouse=True)
def ends_clean(site):
    yield
    site.wait_until_clean()


@contextlib.contextmanager
def unread(site, count, **fields):
    """Streams whose clients read nothing, and leave at the end of the block."""
    body = json.dumps(
        {"prompt": [5], "ignore_eos": True, "stream": True, "max_tokens": 80_000} | fields
    )
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            connection = socket.create_connection(("127.0.0.1", site.http.base_url.port))
            stack.enter_context(connection).sendall((head + body).encode())
        yield


def load(site):
    (decode,) = site.workers("decode")
    return decode["booked_requests"], decode["running"], site.status()["requests"]["running"]


def test_r4_load_does_not_drift_after_cancels(site):
    with site.fault("slow-steps"), unread(site, 3):
        with unread(site, 100, prompt=random_prompt(40, "cancelled")):
            wait_for(lambda: load(site)[0] == 103)
        wait_for(lambda: load(site) == (3, 3, 3))
    wait_for(lambda: load(site) == (0, 0, 0))


def test_r9_past_the_queue_limit_the_answer_is_429_at_once(site):
    with site.fault("hang-rank-0"), unread(site, 120):
        wait_for(lambda: load(site)[0] == 120)
        response = site.post([5])  # no step can run, so this did not wait for one
    assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    assert "--max-queued-requests" in response.json()["error"]["message"]


def test_a_request_that_gets_no_token_ends_at_its_deadline(site):
    with site.fault("hang-rank-0"):
        response = site.post([5])
    assert response.status_code == 504 and "--stall-timeout" in response.text


def test_a_client_that_never_reads_is_dropped_and_frees_its_blocks(site):
    before = site.status()["requests"]["failed"]
    with unread(site, 1, n=24, logprobs=20, max_tokens=3500):
        wait_for(lambda: site.status()["requests"]["failed"] == before + 1, 120)
        site.wait_until_clean()


def test_r6_others_keep_moving_while_two_megabytes_are_tokenized(checkpoints, tmp_path):
    def huge():
        return site.post("é fox, " * 60_000)  # short enough not to be refused unread

    # A site of its own, as a slow machine tokenizes for longer than the others' --stall-timeout.
    with (
        Site(tmp_path, checkpoints["v2"], worker_flags=[CACHE]) as site,
        ThreadPoolExecutor() as threads,
    ):
        site.add_workers("decode")
        refusals, served = [threads.submit(huge) for _ in range(4)], 0
        refusals.append(threads.submit(site.post, "fox " * 500_000))
        while not all(refusal.done() for refusal in refusals):
            assert site.http.get("/health").status_code == 200
            served += site.post("A fox", max_tokens=1).status_code == 200
        site.wait_until_clean()
    assert [refusal.result().status_code for refusal in refusals] == [400] * 5
    assert "the prompt alone has" in refusals[0].result().text and served > len(refusals)


def test_r7_every_request_has_one_logged_outcome_and_no_prompt_is_logged(site):
    site.complete("a secret", request_id="mine\nforged")
    site.post("a secret", temperature=-1)
    site.post("a secret", temperature="secret")
    site.wait_until_clean()
    log, counts = site.routers[0].output, site.status()["requests"]
    ids, outcomes = zip(*re.findall(r"request=(\S+) outcome=(\w+)", log), strict=True)
    assert len(set(ids)) == len(ids) == counts.pop("received")
    assert Counter(outcomes) == +Counter(counts) and "cmpl-mine%0Aforged" in ids
    assert site.gateway.output.count("outcome=rejected") == 1
    assert not any("secret" in service.output for service in site.all_services)
