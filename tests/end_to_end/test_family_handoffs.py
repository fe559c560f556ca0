"""Every family through a real hand-off, against transformers. `make family-check` runs them all."""

import pytest
import torch
from transformers import AutoTokenizer

from splitserve.checkpoint.hub import download
from tests.support.checkpoints import TOLERANCE, reference_model
from tests.support.cluster import (
    Cluster,
    abandon_requests,
    cached_tokens,
    in_parallel,
    random_prompt,
)
from tests.support.families import FAMILIES, published

FLAGS = [
    "--dtype=float32",
    "--kv-cache-tokens=4096",
    "--max-num-batched-tokens=72",
    "--max-num-seqs=8",
]
ONE, MANY = "--prefill=tp=1 --decode=tp=1", "--prefill=tp=2,pp=2 --decode=dp=2"
QUICK = [("v4", MANY), ("granite", ONE)]
CASES = [
    pytest.param(case, marks=[pytest.mark.slow] * (case not in QUICK), id=" ".join(case))
    for case in [(family, layouts) for family in FAMILIES for layouts in (ONE, MANY)]
]


@pytest.fixture(scope="module", params=CASES)
def pair(request, tmp_path_factory):
    (family, layouts), folder = request.param, tmp_path_factory.mktemp("family")
    model, judge = published(family, folder)
    with Cluster(folder, model, *layouts.split(), *FLAGS, "--local-prefill-tokens=0") as cluster:
        cluster.model, cluster.kind = judge, family
        cluster.plan_arguments = [model, *layouts.split(), *FLAGS]
        yield cluster
        cluster.wait_until_clean()
        assert cluster.counter("decode", "failed_handoffs") == (family == "v4")
        assert "Traceback" not in cluster.output


def test_cold_and_cached_prompts_match_on_and_off_every_boundary(pair):
    for length in (2, 128, 129, 131, 257, 300):
        prompt, hit = random_prompt(length, "family"), (length - 1) // 16 * 16
        cold = pair.matches(prompt)
        assert (cached_tokens(cold), cold["splitserve"]["transferred_tokens"]) == (0, length - 1)
        assert cached_tokens(pair.matches(prompt)) == hit
    assert cached_tokens(pair.matches(prompt + random_prompt(200, "more"))) >= hit
    pair.matches(prompt[:150] + random_prompt(9, "fork"))


def test_mixed_chunks_and_cancels_disturb_nothing(pair):
    prompts = [random_prompt(length, "mixed") for length in (1, 5, 71, 74, 120, 250)]
    work = [lambda p=prompt: pair.complete(p, max_tokens=20) for prompt in prompts]
    *replies, _ = in_parallel(lambda action: action(), [*work, lambda: abandon_requests(pair)])
    assert max(map(pair.logprob_error, prompts, replies)) <= TOLERANCE
    if pair.kind == "v4":
        with pair.fault("corrupt-window"):
            assert not pair.matches(random_prompt(40, "corrupt"))["splitserve"][
                "transferred_tokens"
            ]


def test_the_ranks_allocate_what_was_planned(pair):
    pair.check_plan(pair.plan_arguments)


TRAINED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "--decode=tp=3",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "--decode=dp=2",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINED)
def test_a_trained_models_greedy_text_is_transformers(tmp_path, name):
    folder, messages = download(name), [{"role": "user", "content": "Why is the sky blue?"}]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    made = reference_model(folder).generate(
        torch.tensor([prompt]), max_new_tokens=48, do_sample=False
    )
    with Cluster(tmp_path, name, TRAINED[name], *FLAGS, faults=False) as cluster:
        body = {"messages": messages, "max_tokens": 48, "temperature": 0}
        reply = cluster.http.post("/v1/chat/completions", json=body).json()
    expected = tokenizer.decode(made[0, len(prompt) :], skip_special_tokens=True)
    assert reply["choices"][0]["message"]["content"] == expected
    assert reply["splitserve"]["transferred_tokens"] == len(prompt) - 1
