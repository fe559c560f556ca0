"""Hand-offs that go wrong on the way, in pools so small that blocks are soon reused."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from splitserve.config import RuntimeConfig
from splitserve.prefill import service as prefill_service
from splitserve.rpc.server import send
from tests.support.client import abandon_requests, random_prompt, transferred_tokens, wait_for
from tests.support.harness import SHORT_TIMEOUTS, Harness

POOL_TOKENS = 384
PROMPT = random_prompt(120, "leased")
PROMPT_BLOCKS = 8


@contextlib.contextmanager
def serving(**timeouts):
    """Gives a cluster, its prefill worker and its decode worker. It must end clean."""
    with Harness(
        runtime=RuntimeConfig(local_prefill_tokens=30),
        timeouts=replace(SHORT_TIMEOUTS, **timeouts),
        kv_cache_tokens=POOL_TOKENS,
    ) as harness:
        prefill, decode = harness.add_workers("prefill", "decode")
        yield harness, prefill, decode
        harness.wait_until_clean()


def quarantined_blocks(harness):
    return harness.workers("decode")[0]["kv_blocks"]["quarantined"]


def abandon_a_held_read(harness, decode):
    with harness.open_request(prompt=PROMPT):
        wait_for(lambda: decode.executor.reads_in_flight)
    assert wait_for(lambda: quarantined_blocks(harness)) == PROMPT_BLOCKS


def test_a_bit_flipped_on_the_way_is_counted_and_the_prompt_recomputed():
    with serving() as (harness, _, decode):
        with decode.corrupting_reads():
            assert transferred_tokens(harness.matches(PROMPT)) == 0
        wait_for(lambda: harness.counter("decode", "checksum_failures") == 1)


def test_a_cancelled_transfer_does_not_land_in_another_requests_blocks():
    with serving() as (harness, _, decode), contextlib.ExitStack() as holding:
        holding.enter_context(decode.holding_reads())
        abandon_a_held_read(harness, decode)

        def let_the_read_land(count):
            if count == 20:
                assert quarantined_blocks(harness) == PROMPT_BLOCKS
                holding.close()

        prompt = random_prompt(25, "short enough to be computed on decode")
        with harness.slow_steps():
            reply = harness.stream(prompt, let_the_read_land, max_tokens=200)
        harness.check_logprobs(prompt, reply)


def test_a_request_that_needs_the_blocks_of_a_stuck_read_goes_to_another_worker():
    with serving() as (harness, _, decode), decode.holding_reads(), ThreadPoolExecutor() as threads:
        abandon_a_held_read(harness, decode)
        answer = threads.submit(harness.matches, random_prompt(POOL_TOKENS - 6, "whole pool"))
        wait_for(lambda: harness.status()["requests"]["running"])
        spare = harness.add_worker("decode")
        trace = answer.result()["splitserve"]
    assert (trace["decode_worker"], trace["failovers"]) == (spare.id, 1)


def test_a_read_that_takes_too_long_costs_a_recompute():
    with serving(block_read=0.2) as (harness, _, decode), decode.holding_reads():
        assert transferred_tokens(harness.matches(PROMPT)) == 0
        assert wait_for(lambda: quarantined_blocks(harness)) == PROMPT_BLOCKS
    assert "stopped answering in the middle of a read" in decode.output


def test_a_prefill_worker_that_stays_silent_costs_a_recompute():
    with serving(lease_silence=0.2) as (harness, prefill, decode), prefill.holding_steps():
        assert transferred_tokens(harness.matches(PROMPT)) == 0
    assert "prefill sent nothing for 0.2 s" in decode.output


@pytest.mark.parametrize("fault", ["kill", "disconnect"])
def test_blocks_are_not_trusted_if_their_lease_ended_during_the_read(fault):
    with serving() as (harness, prefill, decode), ThreadPoolExecutor() as threads:
        with decode.holding_reads(), contextlib.ExitStack() as faults:
            answer = threads.submit(harness.matches, PROMPT)
            wait_for(lambda: decode.executor.reads_in_flight)
            if fault == "kill":
                prefill.kill()
            else:
                faults.enter_context(prefill.disconnected())
            decode.expect("is computed here")
        assert answer.result()["splitserve"]["prefill_worker"] is None


def test_a_call_that_is_silent_for_ten_keepalive_periods_completes_and_stays_healthy():
    ping_interval = 0.2
    with (
        serving(ping_interval=ping_interval) as (harness, prefill, _),
        ThreadPoolExecutor() as threads,
    ):
        with prefill.holding_steps():
            answer = threads.submit(harness.matches, random_prompt(100, "silent"))
            for _ in range(11):
                time.sleep(ping_interval)
                assert {worker["state"] for worker in harness.status()["workers"]} == {"ready"}
            assert harness.http.get("/health").status_code == 200
            assert not answer.done()
        trace = answer.result()["splitserve"]
    assert (trace["transferred_tokens"], trace["failovers"]) == (99, 0)


def test_clients_that_leave_at_random_moments_leak_nothing():
    with Harness(kv_cache_tokens=768) as harness, harness.slow_steps():
        harness.add_workers("prefill", "decode")
        abandon_requests(harness)


def test_prefill_frees_the_blocks_that_it_has_lent_to_a_frozen_decode_worker():
    def pinned_blocks():
        return harness.workers("prefill")[0]["kv_blocks"]["in_use"]

    with (
        serving(ping_interval=0.1, server_ping=1.5) as (harness, _, decode),
        decode.holding_reads(),
        harness.open_request(prompt=PROMPT),
    ):
        wait_for(lambda: decode.executor.reads_in_flight)
        assert wait_for(pinned_blocks) == PROMPT_BLOCKS
        with decode.frozen():
            wait_for(lambda: pinned_blocks() == 0)


def test_prefill_logs_a_hand_off_whose_reader_hangs_up_at_once(monkeypatch):
    async def send_until_cancelled(context, reply):
        await send(context, reply)
        if reply.HasField("released"):
            await asyncio.Event().wait()

    monkeypatch.setattr(prefill_service, "send", send_until_cancelled)
    with serving() as (harness, prefill, _):
        assert transferred_tokens(harness.matches(PROMPT)) == len(PROMPT) - 1
        wait_for(lambda: "event=handoff" in prefill.output, 5)
