"""Hand-offs between layouts, against transformers."""

from functools import partial

import pytest

from tests.support.checkpoints import TOLERANCE
from tests.support.client import (
    abandon_requests,
    cached_tokens,
    in_parallel,
    random_prompt,
    together,
    transferred_tokens,
)
from tests.support.cluster import Cluster
from tests.support.models import load, logprobs_in_chunks

MEMORY_FLAGS = ["--dtype=float32", "--kv-cache-tokens=2048", "--max-num-batched-tokens=72"]
# Each pair has a kind of checkpoint, prefill's layout, decode's layout and any further flags.
QUICK_PAIR = ("fp8", "pp=2", "tp=2")
OTHER_PAIRS = [
    ("v3", "tp=2", "tp=1"),
    ("v2", "tp=1", "tp=2,ep=1"),
    ("fp8", "tp=2", "dp=2"),
    ("v3", "tp=2,pp=2", "dp=2,tp=2,ep=2"),
    ("v2", "pp=3", "pp=2", "--transport=tcp"),
    ("v2", "dp=3", "dp=2,pp=2"),
]
PAIRS = [QUICK_PAIR, *(pytest.param(pair, marks=pytest.mark.full) for pair in OTHER_PAIRS)]


@pytest.fixture(scope="module", params=PAIRS, ids=" ".join)
def pair(request, checkpoints, fp8_checkpoints, tmp_path_factory):
    kind, prefill, decode, *more_flags = request.param
    if kind == "fp8":
        model, reference = fp8_checkpoints
    else:
        model = checkpoints[kind]
        reference = model
    plan_arguments = [model, f"--prefill={prefill}", f"--decode={decode}", *MEMORY_FLAGS]
    folder = tmp_path_factory.mktemp("pair")
    with Cluster(folder, *plan_arguments, "--local-prefill-tokens=0", *more_flags) as cluster:
        cluster.model = reference
        cluster.plan_arguments = plan_arguments
        yield cluster
        cluster.wait_until_clean()
        assert cluster.counter("decode", "failed_handoffs") == 0
        assert "Traceback" not in cluster.output


def test_cold_and_cached_prompts_match(pair):
    for length in (2, 33, 200):
        prompt = random_prompt(length, "layouts")
        cold = pair.matches(prompt)
        assert (cached_tokens(cold), transferred_tokens(cold)) == (0, length - 1)
    pair.wait_until_clean()
    # Both requests must go to the replicas that hold the prefix, whichever's turn it is.
    for _ in range(2):
        warm = pair.matches(prompt)
        assert (cached_tokens(warm), transferred_tokens(warm)) == (192, 7)


def test_ranks_agree_on_batches_that_mix_prompt_chunks_and_decodes(pair):
    prompts = [random_prompt(length, "mixed") for length in (1, 5, 17, 71, 74, 150, 300)]
    replies = in_parallel(partial(pair.complete, max_tokens=12), prompts)
    for prompt, reply in zip(prompts, replies, strict=True):
        pair.check_logprobs(prompt, reply)


def test_cancels_leak_nothing_on_any_rank_and_disturb_no_other_request(pair):
    bystander = partial(pair.matches, random_prompt(120, "bystander"), max_tokens=20)
    together(partial(abandon_requests, pair), bystander)


def test_the_ranks_allocate_what_was_planned(pair):
    pair.check_plan(pair.plan_arguments)


@pytest.mark.full
def test_an_fp8_cache_crosses_with_its_scales(checkpoints, tmp_path):
    """transformers has no FP8 cache, so the reference is the same model run with no hand-off."""
    flags = ["--dtype=float32", "--kv-cache-dtype=fp8", "--kv-cache-tokens=2048", "--prefill=pp=2"]
    prompt = random_prompt(40, "fp8 cache")
    with Cluster(tmp_path, checkpoints["v3"], *flags) as served:
        reply = served.complete(prompt)
    (choice,) = reply["choices"]
    alone = load(checkpoints["v3"], cache_dtype="fp8")
    rows = logprobs_in_chunks(alone, prompt + choice["token_ids"], [39] + [1] * 6)[39:]
    expected = rows[range(6), choice["token_ids"]].tolist()
    assert transferred_tokens(reply) == 39
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=TOLERANCE)
