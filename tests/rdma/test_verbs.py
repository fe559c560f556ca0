"""Hand-offs between two processes over RDMA verbs. `make rdma-check` runs these."""

import contextlib
import multiprocessing
import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from splitserve.config import EngineConfig, RuntimeConfig, WorkerConfig
from splitserve.errors import UserError
from splitserve.kvtransfer.rdma import SYSFS, rdma_ports
from tests.support.client import random_prompt, transferred_tokens, wait_for
from tests.support.harness import Harness
from tests.support.site import free_port

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not rdma_ports(), reason="needs RDMA")]

IS_IN_GUEST = Path("/sys/class/net/wire0").exists()
needs_guest = pytest.mark.skipif(not IS_IN_GUEST, reason="would take a real link down")

# In the guest, each role has its own device.
DEVICES = {"prefill": "rxe0:1", "decode": "rxe1:1"} if IS_IN_GUEST else {}
ENGINE = EngineConfig(kv_cache_tokens=4096, max_num_batched_tokens=2048)
# Processes on different hosts would have no shared memory. TCP is left for the product to avoid.
AS_IF_APART = {"UCX_TLS": "^sm"}
RDMA_LANES = ("ucx/rc_", "ucx/dc_", "libfabric")
PATIENCE_SECONDS = 240
LOOPBACK = "127.0.0.1"
# Soft-RoCE has the first of these counters, and cards have the others.
COUNTERS = ["hw_counters/sent_pkts", "counters/port_xmit_packets", "hw_counters/rx_read_requests"]

# Importing torch takes a minute under emulation, so all workers are forked from one import.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.rdma.worker"])


def packets():
    files = [file for name in COUNTERS for file in SYSFS.glob(f"*/ports/*/{name}")]
    return sum(int(file.read_text()) for file in files)


def set_link(state):
    """Switches the far end of rxe0's cable, and waits for the port to notice."""
    # A read would be over before `ip` had started. The lowest of these flags is IFF_UP.
    Path("/sys/class/net/socket0/flags").write_text("0x1003" if state == "up" else "0x1002")
    wait_for(lambda: ("ACTIVE" in (SYSFS / "rxe0/ports/1/state").read_text()) == (state == "up"))


def serve(*arguments):
    from tests.rdma import worker

    worker.serve(*arguments)


def measure_path(role, own_port, peer_port):
    from splitserve.kvtransfer.choose import choose_transport
    from splitserve.launch import peer_check

    os.environ.update(AS_IF_APART)
    choice = choose_transport("rdma", LOOPBACK, DEVICES.get(role))
    return tuple(
        peer_check.measure_path(choice, "cpu", (LOOPBACK, own_port), (LOOPBACK, peer_port))
    )


class Workers(contextlib.ExitStack):
    def __init__(self, harness):
        super().__init__()
        self._harness = harness

    def add(self, role, transport="rdma", stages=1, during_read=None, variables=AS_IF_APART):
        config = WorkerConfig(
            role=role,
            routers=(self._harness.router,),
            ucx_devices=DEVICES.get(role) if transport == "rdma" else None,
            engine=ENGINE,
            runtime=RuntimeConfig(transport=transport, local_prefill_tokens=0),
        )
        ours, theirs = PROCESSES.Pipe()
        arguments = [config, stages, during_read, variables, theirs]
        process = PROCESSES.Process(target=serve, args=arguments, daemon=True)
        process.start()
        theirs.close()
        self.callback(process.kill)
        outcome = ours.recv()
        if isinstance(outcome, UserError):
            raise outcome
        wait_for(lambda: self._harness.state(outcome) == "ready", PATIENCE_SECONDS)
        return process


@pytest.fixture
def harness():
    with Harness() as running:
        yield running


@pytest.fixture
def workers(harness):
    with Workers(harness) as started:
        yield started


@pytest.fixture
def link():
    yield
    set_link("up")


def hand_off_over_verbs(harness, seed):
    """`matches` checks every logprob, and the worker has checked every block's checksum."""
    before = packets()
    reply = harness.matches(random_prompt(321, seed))
    lane = reply["splitserve"]["transport"]
    milliseconds = reply["splitserve"]["timings_ms"]["transfer"]
    print(f"\n    lane {lane}: 320 tokens in {milliseconds:.0f} ms, {packets() - before} packets")
    assert transferred_tokens(reply) == 320
    assert lane.startswith(RDMA_LANES)
    assert packets() > before
    assert harness.counter("decode", "checksum_failures") == 0


def wait_until_no_block_is_quarantined(harness):
    began_at = time.monotonic()

    def is_free():
        return not any(worker["kv_blocks"]["quarantined"] for worker in harness.workers("decode"))

    wait_for(lambda: harness.counter("decode", "failed_handoffs") and is_free(), PATIENCE_SECONDS)
    print(f"\n    the read had ended {time.monotonic() - began_at:.1f} s after the answer")
    harness.wait_until_clean()


def test_a_whole_handoff(harness, workers):
    workers.add("prefill")
    workers.add("decode")
    for seed in range(2):
        hand_off_over_verbs(harness, seed)


def test_a_handoff_from_two_stages_to_three(harness, workers):
    workers.add("prefill", stages=2)
    workers.add("decode", stages=3)
    hand_off_over_verbs(harness, 0)


def test_an_owner_that_is_killed_mid_read_costs_a_recompute(harness, workers):
    owner = workers.add("prefill")
    workers.add("decode", during_read=partial(os.kill, owner.pid, signal.SIGKILL))
    assert transferred_tokens(harness.matches(random_prompt(2000, "killed"))) == 0
    assert owner.exitcode == -signal.SIGKILL
    wait_until_no_block_is_quarantined(harness)
    workers.add("prefill")
    hand_off_over_verbs(harness, 0)


@needs_guest
def test_a_link_that_goes_down_mid_read_is_used_again_once_it_is_up(harness, workers, link):
    workers.add("prefill")
    workers.add("decode", during_read=partial(set_link, "down"))
    assert transferred_tokens(harness.matches(random_prompt(2000, "down"))) == 0
    set_link("up")
    wait_until_no_block_is_quarantined(harness)
    hand_off_over_verbs(harness, 0)


@needs_guest
def test_a_port_that_is_down_is_refused(workers, link):
    set_link("down")
    with pytest.raises(UserError, match=r"no port that UCX can open\. rxe0:1 is DOWN"):
        workers.add("prefill")


def test_a_port_that_ucx_may_not_use_is_refused(workers):
    with pytest.raises(UserError, match="excluded by UCX_TLS=tcp"):
        workers.add("prefill", variables={"UCX_TLS": "tcp"})


def test_a_read_over_tcp_beside_an_rdma_device_is_counted(harness, workers):
    for role in ("prefill", "decode"):
        workers.add(role, transport="auto", variables={"UCX_TLS": "tcp"})
    assert harness.matches(random_prompt(40, 0))["splitserve"]["transport"] == "ucx/tcp"
    wait_for(lambda: harness.counter("decode", "tcp_fallbacks"))
    assert "splitserve_worker_tcp_fallbacks_total" in harness.http.get("/metrics").text


def test_doctor_measures_the_path_in_both_directions():
    ports = [free_port(), free_port()]
    with ProcessPoolExecutor(2, PROCESSES) as hosts:
        paths = list(hosts.map(measure_path, ["prefill", "decode"], ports, reversed(ports)))
    for lane, bytes_per_second in paths:
        print(f"\n    lane {lane}: {bytes_per_second / 1e6:.1f} MB/s")
        assert lane.startswith(RDMA_LANES)
