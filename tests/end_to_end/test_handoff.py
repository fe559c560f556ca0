"""Hand-offs between real workers with small pools, against transformers.

All caches start full of NaN, so every test here also checks that unused slots are never read.
"""

import contextlib
from dataclasses import dataclass

import pytest

from tests.support.checkpoints import EOS, TOLERANCE
from tests.support.client import (
    abandon_requests,
    cached_tokens,
    in_parallel,
    of_each_choice,
    random_prompt,
    token_ids,
    transferred_tokens,
)
from tests.support.cluster import Cluster

POOL_TOKENS = 768
ROLES = ("prefill", "decode")
# What a trace may name as the carrier, for each value of --transport.
CARRIERS = {"ucx": ("ucx/cma", "ucx/tcp"), "tcp": ("tcp",)}


@dataclass(frozen=True)
class Variant:
    kind: str
    transport: str
    block_size: int

    def __str__(self):
        return f"{self.kind}-{self.transport}-{self.block_size}"


VARIANTS = [
    Variant("v3", "ucx", 16),
    pytest.param(Variant("v2", "ucx", 64), marks=pytest.mark.full),
    pytest.param(Variant("v3", "tcp", 64), marks=pytest.mark.full),
    pytest.param(Variant("v2", "tcp", 16), marks=pytest.mark.full),
]


@pytest.fixture(scope="module", params=VARIANTS, ids=str)
def variant(request):
    return request.param


@pytest.fixture(scope="module")
def small(variant, checkpoints, tmp_path_factory):
    flags = [
        "--dtype=float32",
        f"--transport={variant.transport}",
        f"--block-size={variant.block_size}",
        f"--kv-cache-tokens={POOL_TOKENS}",
        "--max-num-batched-tokens=72",
        "--local-prefill-tokens=0",
    ]
    with Cluster(tmp_path_factory.mktemp("small"), checkpoints[variant.kind], *flags) as cluster:
        yield cluster
        assert "Traceback" not in cluster.output


@pytest.fixture(autouse=True)
def ends_clean(small):
    yield
    small.wait_until_clean()


@contextlib.contextmanager
def computing(cluster, **expected_tokens):
    """Checks how many tokens each role computes during a `with` block."""
    before = {role: cluster.counter(role, "computed_tokens") for role in ROLES}
    yield
    cluster.wait_until_clean()
    computed = {role: cluster.counter(role, "computed_tokens") - before[role] for role in ROLES}
    assert computed == expected_tokens


def test_a_chunked_prompt_crosses_the_transport_that_status_names(small, variant):
    with computing(small, prefill=299, decode=6):
        trace = small.matches(random_prompt(300, "chunked"))["splitserve"]
    assert trace["transferred_tokens"] == 299
    assert trace["transport"] in CARRIERS[variant.transport]
    workers = small.status()["workers"]
    assert [worker["id"] for worker in workers] == [trace["prefill_worker"], trace["decode_worker"]]
    assert {worker["transport"] for worker in workers} == {trace["transport"]}
    for stage in ("queue", "prefill", "transfer", "decode"):
        assert trace["timings_ms"][stage] > 0


def test_cached_and_transferred_tokens_add_up_on_and_beside_block_edges(small, variant):
    block_size = variant.block_size
    near_edges = [edge + step for edge in (block_size, 2 * block_size) for step in (-1, 0, 1, 2)]
    for length in [1, 2, *near_edges]:
        prompt = random_prompt(length, "edges")
        cacheable = (length - 1) // block_size * block_size
        cold = small.matches(prompt)
        warm = small.matches(prompt)
        assert (cached_tokens(cold), transferred_tokens(cold)) == (0, length - 1)
        assert (cached_tokens(warm), transferred_tokens(warm)) == (
            cacheable,
            length - 1 - cacheable,
        )
        assert token_ids(cold) == token_ids(warm)


def test_a_prefix_that_only_decode_has_is_pulled_by_prefill_and_is_not_sent_back(small, variant):
    opening = random_prompt(5, "decode only")
    answer = token_ids(small.matches(opening, max_tokens=2 * variant.block_size))
    reply = small.matches(opening + answer + random_prompt(7, "follow-up"))
    assert (cached_tokens(reply), transferred_tokens(reply)) == (2 * variant.block_size, 11)
    assert reply["splitserve"]["hits"]["peer"] == 2 * variant.block_size


def test_a_prefix_that_only_prefill_has_is_a_hit_and_is_transferred(small, variant):
    prompt = random_prompt(2 * variant.block_size + 5, "prefill only")
    small.matches(prompt)
    # This answer evicts all of decode's cache.
    small.complete([7], max_tokens=POOL_TOKENS - 1, logprobs=None)
    reply = small.matches(prompt)
    assert cached_tokens(reply) == 2 * variant.block_size
    assert transferred_tokens(reply) == len(prompt) - 1


def test_a_batch_with_shared_prefixes(small):
    prefix = random_prompt(70, "stem")
    prompts = [prefix[: 10 * index] + random_prompt(3 + 7 * index, "tail") for index in range(8)]
    for prompt, reply in zip(prompts, in_parallel(small.complete, prompts), strict=True):
        small.check_logprobs(prompt, reply)


def test_three_pools_of_requests_all_finish_and_match_after_preemption(small):
    before = small.counter("decode", "preemptions")
    prompts = [random_prompt(100 + index, "pressure") for index in range(9)]
    replies = in_parallel(lambda prompt: small.complete(prompt, max_tokens=170), prompts)
    assert sum(reply["usage"]["total_tokens"] for reply in replies) > 3 * POOL_TOKENS
    assert small.counter("decode", "preemptions") > before
    for prompt, reply in zip(prompts, replies, strict=True):
        small.check_logprobs(prompt, reply)


def test_the_largest_request_fits_and_one_token_more_is_refused(small):
    prompt = random_prompt(POOL_TOKENS - 6, "largest")
    small.matches(prompt, max_tokens=6)
    refusal = small.post(prompt, max_tokens=7)
    assert refusal.status_code == 400
    assert str(POOL_TOKENS) in refusal.json()["error"]["message"]


def test_the_first_token_obeys_the_stop_rules_and_has_a_logprob(small):
    stopped = small.matches(random_prompt(40, "eos"), ignore_eos=False, logit_bias={EOS: 100})
    (choice,) = stopped["choices"]
    assert (choice["token_ids"], choice["text"], choice["finish_reason"]) == ([EOS], "", "stop")
    assert transferred_tokens(stopped) == 39
    for count in (1, 2):
        (choice,) = small.matches(random_prompt(40, count), max_tokens=count)["choices"]
        assert (len(choice["token_ids"]), choice["finish_reason"]) == (count, "length")


def test_the_prompt_is_computed_once_for_several_answers(small, variant):
    prompt = random_prompt(3 * variant.block_size + 1, "n")
    with computing(small, prefill=len(prompt) - 1, decode=3 * 6):
        reply = small.matches(prompt, n=3, temperature=1, seed=5)
    assert len(set(map(tuple, of_each_choice(reply, "token_ids")))) == 3
    assert reply["usage"]["completion_tokens"] == 3 * 6


def test_requests_with_the_same_id_share_no_transfer(small):
    prompts = [random_prompt(90, f"same id {index}") for index in range(4)]
    replies = in_parallel(lambda prompt: small.complete(prompt, request_id="same"), prompts)
    for prompt, reply in zip(prompts, replies, strict=True):
        small.check_logprobs(prompt, reply)
        assert transferred_tokens(reply) == 89


def test_clients_that_leave_at_random_moments_leak_nothing(small):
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
    assert transferred_tokens(reply) == 0
    assert reply["splitserve"]["prefill_worker"] is None
