"""Speculative decoding through real clusters, against transformers."""

import json

import pytest

from tests.support.client import cached_tokens, in_parallel, random_prompt, transferred_tokens
from tests.support.cluster import Cluster, run
from tests.support.families import published, with_mtp

pytestmark = pytest.mark.full

FLAGS = [
    "--dtype=float32",
    "--kv-cache-tokens=2048",
    "--max-num-batched-tokens=72",
    "--max-num-seqs=8",
    "--speculative-tokens=3",
]


@pytest.mark.parametrize(
    ("kind", "layouts"),
    [
        ("v3", "--prefill=pp=2 --decode=dp=2"),
        pytest.param("v3.2", "--prefill=tp=2,pp=2 --decode=tp=2,pp=2", marks=pytest.mark.slow),
        pytest.param("v3", "--prefill=tp=1 --decode=tp=1", marks=pytest.mark.slow),
    ],
)
def test_the_mtp_layer_crosses_in_the_handoff_and_changes_no_answer(tmp_path, kind, layouts):
    model, _ = with_mtp(tmp_path, "right", kind)
    prompts = [random_prompt(length, "drafts") for length in (3, 33, 64, 150)]
    with Cluster(tmp_path, model, *FLAGS, *layouts.split()) as cluster:
        replies = in_parallel(lambda prompt: cluster.matches(prompt, max_tokens=30), prompts)
        assert transferred_tokens(replies[-1]) == 149
        assert cached_tokens(cluster.matches(prompts[1])) == 32
        cluster.wait_until_clean()

        accepted = cluster.counter("decode", "accepted_tokens")
        drafted = cluster.counter("decode", "drafted_tokens")
        # Caches start as NaN, so an entry that had not crossed would spoil every draft.
        assert accepted > drafted / 2
        assert f"{accepted} of {drafted} tokens" in run("status", "--url", cluster.url).stdout

        schema = {"name": "n", "schema": {"enum": [[1, 2, 3]]}}
        response_format = {"type": "json_schema", "json_schema": schema}
        reply = cluster.complete(prompts[0], max_tokens=30, response_format=response_format)
        assert json.loads(reply["choices"][0]["text"]) == [1, 2, 3]
        cluster.check_plan([model, *FLAGS, *layouts.split()])


@pytest.mark.slow
def test_lookup_drafts_leave_v4s_window_and_compressors_right(tmp_path):
    model, reference = published("v4", tmp_path)
    # An answer of only three different tokens repeats itself, which gives lookup its drafts.
    logit_bias = {str(token): 100 for token in (5, 6, 7)}
    with Cluster(tmp_path, model, *FLAGS) as cluster:
        cluster.model = reference
        cluster.matches(random_prompt(110, "lookup"), max_tokens=170, logit_bias=logit_bias)
        cluster.wait_until_clean()
        accepted = cluster.counter("decode", "accepted_tokens")
        assert 0 < accepted < cluster.counter("decode", "drafted_tokens")
