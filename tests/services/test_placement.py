"""Where a router puts requests, among several workers."""

from tests.support.client import cached_tokens, in_parallel, random_prompt
from tests.support.harness import Harness


def workers_of(reply):
    return reply["splitserve"]["prefill_worker"], reply["splitserve"]["decode_worker"]


def test_the_gateway_is_unready_until_workers_join():
    with Harness() as harness:
        assert harness.http.get("/health").status_code == 503
        assert harness.post([5]).status_code == 503
        harness.add_workers("prefill", "decode")
        assert harness.http.get("/health").status_code == 200


def test_prefixes_spread_over_the_workers_and_return_to_their_own():
    prefixes = [random_prompt(96, f"prefix {index}") for index in range(4)]
    with Harness() as harness:
        harness.add_workers("prefill", "prefill", "decode", "decode")
        first_tail = random_prompt(30, "first")
        placements = [workers_of(harness.matches(prefix + first_tail)) for prefix in prefixes]
        assert len({worker for placement in placements for worker in placement}) == 4
        harness.wait_until_clean()
        for turn, index in enumerate([3, 1, 1, 0, 2]):
            reply = harness.matches(prefixes[index] + random_prompt(30, turn))
            assert workers_of(reply) == placements[index]
            assert cached_tokens(reply) == 96


def test_a_burst_with_one_new_prefix_computes_it_once():
    prefix = random_prompt(320, "burst")
    prompts = [prefix + random_prompt(21, index) for index in range(8)]
    with Harness() as harness, harness.slow_steps():
        harness.add_workers("prefill", "decode", "decode")
        replies = in_parallel(harness.matches, prompts)
        harness.wait_until_clean()
        assert harness.counter("prefill", "computed_tokens") == 320 + 8 * 20
    assert sorted(map(cached_tokens, replies)) == [0] + [320] * 7
