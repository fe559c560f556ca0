"""The benchmarks' arithmetic. Nothing here depends on how fast the machine is."""

import json
import os

import pytest

from splitserve.bench.experts import ExpertLoads, compare_placements
from splitserve.bench.perplexity import perplexity
from splitserve.kernels.cpu import library
from tests.support.checkpoints import reference_logprobs
from tests.support.cluster import random_prompt, run
from tests.support.models import load


def bench(*arguments):
    result = run("bench", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_perplexity_agrees_with_transformers(checkpoints):
    tokens = random_prompt(500, "perplexity")
    # With 300 tokens of context, the text is scored in two pieces that overlap by one token.
    total_logprob = 0
    for piece in (tokens[:301], tokens[300:]):
        logprobs = reference_logprobs(checkpoints["v2"], piece)
        total_logprob += logprobs[range(len(piece) - 1), piece[1:]].sum()
    expected = float((-total_logprob / 499).exp())

    measured = perplexity(load(checkpoints["v2"]).model, "float32", tokens, 300)
    assert measured == pytest.approx(expected, rel=1e-4)


def test_experts_are_placed_by_one_half_of_a_text_and_judged_by_the_other():
    def imbalance(calibration, test):
        loads = ExpertLoads(experts=4, calibration=[calibration], test=[test], test_tokens=20)
        (row,) = compare_placements(loads, redundant_experts=0)
        return row.placed

    # The two busy experts are put on different ranks, which pays only if they stay busy.
    assert imbalance([10, 9, 1, 0], test=[10, 9, 1, 0]) == 1
    assert imbalance([10, 9, 1, 0], test=[20, 0, 0, 0]) == 2


@pytest.mark.full
def test_the_text_benchmarks_print_a_row_for_each_case(checkpoints, tmp_path):
    text = tmp_path / "text"
    text.write_text("the quick brown fox hands blocks to the lazy dog " * 20)
    arguments = [checkpoints["v3"], "--text", text, "--window=64"]

    _heading, *rows = bench("perplexity", *arguments).splitlines()
    assert [row.split()[0] for row in rows] == ["float32", "bfloat16", "fp8"]

    _heading, _columns, row = bench("experts", *arguments).splitlines()
    ranks, *imbalances = row.split()
    assert ranks == "2"
    assert [1 <= float(imbalance) <= 2 for imbalance in imbalances] == [True, True, True]


@pytest.mark.full
def test_the_kernel_report_counts_two_operations_for_each_weight_and_row(checkpoints):
    report = json.loads(bench("kernels", checkpoints["v3"], "--rounds=1", "--json"))
    operations_per_byte = {
        row["work"]: row["gflop_per_s"] / row["gb_per_s"]
        for row in report["products"]
        if row["products"] == "dense"
    }
    weight_bytes = 1.5 if library.load(report["instruction_set"]).reads_compact_panels() else 2
    # One row would give exactly two operations for a weight if the weights were not padded.
    one_row = operations_per_byte["1 stream"]
    assert 1 < one_row * weight_bytes <= 2
    assert operations_per_byte["16 streams"] == pytest.approx(16 * one_row)


@pytest.mark.full
def test_every_transport_is_measured_beside_the_ceiling():
    report = json.loads(bench("transfer", "--blocks=4", "--rounds=1", "--json"))
    names = [name.partition("/")[0] for name in report["gb_per_s"]]
    assert names == ["scattered memcpy", "ucx", "tcp", "checksums"]


@pytest.mark.full
@pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2,
    reason="needs Linux and two cores",
)
def test_the_overhead_is_measured_through_a_real_gateway_and_router(checkpoints):
    report = json.loads(bench("overhead", checkpoints["v3"], "--streams=128", "--json"))
    assert [load["offered"] for load in report["loads"]] == [12_000, None]
    assert len(report["resident_mib"]) == 5
    assert report["request_ms"] > 0
    assert report["direct_ms"] > 0
