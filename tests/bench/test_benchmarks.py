"""The benchmarks' arithmetic. Nothing here depends on how fast the machine is."""

import json

import pytest

from splitserve.bench.perplexity import perplexity
from tests.support.checkpoints import reference_logprobs
from tests.support.cluster import random_prompt, run
from tests.support.models import load


def test_perplexity_is_transformers(checkpoints):
    tokens = random_prompt(500, "perplexity")
    windows = [tokens[:301], tokens[300:]]
    total = sum(
        reference_logprobs(checkpoints["v2"], text)[range(len(text) - 1), text[1:]].sum()
        for text in windows
    )
    measured = perplexity(load(checkpoints["v2"]).model, "float32", tokens, 300)
    assert measured == pytest.approx(float((-total / 499).exp()), rel=1e-4)


def test_the_kernel_report_counts_two_operations_for_each_weight_and_row(checkpoints):
    report = json.loads(run("bench", "kernels", checkpoints["v3"], "--rounds=1", "--json").stdout)
    dense = {row["work"]: row for row in report["products"] if row["products"] == "dense"}
    one, many = (
        dense[work]["gflop_per_s"] / dense[work]["gb_per_s"] for work in ("1 stream", "16 streams")
    )
    assert 0.5 < one <= 1 and many == pytest.approx(16 * one)  # padding makes it less than 1


def test_every_transport_is_measured_beside_the_ceiling():
    report = json.loads(run("bench", "transfer", "--blocks=4", "--rounds=1", "--json").stdout)
    names = [name.partition("/")[0] for name in report["gb_per_s"]]
    assert names == ["scattered memcpy", "ucx", "tcp", "checksums"]
