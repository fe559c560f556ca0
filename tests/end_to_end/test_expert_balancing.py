"""Expert load balancing (EPLB): one cluster's counts place the experts of the next."""

import json

import numpy as np
import pytest

from splitserve.planner.experts import place_experts
from tests.support.client import random_prompt, token_ids
from tests.support.cluster import Cluster, run

pytestmark = pytest.mark.full

EXPERTS_PER_TOKEN = 2
BALANCED_FLAGS = [
    "--dtype=float32",
    "--kv-cache-tokens=2048",
    "--prefill=tp=2",
    "--decode=dp=2",
    "--expert-load=load.json",
    "--redundant-experts=4",
]


def layer_totals(load):
    """The tokens routed in each layer that has experts, for prefill and then for decode."""
    return np.array([list(map(sum, load[role].values())) for role in ("prefill", "decode")])


def test_exported_counts_place_experts_and_answers_do_not_change(cluster, tmp_path):
    prompt = random_prompt(100, "experts")
    # Prefill needs nothing from the last layer's experts.
    added = EXPERTS_PER_TOKEN * np.array([[99, 99, 0], [6, 6, 6]])
    cluster.wait_until_clean()
    before = layer_totals(cluster.http.get("/expert-load").json())
    expected = token_ids(cluster.matches(prompt))
    exported = run("expert-load", "--url", cluster.url).stdout
    load = json.loads(exported)
    assert np.array_equal(layer_totals(load) - before, added)
    assert place_experts(load["decode"]["1"], 2, 6) != place_experts([0] * 8, 2, 6)

    (tmp_path / "load.json").write_text(exported)
    with Cluster(tmp_path, cluster.model, *BALANCED_FLAGS) as balanced:
        assert token_ids(balanced.matches(prompt)) == expected
        assert np.array_equal(layer_totals(balanced.http.get("/expert-load").json()), added)
