"""Every family through a real hand-off, against transformers. `make family-check` runs them all."""

from functools import partial

import pytest

from splitserve.checkpoint.hub import download
from tests.support.checkpoints import make_checkpoint, reference_model
from tests.support.client import (
    abandon_requests,
    cached_tokens,
    random_prompt,
    together,
    transferred_tokens,
)
from tests.support.cluster import Cluster
from tests.support.families import FAMILIES, published
from tests.support.quantised import ALIGNED_SIZES, rounded_copy

pytestmark = pytest.mark.full

BLOCK_SIZE = 16
FLAGS = [
    "--dtype=float32",
    "--kv-cache-tokens=4096",
    "--max-num-batched-tokens=72",
    "--max-num-seqs=8",
]
ONE_RANK = "--prefill=tp=1 --decode=tp=1"
MANY_RANKS = "--prefill=tp=2,pp=2 --decode=dp=2"
QUICK_CASES = [("v4", MANY_RANKS), ("glm-5", MANY_RANKS), ("granite", ONE_RANK)]
TRAINED_MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "--decode=tp=3",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "--decode=dp=2",
}


def case(family, layouts):
    marks = [] if (family, layouts) in QUICK_CASES else [pytest.mark.slow]
    return pytest.param((family, layouts), marks=marks, id=f"{family} {layouts}")


@pytest.fixture(
    scope="module",
    params=[case(family, layouts) for family in FAMILIES for layouts in (ONE_RANK, MANY_RANKS)],
)
def pair(request, tmp_path_factory):
    family, layouts = request.param
    folder = tmp_path_factory.mktemp("family")
    model, reference = published(family, folder)
    with Cluster(folder, model, *layouts.split(), *FLAGS, "--local-prefill-tokens=0") as cluster:
        cluster.model = reference
        cluster.has_sliding_window = family == "v4"
        cluster.plan_arguments = [model, *layouts.split(), *FLAGS]
        # A test that makes a hand-off fail on purpose counts it here.
        cluster.corrupted_handoffs = 0
        yield cluster
        cluster.wait_until_clean()
        assert cluster.counter("decode", "failed_handoffs") == cluster.corrupted_handoffs
        assert "Traceback" not in cluster.output


def test_cold_and_cached_prompts_match_on_and_off_every_boundary(pair):
    for length in (2, 128, 129, 131, 257, 300):
        prompt = random_prompt(length, "family")
        cacheable = (length - 1) // BLOCK_SIZE * BLOCK_SIZE
        cold = pair.matches(prompt)
        assert (cached_tokens(cold), transferred_tokens(cold)) == (0, length - 1)
        assert cached_tokens(pair.matches(prompt)) == cacheable
    assert cached_tokens(pair.matches(prompt + random_prompt(200, "more"))) >= cacheable
    pair.matches(prompt[:150] + random_prompt(9, "fork"))


def test_mixed_chunks_and_cancels_disturb_nothing(pair):
    prompts = [random_prompt(length, "mixed") for length in (1, 5, 71, 74, 120, 250)]
    requests = [partial(pair.complete, prompt, max_tokens=20) for prompt in prompts]
    *replies, _ = together(*requests, partial(abandon_requests, pair))
    for prompt, reply in zip(prompts, replies, strict=True):
        pair.check_logprobs(prompt, reply)


def test_a_corrupted_window_block_fails_the_handoff_only_of_a_family_that_has_one(pair):
    with pair.fault("corrupt-window"):
        reply = pair.matches(random_prompt(40, "corrupt"))
    if pair.has_sliding_window:
        pair.corrupted_handoffs += 1
        assert transferred_tokens(reply) == 0
    else:
        assert transferred_tokens(reply) == 39


def test_the_ranks_allocate_what_was_planned(pair):
    pair.check_plan(pair.plan_arguments)


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINED_MODELS)
def test_a_trained_models_greedy_text_is_transformers(tmp_path, name):
    import torch
    from transformers import AutoTokenizer

    folder = download(name)
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    generated = reference_model(folder).generate(
        torch.tensor([prompt]), max_new_tokens=48, do_sample=False
    )
    with Cluster(tmp_path, name, TRAINED_MODELS[name], *FLAGS, faults=False) as cluster:
        body = {"messages": messages, "max_tokens": 48, "temperature": 0}
        reply = cluster.http.post("/v1/chat/completions", json=body).json()
    expected = tokenizer.decode(generated[0, len(prompt) :], skip_special_tokens=True)
    assert reply["choices"][0]["message"]["content"] == expected
    assert transferred_tokens(reply) == len(prompt) - 1


@pytest.mark.parametrize("layouts", [ONE_RANK, pytest.param(MANY_RANKS, marks=pytest.mark.slow)])
def test_quantised_workers_hand_off_and_match_the_rounded_weights(tmp_path, layouts):
    model = make_checkpoint(tmp_path / "model", "v3", tie_word_embeddings=True, **ALIGNED_SIZES)
    flags = [*layouts.split(), *FLAGS, "--quantization=int4"]
    with Cluster(tmp_path, model, *flags, "--local-prefill-tokens=0") as cluster:
        cluster.model = rounded_copy(model, "int4")
        prompt = random_prompt(129, "quantised")
        assert transferred_tokens(cluster.matches(prompt)) == 128
        assert cached_tokens(cluster.matches(prompt)) == 128
        cluster.check_plan([model, *flags])


@pytest.mark.slow
def test_ranks_that_divide_an_fp8_cache_hand_off_what_one_rank_would_compute(tmp_path):
    """transformers has no FP8 cache, so the judge is a worker that does both jobs."""
    model, _ = published("qwen3", tmp_path)
    flags = [*FLAGS, "--kv-cache-dtype=fp8"]
    prompt = random_prompt(129, "fp8")
    with Cluster(tmp_path / "alone", model, "--prefill=none", *flags) as cluster:
        replies = [cluster.complete(prompt, max_tokens=8)]
    flags += ["--prefill=tp=2,pp=2", "--decode=tp=2"]
    with Cluster(tmp_path / "divided", model, *flags) as cluster:
        replies.append(cluster.complete(prompt, max_tokens=8))
        cluster.check_plan([model, *flags])
    assert [transferred_tokens(reply) for reply in replies] == [0, 128]
    alone, divided = (reply["choices"][0]["logprobs"]["token_logprobs"] for reply in replies)
    assert divided == pytest.approx(alone, abs=cluster.tolerance)
