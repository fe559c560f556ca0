"""The GPU engine's whole path through real processes, with Triton's interpreter for a device."""

import pytest

from tests.support.checkpoints import make_checkpoint
from tests.support.client import in_parallel, random_prompt, transferred_tokens
from tests.support.cluster import Cluster

pytestmark = pytest.mark.full

FLAGS = [
    "--kernels=triton",
    "--dtype=float32",
    "--kv-cache-tokens=512",
    "--max-num-seqs=4",
    "--max-num-batched-tokens=16",
    "--redundant-experts=1",
]


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [("tp=1", "dp=2,tp=2"), pytest.param("tp=2", "pp=2", marks=pytest.mark.slow)],
)
def test_answers_match_and_no_rank_compiles_after_ready(tmp_path, prefill, decode):
    model = make_checkpoint(tmp_path / "model", num_hidden_layers=2)
    with Cluster(tmp_path, model, *FLAGS, f"--prefill={prefill}", f"--decode={decode}") as cluster:
        prompts = [random_prompt(length, decode) for length in (1, 3, 7, 15, 19)]
        replies = in_parallel(lambda prompt: cluster.matches(prompt, max_tokens=4), prompts)
        assert transferred_tokens(replies[-1]) == 18
        cluster.wait_until_clean()
        for worker in cluster.status()["workers"]:
            assert worker["kernels"] == "triton interpreted"
            assert worker["counters"]["late_compiles"] == 0
