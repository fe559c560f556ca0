"""Prefixes that are pulled from other workers, and streams that move with their blocks."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from splitserve.config import RuntimeConfig, TierConfig
from splitserve.router import generation
from tests.support.client import cached_tokens, hits, random_prompt, token_ids, wait_for
from tests.support.harness import SHORT_TIMEOUTS, Harness

OPENING = random_prompt(50, "opening")


@contextlib.contextmanager
def after_a_first_turn(**timeouts):
    """Gives a cluster, its workers, and a next turn whose history only decode has."""
    with Harness(timeouts=replace(SHORT_TIMEOUTS, **timeouts)) as harness:
        (decode,) = harness.add_workers("decode")
        history = OPENING + token_ids(harness.complete(OPENING, max_tokens=100))
        (prefill,) = harness.add_workers("prefill")
        yield harness, prefill, decode, history + random_prompt(40, "next")
        harness.wait_until_clean()


def test_prefill_pulls_the_answer_from_decode_and_computes_only_the_rest():
    with after_a_first_turn() as (harness, _, _, prompt):
        reply = harness.matches(prompt)
        assert (cached_tokens(reply), hits(reply)) == (144, {"peer": 144})
        harness.wait_until_clean()
        assert harness.counter("prefill", "computed_tokens") == len(prompt) - 1 - 144
        assert harness.counter("prefill", "pulls") == 1
        assert harness.status()["prefix_cache"]["hits"]["peer"] == 144
        assert 'source="peer"} 144' in harness.http.get("/metrics").text


def test_a_prefix_with_another_salt_is_not_lent():
    with after_a_first_turn() as (harness, _, _, prompt):
        assert cached_tokens(harness.matches(prompt, cache_salt="other")) == 0


def test_a_bit_flipped_in_a_pull_costs_a_recompute():
    with after_a_first_turn() as (harness, prefill, _, prompt), prefill.corrupting_reads():
        assert cached_tokens(harness.matches(prompt)) == 0
        wait_for(lambda: harness.counter("prefill", "failed_pulls") == 1)
        assert prefill.output.count("checksum does not match") == 1


@pytest.mark.parametrize("fault", ["kill", "freeze", "hang"])
def test_a_lender_that_is_lost_in_the_middle_of_a_read_costs_a_recompute(fault):
    timeouts = replace(SHORT_TIMEOUTS, caller_ping=1.5, ping_interval=0.2, loan_silence=1.5)
    with Harness(timeouts=timeouts) as harness, ThreadPoolExecutor() as threads:
        (lender,) = harness.add_workers("decode")
        prompt = OPENING + token_ids(harness.complete(OPENING, max_tokens=100))
        # The lender is kept busy, so that it stays to lend though it takes nothing new.
        with (
            lender.holding_steps(),
            harness.open_request(prompt=[5]),
            contextlib.ExitStack() as stack,
        ):
            harness.busy_decode([lender])
            (reader,) = harness.add_workers("decode")
            lender.terminate()
            wait_for(lambda: harness.state(lender.id) == "draining")
            with reader.holding_reads():
                answer = threads.submit(harness.matches, prompt)
                wait_for(lambda: reader.executor.reads_in_flight)
                if fault == "kill":
                    lender.kill()
                else:
                    stack.enter_context(lender.frozen() if fault == "freeze" else lender.hung())
            assert cached_tokens(answer.result()) == 0
        assert reader.output.count(f"pull from {lender.id} failed") == 1


def test_a_client_that_leaves_during_a_pull_leaks_nothing_on_either_side():
    with after_a_first_turn() as (harness, prefill, _, prompt):
        with prefill.holding_reads():
            with harness.open_request(prompt=prompt):
                wait_for(lambda: prefill.executor.reads_in_flight)
            wait_for(lambda: harness.workers("prefill")[0]["kv_blocks"]["quarantined"] == 9)
        harness.wait_until_clean()
        assert cached_tokens(harness.matches(prompt)) == 144


def test_a_worker_lends_from_its_tiers_what_its_cache_has_evicted():
    with Harness(kv_cache_tokens=320) as harness:
        harness.add_worker("decode", tiers=TierConfig(host_cache=1 << 20))
        prompt = random_prompt(200, "evicted")
        harness.complete(prompt)
        wait_for(lambda: harness.counter("decode", "saved_blocks") == 12)
        harness.complete(random_prompt(310, "evicting"))
        harness.add_workers("prefill")
        assert hits(harness.matches(prompt[:100] + random_prompt(40, "more"))) == {"peer": 96}


def test_a_lender_whose_cache_is_full_does_not_make_its_reader_wait():
    with Harness(kv_cache_tokens=320) as harness:
        lender = harness.add_worker("decode", tiers=TierConfig(host_cache=1 << 20))
        prompt = random_prompt(200, "evicted")
        harness.complete(prompt)
        wait_for(lambda: harness.counter("decode", "saved_blocks") == 12)
        with lender.holding_steps(), harness.open_request(prompt=random_prompt(300, "filling")):
            wait_for(lambda: harness.workers("decode")[0]["running"])
            reader = harness.add_worker("decode")
            # For this long, the router takes a finished prompt to be in its worker's cache.
            time.sleep(generation._REPORT_SECONDS)
            reply = harness.matches(prompt)
        assert reply["splitserve"]["decode_worker"] == reader.id
        assert "failed" not in reader.output


@pytest.mark.parametrize("others", [["decode"], ["decode", "prefill"]], ids=str)
def test_streams_that_outlast_a_drain_move_with_their_blocks(others):
    prompts = [random_prompt(400, stream) for stream in range(16)]
    with (
        Harness(
            timeouts=replace(SHORT_TIMEOUTS, drain_timeout=0.3, handover_quiet=2),
            runtime=RuntimeConfig(),
            kv_cache_tokens=16_384,
        ) as harness,
        ThreadPoolExecutor(len(prompts)) as threads,
    ):
        (leaving,) = harness.add_workers("decode")
        with harness.slow_steps():
            streams = [threads.submit(harness.stream, each, max_tokens=300) for each in prompts]
            wait_for(lambda: harness.counter("decode", "computed_tokens") > 16 * 420)
            with leaving.holding_steps():
                harness.add_workers(*others)
                leaving.terminate()
                wait_for(lambda: not leaving.is_running)
        replies = [stream.result() for stream in streams]
        harness.wait_until_clean()
        computed = sum(harness.counter(role, "computed_tokens") for role in others)
        prompt_tokens = harness.counter("decode", "prompt_tokens")

    for prompt, reply in zip(prompts, replies, strict=True):
        harness.check_logprobs(prompt, reply)
        assert reply["splitserve"]["failovers"] == 1
    # Each stream's last known token had not been computed, and its very last never is.
    new_tokens = 16 * 700 - prompt_tokens
    assert 0 <= computed - new_tokens < 16 * 16
