"""Whole clusters against transformers. Names such as h7 are kinds of fault in docs/testing.md.

All caches start full of NaN, so every test here also checks that unused slots are never read (s8).
"""

import pytest

from tests.support.checkpoints import EOS, TOLERANCE
from tests.support.cluster import (
    Cluster,
    abandon_requests,
    cached_tokens,
    in_parallel,
    random_prompt,
)

POOL_TOKENS = 768
SETUPS = [("v3", "ucx", 16), ("v2", "ucx", 64), ("v3", "tcp", 64), ("v2", "tcp", 16)]


@pytest.fixture(scope="module", params=SETUPS, ids=lambda setup: "-".join(map(str, setup)))
def small(request, checkpoints, tmp_path_factory):
    kind, transport, block = request.param
    flags = [
        "--dtype=float32",
        f"--transport={transport}",
        f"--block-size={block}",
        f"--kv-cache-tokens={POOL_TOKENS}",
        "--max-num-batched-tokens=72",
        "--local-prefill-tokens=0",
    ]
    with Cluster(tmp_path_factory.mktemp("small"), checkpoints[kind], *flags) as cluster:
        cluster.block, cluster.transport = block, transport
        yield cluster
        assert "Traceback" not in cluster.output


@pytest.fixture(autouse=True)
def starts_and_ends_clean(small):
    yield
    small.wait_until_clean()


def transferred(reply):
    return reply["splitserve"]["transferred_tokens"]


def test_h12_a_chunked_prompt_crosses_the_transport_that_status_names(small):
    before = [small.counter(role, "computed_tokens") for role in ("prefill", "decode")]
    reply = small.matches(random_prompt(300, "chunked"))
    small.wait_until_clean()
    after = [small.counter(role, "computed_tokens") for role in ("prefill", "decode")]
    assert [after[0] - before[0], after[1] - before[1], transferred(reply)] == [299, 6, 299]
    trace = reply["splitserve"]
    assert trace["transport"] in {"ucx": ("ucx/cma", "ucx/tcp"), "tcp": ("tcp",)}[small.transport]
    assert [trace["prefill_worker"], trace["decode_worker"]] == [
        worker["id"] for worker in small.status()["workers"]
    ]
    assert {worker["transport"] for worker in small.status()["workers"]} == {trace["transport"]}
    assert all(
        trace["timings_ms"][stage] > 0 for stage in ("queue", "prefill", "transfer", "decode")
    )


def test_h7_h8_cold_and_cached_on_and_beside_block_edges(small):
    block = small.block
    for length in [1, 2, *(n * block + d for n in (1, 2) for d in (-1, 0, 1, 2))]:
        prompt, whole = random_prompt(length, "edges"), (length - 1) // block * block
        cold, warm = small.matches(prompt), small.matches(prompt)
        assert (cached_tokens(cold), transferred(cold)) == (0, length - 1)
        assert (cached_tokens(warm), transferred(warm)) == (whole, length - 1 - whole)
        assert cold["choices"][0]["token_ids"] == warm["choices"][0]["token_ids"]


def test_h7_warm_on_decode_only(small):
    opening = random_prompt(5, "decode only")
    answer = small.matches(opening, max_tokens=2 * small.block)["choices"][0]["token_ids"]
    reply = small.matches(opening + answer + random_prompt(7, "follow-up"))
    assert (cached_tokens(reply), transferred(reply)) == (0, 11)


def test_h7_warm_on_prefill_only(small):
    prompt = random_prompt(2 * small.block + 5, "prefill only")
    small.matches(prompt)
    small.complete([7], max_tokens=POOL_TOKENS - 1, logprobs=None)  # evicts all of decode's cache
    reply = small.matches(prompt)
    assert (cached_tokens(reply), transferred(reply)) == (2 * small.block, len(prompt) - 1)


def test_a_batch_with_shared_prefixes(small):
    stem = random_prompt(70, "stem")
    prompts = [stem[: 10 * i] + random_prompt(3 + 7 * i, "tail") for i in range(8)]
    for prompt, reply in zip(prompts, in_parallel(small.complete, prompts), strict=True):
        assert small.logprob_error(prompt, reply) <= TOLERANCE


def test_h9_three_pools_of_requests_all_finish_and_match_after_preemption(small):
    before = small.counter("decode", "preemptions")
    prompts = [random_prompt(100 + i, "pressure") for i in range(9)]
    replies = in_parallel(lambda prompt: small.complete(prompt, max_tokens=170), prompts)
    assert sum(reply["usage"]["total_tokens"] for reply in replies) > 3 * POOL_TOKENS
    assert small.counter("decode", "preemptions") > before
    for prompt, reply in zip(prompts, replies, strict=True):
        assert small.logprob_error(prompt, reply) <= TOLERANCE


def test_h9_the_largest_request_fits_and_one_token_more_is_refused(small):
    prompt = random_prompt(POOL_TOKENS - 6, "largest")
    small.matches(prompt)
    refusal = small.post(prompt, max_tokens=7)
    assert refusal.status_code == 400 and str(POOL_TOKENS) in refusal.json()["error"]["message"]


def test_h6_the_first_token_obeys_the_rules(small):
    stopped = small.matches(random_prompt(40, "eos"), ignore_eos=False, logit_bias={EOS: 100})
    (choice,) = stopped["choices"]
    assert (choice["token_ids"], choice["text"], choice["finish_reason"]) == ([EOS], "", "stop")
    assert transferred(stopped) == 39
    for count in (1, 2):
        (choice,) = small.matches(random_prompt(40, count), max_tokens=count)["choices"]
        assert (len(choice["token_ids"]), choice["finish_reason"]) == (count, "length")


def test_h10_the_prompt_is_computed_once_for_n(small):
    prompt = random_prompt(3 * small.block + 1, "n")
    before = [small.counter(role, "computed_tokens") for role in ("prefill", "decode")]
    reply = small.matches(prompt, n=3, temperature=1, seed=5)
    small.wait_until_clean()
    after = [small.counter(role, "computed_tokens") for role in ("prefill", "decode")]
    assert [after[0] - before[0], after[1] - before[1]] == [len(prompt) - 1, 3 * 6]
    assert len({tuple(choice["token_ids"]) for choice in reply["choices"]}) == 3
    assert reply["usage"]["completion_tokens"] == 18


def test_h10_a_repeated_request_id_shares_nothing(small):
    prompts = [random_prompt(90, f"twin {i}") for i in range(4)]
    replies = in_parallel(lambda prompt: small.complete(prompt, request_id="same"), prompts)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert small.logprob_error(prompt, reply) <= TOLERANCE and transferred(reply) == 89


def test_h4_clients_that_leave_at_random_moments_leak_nothing(small):
    abandon_requests(small)


def test_the_comparison_fails_when_a_block_is_corrupted(small):
    prompt = random_prompt(150, "unnoticed")
    with small.fault("corrupt-before-checksum"):
        reply = small.complete(prompt)
    assert small.logprob_error(prompt, reply) > 10 * TOLERANCE


def test_a_bit_flipped_after_the_checksum_is_caught_and_the_prompt_recomputed(small):
    before = small.counter("decode", "checksum_failures")
    with small.fault("corrupt-after-checksum"):
        reply = small.matches(random_prompt(150, "noticed"))
    small.wait_until_clean()
    assert small.counter("decode", "checksum_failures") == before + 1
    assert (transferred(reply), reply["splitserve"]["prefill_worker"]) == (0, None)
