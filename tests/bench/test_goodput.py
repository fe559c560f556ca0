"""The search for the highest rate that meets the targets."""

import json
import random

import pytest

from splitserve.bench.goodput import describe_goodput, highest_good_rate, rates_to_try
from splitserve.bench.workloads import Workload
from tests.support.cluster import run
from tests.support.command_line import run_in_process
from tests.support.harness import Harness


def search(capacity):
    attainments = {}
    for rate in rates_to_try(1, attainments):
        attainments[rate] = 0.9 if rate <= capacity else 0.89
    return attainments


@pytest.mark.parametrize("seed", range(30))
def test_the_search_ends_within_a_tenth_of_the_capacity(seed):
    capacity = 2 ** random.Random(seed).uniform(-4, 7)
    assert capacity / 1.1 <= highest_good_rate(search(capacity)) <= capacity


def test_a_search_that_finds_no_bound_says_so():
    assert "not even at 0.0625" in describe_goodput(search(0))
    assert "at least 2048" in describe_goodput(search(10**6))


def test_a_lucky_rate_above_a_bad_one_does_not_count():
    assert highest_good_rate({1: 1, 2: 0.5, 4: 0.95}) == 1


def test_long_prompts_make_up_their_share():
    (lane,) = Workload(requests=40, input_len=8, long_share=0.05, long_len=100).lanes()
    lengths = [(request.kind, len(request.prompt)) for request in lane.requests]
    assert sorted(lengths) == [("chat", 8)] * 38 + [("long prompt", 100)] * 2


def test_a_search_needs_targets():
    assert "--goodput needs targets" in run_in_process("bench", "serve", "--goodput").stderr


@pytest.mark.full
def test_a_search_on_a_cluster_names_each_rate_and_is_saved_and_plotted(tmp_path):
    workload = ["--requests=20", "--input-len=50", "--output-len=2", "--vocab-size=400", "--seed=0"]
    targets = ["--target-ttft-ms=500", "--target-itl-ms=1000"]
    files = ["--output", tmp_path / "runs.json", "--plot", tmp_path / "runs.svg"]
    with Harness() as harness:
        # This worker computes at most 10 such prompts a second.
        harness.add_worker("decode").executor.token_seconds = 0.002
        flags = ["--url", harness.url, "--goodput", "--rate=8", *workload, *targets, *files]
        result = run("bench", "serve", *flags)
    report = json.loads((tmp_path / "runs.json").read_text())
    assert 1 <= report["goodput_rate"] < 20
    assert f"Goodput: {report['goodput_rate']:g} requests a second" in result.stdout
    for each in report["runs"]:
        assert f"{each['workload']['rate']:g} a second: 20 sent" in result.stdout
    assert "Share of requests that meet the targets" in (tmp_path / "runs.svg").read_text()
