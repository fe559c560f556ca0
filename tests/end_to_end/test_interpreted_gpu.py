"""The GPU engine's whole path through real processes, with Triton's interpreter for a device."""

import pytest

from tests.support.checkpoints import make_checkpoint
from tests.support.client import in_parallel, random_prompt, transferred_tokens
from tests.support.cluster import Cluster
from tests.support.families import with_mtp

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


@pytest.mark.slow
def test_replicas_that_share_experts_replay_mtp_drafts_together_busy_or_idle(tmp_path):
    model, _ = with_mtp(tmp_path, "right")
    flags = [*FLAGS, "--prefill=none", "--decode=dp=2", "--speculative-tokens=2"]
    with Cluster(tmp_path, model, *flags) as cluster:
        cluster.matches(random_prompt(5, "alone"), max_tokens=7)
        prompts = [random_prompt(length, "together") for length in (2, 9, 19)]
        in_parallel(lambda prompt: cluster.matches(prompt, max_tokens=7), prompts)
        cluster.wait_until_clean()
        accepted = cluster.counter("decode", "accepted_tokens")
        assert accepted > cluster.counter("decode", "drafted_tokens") / 2
        assert cluster.counter("decode", "late_compiles") == 0
