"""Hand-offs that go wrong on a real transport, in pools so small that blocks are soon reused."""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
import psutil
import pytest

from splitserve.v1.decode_pb2 import DecodeRequest, PrefillOffer, Sampling
from splitserve.v1.decode_pb2_grpc import DecodeStub
from tests.support.checkpoints import TOLERANCE
from tests.support.client import random_prompt, wait_for
from tests.support.site import Site, free_port, frozen

pytestmark = pytest.mark.full

FLAGS = ["--transport=tcp", "--kv-cache-tokens=384", "--local-prefill-tokens=30"]
ROLES = ("prefill", "decode")


@pytest.fixture(scope="module")
def shared_site(checkpoints, tmp_path_factory):
    with Site(tmp_path_factory.mktemp("transfer"), checkpoints["v3"], worker_flags=FLAGS) as site:
        site.prefill, site.decode = site.add_workers(*ROLES)
        yield site


@pytest.fixture
def site(shared_site):
    yield shared_site
    shared_site.wait_until_ready(shared_site.decode)
    shared_site.wait_until_clean()


def wait_until_bytes_are_held(site):
    wait_for((site.faults / "bytes-are-held").exists)


def test_a_byte_flipped_in_a_relay_is_counted_and_the_answer_matches(site):
    before = site.counter("decode", "checksum_failures")
    with site.fault("flip-a-byte"):
        site.matches(random_prompt(100, "flipped"))
    wait_for(lambda: site.counter("decode", "checksum_failures") == before + 1)


def test_a_cancelled_transfer_does_not_land_in_another_requests_blocks(site):
    def quarantined_blocks():
        return site.workers("decode")[0]["kv_blocks"]["quarantined"]

    def let_the_bytes_land(count):
        if count == 20:
            assert quarantined_blocks() == being_read
            site.end_fault("hold-bytes")

    with site.slow_steps(), site.fault("hold-bytes"):
        with site.open_request(prompt=random_prompt(120, "cancelled")):
            wait_until_bytes_are_held(site)
        # A slow prefill worker offers its 8 blocks in several chunks, and only the first is read.
        being_read = wait_for(quarantined_blocks)
        assert being_read <= 8
        prompt = random_prompt(25, "short enough to be computed on decode")
        reply = site.stream(prompt, let_the_bytes_land, max_tokens=200)
    site.check_logprobs(prompt, reply)


def test_blocks_that_prefill_reused_while_decode_was_frozen_are_not_used(site):
    """Decode is called directly, because a router would move the request off a frozen worker."""
    prompt = random_prompt(120, "frozen reader")
    request = DecodeRequest(
        worker_id=site.decode.id,
        prompt=prompt,
        sampling=Sampling(max_tokens=1, top_p=1, repetition_penalty=1, logprobs=0),
        prefill=PrefillOffer(worker_id=site.prefill.id, address=site.prefill.address),
    )
    (recycler,) = site.add_workers("decode")
    with recycler, grpc.insecure_channel(site.decode.address) as channel:
        with contextlib.ExitStack() as freezing:
            with site.fault("hold-bytes"):
                call = DecodeStub(channel).Decode(request)
                wait_until_bytes_are_held(site)
                freezing.enter_context(frozen(site.decode.process))
            wait_for(lambda: site.workers("prefill")[0]["kv_blocks"]["in_use"] == 0)
            trace = site.matches(random_prompt(378, "recycles every block"))["splitserve"]
            assert (trace["decode_worker"], trace["transferred_tokens"]) == (recycler.id, 377)
        (reply,) = call
    wait_for(lambda: site.state(recycler.id) is None)
    expected = site.reference_logprobs(prompt)[-1, reply.tokens[0]]
    assert abs(reply.scores[0].logprob - expected) <= TOLERANCE
    # The lease had ended, so decode computed the prompt itself.
    assert not reply.trace.HasField("prefill_worker")


@dataclass(frozen=True)
class Resources:
    open_files: int
    resident_bytes: int


def resources_of(worker):
    """Takes the least of a few counts of files, which leaves out those open only for a moment."""
    process = psutil.Process(worker.process.pid)
    counts = []
    for _ in range(3):
        time.sleep(0.1)
        counts.append(process.num_fds())
    return Resources(min(counts), process.memory_info().rss)


class RestartedPair:
    """A prefill and a decode worker, each of which restarts at its own fixed port."""

    def __init__(self, site):
        self._site = site
        # The seeds are fixed, as a rare prompt has experts that tie and so two right answers.
        self._seeds = itertools.count()
        self._ports = {role: free_port() for role in ROLES}
        self.workers = {role: self._start(role) for role in ROLES}

    def restart(self, role):
        self.workers[role].kill()
        self.workers[role] = self._start(role)
        self.wait_for_a_handoff()

    def wait_for_a_handoff(self):
        ids = [self.workers[role].id for role in ROLES]

        def is_served_by_the_pair():
            trace = self._site.matches(random_prompt(100, next(self._seeds)))["splitserve"]
            return [trace["prefill_worker"], trace["decode_worker"]] == ids

        wait_for(is_served_by_the_pair)

    def _start(self, role):
        return self._site.start_worker(role, f"--grpc-port={self._ports[role]}")


@contextlib.contextmanager
def steady_requests(site):
    """Sends requests throughout a `with` block. None of them may fail."""
    is_done = threading.Event()

    def send():
        while not is_done.wait(0.05):
            site.complete(random_prompt(100, time.time()))

    with ThreadPoolExecutor() as threads:
        sending = threads.submit(send)
        try:
            yield
        finally:
            is_done.set()
        sending.result()


@pytest.mark.parametrize(
    ("unmeasured_restarts", "restarts"), [(0, 3), pytest.param(6, 4, marks=pytest.mark.slow)]
)
def test_peers_restarted_at_the_same_address_work_and_leak_nothing(
    checkpoints, tmp_path, unmeasured_restarts, restarts
):
    """With at least three restarts, a leak of one file for each exceeds the slack of two."""
    with Site(tmp_path, checkpoints["v2"]) as site:
        pair = RestartedPair(site)
        # This spare serves the requests while the pair's decode worker restarts.
        site.add_workers("decode")
        with steady_requests(site):
            pair.wait_for_a_handoff()
            for restarted, survivor in [("prefill", "decode"), ("decode", "prefill")]:
                for _ in range(unmeasured_restarts):
                    pair.restart(restarted)
                before = resources_of(pair.workers[survivor])
                for _ in range(restarts):
                    pair.restart(restarted)
                after = resources_of(pair.workers[survivor])
                print(survivor, before, after)
                assert after.open_files <= before.open_files + 2
                assert after.resident_bytes <= before.resident_bytes + (8 << 20)
