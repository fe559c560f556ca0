"""Priorities, overtaking, early refusal and steering, through the real services."""

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from splitserve.config import LatencyTargets, RuntimeConfig
from tests.support.client import random_prompt, transferred_tokens, wait_for
from tests.support.harness import Harness

ALWAYS_HANDS_OFF = RuntimeConfig(local_prefill_tokens=0)
LONG = 600
TOKEN_SECONDS = 0.001


@contextlib.contextmanager
def slow_prefill(prefill_tokens=4096, decode_tokens=4096, **settings):
    """Gives a cluster whose prefill worker has measured its speed, that worker, and threads."""
    with Harness(runtime=ALWAYS_HANDS_OFF, **settings) as harness, ThreadPoolExecutor(8) as threads:
        prefill = harness.add_worker("prefill", kv_cache_tokens=prefill_tokens)
        harness.add_worker("decode", kv_cache_tokens=decode_tokens)
        prefill.executor.token_seconds = TOKEN_SECONDS
        harness.matches(random_prompt(300, "measure"))
        harness.wait_until_clean()
        yield harness, prefill, threads
        harness.wait_until_clean()


def send_long_prompts(harness, threads, count=3):
    prompts = [random_prompt(LONG, number) for number in range(count)]
    replies = [threads.submit(harness.matches, prompt) for prompt in prompts]
    wait_for(lambda: harness.workers("decode")[0]["booked_requests"] == count)
    return replies


@pytest.mark.parametrize(("length", "priority"), [(60, 0), (LONG, -1)], ids=["short", "urgent"])
@pytest.mark.parametrize(
    "caches",
    [{}, {"prefill_tokens": 2 * LONG + 24}, {"decode_tokens": LONG + 40}],
    ids=["roomy", "full prefill", "full decode"],
)
def test_a_prompt_overtakes_long_ones_and_every_answer_is_right(length, priority, caches):
    with slow_prefill(**caches) as (harness, _, threads):
        long_ones = send_long_prompts(harness, threads)
        late = threads.submit(harness.matches, random_prompt(length, "late"), priority=priority)
        assert next(as_completed([*long_ones, late])) is late
        # A hand-off that gave way was taken up again, and not computed on decode.
        assert [transferred_tokens(reply.result()) for reply in long_ones] == [LONG - 1] * 3
        assert transferred_tokens(late.result()) == length - 1
        assert harness.counter("decode", "failed_handoffs") == 0


def test_a_request_that_would_be_late_is_refused_at_once_unless_it_is_urgent():
    with slow_prefill(targets=LatencyTargets(target_ttft_ms=4000)) as (harness, prefill, threads):
        with prefill.holding_steps():
            held = send_long_prompts(harness, threads, count=2)
            # Each further prompt is let in until the queue is too long. No step can run meanwhile.
            for number in range(5):
                reply = threads.submit(harness.post, random_prompt(900, number))
                wait_for(lambda: reply.done() or is_booked(harness, len(held) + 1))  # noqa: B023
                if reply.done():
                    break
                held.append(reply)
            refused = reply.result(timeout=0)
            assert refused.status_code == 429
            assert "--target-ttft-ms is 4,000" in refused.text
            assert harness.post([5] * 900, priority=1).status_code == 429
            held.append(threads.submit(harness.matches, random_prompt(900, "vip"), priority=-1))
            wait_for(lambda: is_booked(harness, len(held)))
        assert 1 <= int(refused.headers["Retry-After"]) <= 3
        for reply in held:
            reply.result()
        assert harness.status()["requests"]["rejected"] == 2


def test_by_predicted_time_a_short_prompt_stays_on_decode_while_prefill_has_a_long_one():
    by_time = RuntimeConfig(local_prefill_tokens=None)
    with Harness(runtime=by_time, kv_cache_tokens=4096) as harness, ThreadPoolExecutor() as threads:
        prefill, decode = harness.add_workers("prefill", "decode")
        prefill.executor.token_seconds = 3 * TOKEN_SECONDS
        decode.executor.token_seconds = TOKEN_SECONDS
        assert transferred_tokens(harness.matches(random_prompt(300, "measure"))) == 299
        harness.wait_until_clean()
        with prefill.holding_steps():
            (long_one,) = send_long_prompts(harness, threads, count=1)
            short = harness.matches(random_prompt(17, "short"))
        assert transferred_tokens(short) == 0
        assert transferred_tokens(long_one.result()) == LONG - 1


def is_booked(harness, requests):
    return harness.workers("decode")[0]["booked_requests"] == requests


def test_without_a_target_no_queue_is_too_long():
    with slow_prefill() as (harness, prefill, threads):
        with prefill.holding_steps():
            replies = send_long_prompts(harness, threads, count=6)
        assert all(reply.result()["choices"] for reply in replies)


@pytest.mark.full
def test_a_slow_decode_worker_loses_its_share_and_gets_it_back():
    def next_worker():
        time.sleep(0.05)
        # Routers compare workers at a context of this length. The made-up executor runs no trial
        # steps, so from shorter ones its fit would magnify any pause of the machine's.
        prompt = random_prompt(256, seed=next(seeds))
        return harness.matches(prompt, max_tokens=8)["splitserve"]["decode_worker"]

    seeds = itertools.count()
    # A worker fits its costs again after a quarter of a second of work, so steps must take time.
    with Harness() as harness, harness.slow_steps():
        slow, _ = harness.add_workers("decode", "decode")
        slow.executor.step_seconds = 0.2
        assert [next_worker() for _ in range(20)].count(slow.id) <= 2
        slow.executor.step_seconds = 0
        wait_for(lambda: [next_worker() for _ in range(6)].count(slow.id) >= 2, 100)


@pytest.mark.parametrize("priority", ["first", 1.5, 2**63])
def test_a_priority_that_is_no_whole_number_is_refused(served, priority):
    response = served.post([5], priority=priority)
    assert response.status_code == 400
    assert "priority" in response.text
