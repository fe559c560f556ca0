"""Later turns on other workers and after a restart, against transformers."""

import signal

import pytest

from tests.support.client import cached_tokens, hits, random_prompt, token_ids, wait_for
from tests.support.cluster import Cluster
from tests.support.families import published, with_mtp

pytestmark = pytest.mark.full

BLOCK_SIZE = 16
FLAGS = ["--dtype=float32", "--kv-cache-tokens=8192", "--max-num-seqs=8"]
TWO_OF_EACH = ["--prefill=tp=1", "--prefill=tp=1", "--decode=tp=1", "--decode=tp=1"]


def model_of(family, folder):
    """The folder to serve, the one for transformers, and any flags that it needs."""
    if family == "v3 with MTP":
        model, _ = with_mtp(folder, "right")
        return model, model, ["--speculative-tokens=3"]
    return *published(family, folder), []


@pytest.mark.parametrize(
    ("family", "policy"),
    [
        ("v3 with MTP", "round-robin"),
        ("v4", "round-robin"),
        pytest.param("v3", "round-robin", marks=pytest.mark.slow),
        pytest.param("v3.2", "round-robin", marks=pytest.mark.slow),
        pytest.param("llama", "round-robin", marks=pytest.mark.slow),
        pytest.param("v3", "cache-aware", marks=pytest.mark.slow),
        pytest.param("v3.2", "cache-aware", marks=pytest.mark.slow),
        pytest.param("v4", "cache-aware", marks=pytest.mark.slow),
        pytest.param("llama", "cache-aware", marks=pytest.mark.slow),
    ],
)
def test_a_later_turn_recomputes_at_most_a_block_of_its_history(tmp_path, family, policy):
    """Round robin puts every turn on other workers than the last, so that each needs a pull."""
    model, reference, flags = model_of(family, tmp_path)
    flags += [*FLAGS, *TWO_OF_EACH, f"--routing-policy={policy}", "--local-prefill-tokens=auto"]
    with Cluster(tmp_path, model, *flags) as cluster:
        cluster.model = reference

        def computed_tokens():
            cluster.wait_until_clean()
            total = sum(cluster.counter(role, "computed_tokens") for role in ("prefill", "decode"))
            return total - cluster.counter("decode", "drafted_tokens")

        history = []
        for turn, added in enumerate([150, 40, 2000, 40, 1]):
            before = computed_tokens()
            prompt = history + random_prompt(added, turn)
            reply = cluster.matches(prompt, max_tokens=70)
            assert len(history) - cached_tokens(reply) <= BLOCK_SIZE
            # Accepted drafts are counted with the rejected ones, so this can only be too low.
            assert computed_tokens() - before <= BLOCK_SIZE + added + 70
            history = prompt + token_ids(reply)

        assert cluster.status()["prefix_cache"]["hits"]["peer"] or policy == "cache-aware"
        for role in ("prefill", "decode"):
            assert cluster.counter(role, "failed_pulls") == 0
        assert "Traceback" not in cluster.output


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        ("v4", "--prefill=pp=2 --decode=tp=2", "--prefill=none --decode=tp=2,pp=2"),
        pytest.param("v3 with MTP", "--decode=pp=2", "--decode=tp=2", marks=pytest.mark.slow),
        pytest.param("v3.2", "--decode=dp=2", "--decode=pp=3", marks=pytest.mark.slow),
        ("qwen3", "--decode=tp=2", "--prefill=none --decode=tp=2,pp=2"),
        pytest.param("llama", "--decode=tp=2", "--prefill=pp=2", marks=pytest.mark.slow),
    ],
)
def test_a_conversation_goes_on_from_disk_in_another_layout(tmp_path, family, first, second):
    model, reference, flags = model_of(family, tmp_path)
    flags += [*FLAGS, f"--disk-cache={tmp_path / 'cache'}"]
    prompt = random_prompt(300, "restart")
    with Cluster(tmp_path / "first", model, *flags, *first.split()) as cluster:
        cluster.model = reference
        history = prompt + token_ids(cluster.complete(prompt, max_tokens=70))
    assert "WARNING" not in cluster.output

    with Cluster(tmp_path / "second", model, *flags, *second.split()) as cluster:
        cluster.model = reference
        reply = cluster.matches(history + random_prompt(40, "more"))
        assert hits(reply) == {"disk": 368}
        # A sliding window is also kept where the prompt ended.
        assert cached_tokens(cluster.matches(prompt)) == 288
        assert "WARNING" not in cluster.output


@pytest.mark.parametrize("family", ["v4", pytest.param("qwen3", marks=pytest.mark.slow)])
def test_the_host_tier_brings_back_what_the_cache_has_evicted(tmp_path, family):
    model, reference = published(family, tmp_path)
    flags = [*FLAGS, "--kv-cache-tokens=512", "--host-cache=64MiB", "--prefill=none"]
    with Cluster(tmp_path, model, *flags, "--decode=tp=2,pp=2") as cluster:
        cluster.model = reference
        prompt = random_prompt(300, "evicted")
        cluster.matches(prompt)
        wait_for(lambda: cluster.counter("decode", "saved_blocks") > 300 // BLOCK_SIZE)
        cluster.complete(random_prompt(505, "evicting"))
        assert hits(cluster.matches(prompt)) == {"host": 288}

        assert cluster.http.post("/reset_prefix_cache").json() == {"success": True}
        assert hits(cluster.matches(prompt)) == {}


def test_ctrl_c_writes_the_blocks_of_a_running_answer_to_disk(tmp_path, checkpoints):
    flags = [*FLAGS, f"--disk-cache={tmp_path / 'cache'}", "--prefill=none"]
    prompt = random_prompt(200, "interrupted")
    with Cluster(tmp_path / "first", checkpoints["v3"], *flags, "--decode=pp=2") as cluster:
        body = {"prompt": prompt, "max_tokens": 700, "ignore_eos": True}
        with cluster.slow_steps(), cluster.open_request(**body):
            wait_for(lambda: cluster.counter("decode", "computed_tokens") > len(prompt))
            assert cluster.counter("decode", "saved_blocks") == 0
            cluster.process.send_signal(signal.SIGINT)
            assert cluster.process.wait(10) == 0
    with Cluster(tmp_path / "second", checkpoints["v3"], *flags) as cluster:
        assert hits(cluster.matches(prompt)) == {"disk": 192}
