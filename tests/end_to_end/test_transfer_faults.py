"""Hand-offs that go wrong on the way, in pools so small that blocks are soon reused."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import psutil
import pytest

from splitserve.config import Timeouts
from splitserve.v1.decode_pb2 import DecodeRequest, PrefillOffer, Sampling
from splitserve.v1.decode_pb2_grpc import DecodeStub
from tests.support.checkpoints import TOLERANCE, reference_logprobs
from tests.support.cluster import random_prompt, wait_for
from tests.support.site import Site, free_port, frozen

FLAGS = ["--transport=tcp", "--kv-cache-tokens=384", "--local-prefill-tokens=30"]


@pytest.fixture(scope="module")
def site(checkpoints, tmp_path_factory):
    with Site(tmp_path_factory.mktemp("transfer"), checkpoints["v3"], worker_flags=FLAGS) as site:
        site.prefill, site.decode = site.add_workers("prefill", "decode")
        yield site


@pytest.fixture(autouse=True)
def ends_clean(request):
    yield
    if "site" in request.fixturenames:
        request.getfixturevalue("site").wait_until_clean()


def wait_until_bytes_are_held(site):
    wait_for((site.faults / "holding").exists)


def test_h3_a_byte_flipped_in_a_relay_is_counted_and_the_answer_matches(site):
    before = site.counter("decode", "checksum_failures")
    with site.fault("flip-a-byte"):
        site.matches(random_prompt(100, "flipped"))
    wait_for(lambda: site.counter("decode", "checksum_failures") == before + 1)


def test_h2_a_cancelled_transfer_does_not_land_in_another_requests_blocks(site):
    def quarantined():
        return site.workers("decode")[0]["kv_blocks"]["quarantined"]

    with site.fault("slow-steps"), site.fault("holding"), site.fault("hold-bytes"):
        (site.faults / "holding").unlink()
        body = {"prompt": random_prompt(120, "cancelled")}
        with pytest.raises(httpx.TimeoutException):
            site.http.post("/v1/completions", json=body, timeout=1)
        wait_until_bytes_are_held(site)
        assert wait_for(quarantined) == 8

        def release(count):
            if count == 20:
                assert quarantined() == 8
                (site.faults / "hold-bytes").unlink()

        prompt = random_prompt(25, "short enough to be computed on decode")
        reply = site.stream(prompt, release, max_tokens=200)
    assert site.logprob_error(prompt, reply) <= TOLERANCE


def test_h1_blocks_that_prefill_reused_while_decode_was_frozen_are_not_used(site):
    """Decode is called directly, as a router would rescue the request from a frozen worker."""
    prompt, (recycler,) = random_prompt(120, "frozen reader"), site.add_workers("decode")
    request = DecodeRequest(
        worker_id=site.decode.id,
        prompt=prompt,
        sampling=Sampling(max_tokens=1, top_p=1, repetition_penalty=1, logprobs=0),
        prefill=PrefillOffer(worker_id=site.prefill.id, address=site.prefill.address),
    )
    with grpc.insecure_channel(site.decode.address) as channel, site.fault("holding"):
        (site.faults / "holding").unlink()
        with contextlib.ExitStack() as freezing:
            with site.fault("hold-bytes"):
                call = DecodeStub(channel).Decode(request)
                wait_until_bytes_are_held(site)
                freezing.enter_context(frozen(site.decode.process))
            wait_for(lambda: site.workers("prefill")[0]["kv_blocks"]["in_use"] == 0)
            filling = site.matches(random_prompt(378, "recycles every block"))["splitserve"]
            assert (filling["decode_worker"], filling["transferred_tokens"]) == (recycler.id, 377)
        (reply,) = call
    expected = reference_logprobs(site.model, prompt)[-1, reply.tokens[0]]
    assert abs(reply.scores[0].logprob - expected) <= TOLERANCE
    assert not reply.trace.HasField("prefill_worker")  # the lease had ended, so it recomputed


def test_h13_r8_a_call_that_is_silent_for_ten_keepalive_periods_completes_and_stays_healthy(site):
    wait_for(lambda: site.state(site.decode.id) == "ready")
    with ThreadPoolExecutor() as threads:
        with site.fault("hang-rank-0"):
            answer = threads.submit(site.matches, random_prompt(100, "silent"))
            for _ in range(11):
                time.sleep(Timeouts().ping_interval)
                assert {worker["state"] for worker in site.status()["workers"]} == {"ready"}
            assert site.http.get("/health").status_code == 200 and not answer.done()
        trace = answer.result()["splitserve"]
    assert (trace["transferred_tokens"], trace["failovers"]) == (99, 0)


@pytest.mark.parametrize("restarts", [1, pytest.param(10, marks=pytest.mark.slow)])
def test_h11_peers_restarted_at_the_same_address_work_and_leak_nothing(
    checkpoints, tmp_path, restarts
):
    def usage(worker):
        process = psutil.Process(worker.process.pid)
        return min(
            (time.sleep(0.1), process.num_fds())[1] for _ in range(3)
        ), process.memory_info().rss

    def load():
        while not done.is_set():
            site.complete(random_prompt(100, time.time()))
            time.sleep(0.05)

    def start(role):
        worker = site.worker(role, f"--grpc-port={ports[role]}")
        worker.id = worker.expect(r"Ready at \S+ \((\S+):")[1]
        return worker

    def is_paired():
        trace = site.matches(random_prompt(100, time.time()))["splitserve"]
        return [trace[f"{role}_worker"] for role in ports] == [workers[role].id for role in ports]

    ports, done = {"prefill": free_port(), "decode": free_port()}, threading.Event()
    with Site(tmp_path, checkpoints["v2"]) as site, ThreadPoolExecutor() as threads:
        workers = {role: start(role) for role in ports}
        site.add_workers("decode")  # the spare that serves the load while the other restarts
        loading = threads.submit(load)
        try:
            for restarted, survivor in [("prefill", "decode"), ("decode", "prefill")]:
                usages = []
                for _ in range(restarts):
                    workers[restarted].process.kill()
                    workers[restarted] = start(restarted)
                    wait_for(is_paired)
                    usages.append(usage(workers[survivor]))
                print(survivor, [(fds, rss >> 20) for fds, rss in usages])
                (fds, rss), (last_fds, last_rss) = usages[restarts // 2], usages[-1]
                assert last_fds <= fds + 2 and last_rss <= rss + (8 << 20)
        finally:
            done.set()
        loading.result()
