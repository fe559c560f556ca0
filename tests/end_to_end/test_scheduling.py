"""Tenants, priorities and sizing on real processes, whose small caches make requests give way."""

import json
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from tests.support.client import bearer, cached_tokens, random_prompt, transferred_tokens, wait_for
from tests.support.cluster import Cluster
from tests.support.command_line import run_in_process

pytestmark = pytest.mark.full

TENANTS = """\
tenants:
  - {name: batch, keys: [batch-key]}
  - {name: chat, keys: [chat-key], best_priority: -1}
"""
LONG = 900


@pytest.fixture(scope="module")
def crowded(checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("crowded")
    (folder / "tenants.yaml").write_text(TENANTS)
    flags = [
        "--dtype=float32",
        "--prefill=tp=2",
        "--kv-cache-tokens=1024",
        "--max-num-batched-tokens=16",
        "--local-prefill-tokens=0",
        "--target-itl-ms=100",
        "--api-key=operator-key",
        f"--tenants={folder / 'tenants.yaml'}",
    ]
    with Cluster(folder, checkpoints["v3"], *flags) as cluster:
        cluster.http.headers.update(bearer("operator-key"))
        yield cluster


def who_shares_cores(cluster):
    return [worker["step_settings"]["shares_cores"] for worker in cluster.status()["workers"]]


def test_an_urgent_request_displaces_a_long_hand_off_and_all_answers_are_right(crowded):
    prompts = [random_prompt(LONG, number) for number in range(2)]
    urgent_prompt = random_prompt(200, "urgent")
    with crowded.slow_steps(), ThreadPoolExecutor() as threads:
        replies = [threads.submit(crowded.complete, each, key="batch-key") for each in prompts]
        wait_for(lambda: crowded.counter("prefill", "computed_tokens"))
        urgent = threads.submit(crowded.complete, urgent_prompt, key="chat-key", priority=-1)
        assert next(as_completed([*replies, urgent])) is urgent
    for prompt, reply in zip([*prompts, urgent_prompt], [*replies, urgent], strict=True):
        crowded.check_logprobs(prompt, reply.result())
        assert transferred_tokens(reply.result()) == len(prompt) - 1
    crowded.wait_until_clean()
    assert crowded.counter("decode", "preemptions")


def test_answers_are_right_wherever_predicted_time_places_their_prompts(checkpoints, tmp_path):
    flags = ["--dtype=float32", "--local-prefill-tokens=auto"]
    prompts = [random_prompt(length, "auto") for length in (LONG, 5, 40, 300, 20, 700, 64, 33)]
    with Cluster(tmp_path, checkpoints["v3"], *flags) as cluster, ThreadPoolExecutor(8) as threads:
        assert who_shares_cores(cluster) == [True, True]
        moved = [transferred_tokens(reply) for reply in threads.map(cluster.matches, prompts)]
        cluster.wait_until_clean()
    assert moved[1] == 0
    assert any(moved)


def test_workers_beside_a_larger_one_share_no_cores(crowded):
    assert who_shares_cores(crowded) == [False, False]


def test_tenants_do_not_share_cached_prompts(crowded):
    prompt = random_prompt(70, "private")
    keys = ["batch-key", "chat-key", "batch-key"]
    assert [cached_tokens(crowded.matches(prompt, key=key)) for key in keys] == [0, 0, 64]


def test_plan_sizes_a_cluster_by_this_ones_costs(crowded):
    def sizing(rate):
        load = [f"--rate={rate}", "--input-len=200", "--output-len=20", "--json"]
        gateway = ["--url", crowded.url, "--api-key=operator-key"]
        result = run_in_process("plan", crowded.model, *gateway, *load)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["sizing"]

    quiet = sizing(0.01)
    assert (quiet["costs"], quiet["prefill_layout"], quiet["devices"]) == ("measured", "tp=2", 3)
    assert sizing(1000)["prefill_workers"] > 10
