"""Hand-offs between layouts, against transformers."""

import pytest

from tests.support.checkpoints import TOLERANCE
from tests.support.cluster import (
    Cluster,
    abandon_requests,
    cached_tokens,
    in_parallel,
    random_prompt,
)
from tests.support.models import load, logprobs_in_chunks

MEMORY_FLAGS = ["--dtype=float32", "--kv-cache-tokens=2048", "--max-num-batched-tokens=72"]
PAIRS = [
    ("v3", "tp=2", "tp=1"),
    ("v2", "tp=1", "tp=2,ep=1"),
    ("fp8", "tp=2", "dp=2"),
    ("fp8", "pp=2", "tp=2"),
    ("v3", "tp=2,pp=2", "dp=2,tp=2,ep=2"),
    ("v2", "pp=3", "pp=2", "--transport=tcp"),
    ("v2", "dp=3", "dp=2,pp=2"),
]


@pytest.fixture(scope="module", params=PAIRS, ids=" ".join)
def pair(request, checkpoints, fp8_checkpoints, tmp_path_factory):
    kind, prefill, decode, *more = request.param
    model, judged_by = fp8_checkpoints if kind == "fp8" else [checkpoints[kind]] * 2
    layouts = [f"--prefill={prefill}", f"--decode={decode}"]
    folder = tmp_path_factory.mktemp("pair")
    with Cluster(
        folder, model, *layouts, *MEMORY_FLAGS, "--local-prefill-tokens=0", *more
    ) as cluster:
        cluster.model, cluster.plan_arguments = judged_by, [model, *layouts, *MEMORY_FLAGS]
        yield cluster
        cluster.wait_until_clean()
        assert cluster.counter("decode", "failed_handoffs") == 0
        assert "Traceback" not in cluster.output


def test_cold_and_cached_prompts_match(pair):
    for length in (2, 33, 200):
        prompt = random_prompt(length, "layouts")
        cold = pair.matches(prompt)
        assert (cached_tokens(cold), cold["splitserve"]["transferred_tokens"]) == (0, length - 1)
    pair.wait_until_clean()
    for _ in range(2):  # to the replicas that hold the prefix, whoever's turn it is
        warm = pair.matches(prompt)
        assert (cached_tokens(warm), warm["splitserve"]["transferred_tokens"]) == (192, 7)


def test_s5_mixed_chunks_and_streams_match(pair):
    prompts = [random_prompt(length, "mixed") for length in (1, 5, 17, 71, 74, 150, 300)]
    replies = in_parallel(lambda prompt: pair.complete(prompt, max_tokens=12), prompts)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert pair.logprob_error(prompt, reply) <= TOLERANCE


def test_h4_s5_cancels_leak_nothing_on_any_rank_and_disturb_no_other_request(pair):
    def bystander():
        pair.matches(random_prompt(120, "bystander"), max_tokens=20)

    in_parallel(lambda action: action(), [lambda: abandon_requests(pair), bystander])


def test_the_ranks_allocate_what_was_planned(pair):
    pair.check_plan(pair.plan_arguments)


def test_an_fp8_cache_crosses_with_its_scales(checkpoints, tmp_path):
    flags = ["--kv-cache-dtype=fp8", "--kv-cache-tokens=2048", "--prefill=pp=2"]
    prompt = random_prompt(40, "fp8 cache")
    with Cluster(tmp_path, checkpoints["v3"], *flags) as served:
        reply = served.complete(prompt)
    (choice,) = reply["choices"]
    tokens = prompt + choice["token_ids"]
    alone = load(checkpoints["v3"], cache_dtype="fp8")
    rows = logprobs_in_chunks(alone, tokens, [39] + [1] * 6)[39:]
    expected = rows[range(6), choice["token_ids"]].tolist()
    assert reply["splitserve"]["transferred_tokens"] == 39
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=TOLERANCE)
