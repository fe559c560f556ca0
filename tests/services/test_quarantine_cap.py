"""Reads that never end, as from a UCX peer that stays frozen."""

import time
from dataclasses import replace

from tests.support.client import random_prompt, wait_for
from tests.support.harness import SHORT_TIMEOUTS, Harness

TIMEOUTS = replace(SHORT_TIMEOUTS, stuck_read=0.05, full_quarantine=0.1)
# The pool has 12 blocks, and each abandoned read holds 4.
POOL_TOKENS = 192
PROMPT_TOKENS = 60


def abandon_a_read(harness, decode):
    earlier = decode.executor.reads_in_flight
    with harness.open_request(prompt=random_prompt(PROMPT_TOKENS, earlier), max_tokens=1):
        wait_for(lambda: decode.executor.reads_in_flight > earlier)


def test_a_worker_serves_on_under_the_cap_and_stops_to_be_restarted_past_it():
    with Harness(timeouts=TIMEOUTS, kv_cache_tokens=POOL_TOKENS) as harness:
        _, decode = harness.add_workers("prefill", "decode")
        with decode.holding_reads():
            abandon_a_read(harness, decode)
            wait_for(lambda: harness.workers("decode")[0]["kv_blocks"]["quarantined"] == 4)
            time.sleep(4 * TIMEOUTS.full_quarantine)
            harness.matches(random_prompt(10, "computed on decode"))
            abandon_a_read(harness, decode)
            failure = wait_for(lambda: decode.failure)
        assert "have held 67% of its KV cache" in str(failure)

        decode.failure = None
        decode.start()
        harness.wait_until_ready(decode)
        harness.matches(random_prompt(POOL_TOKENS - 6, "the whole pool"))
