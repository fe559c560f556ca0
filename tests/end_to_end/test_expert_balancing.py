import json

import numpy as np

from splitserve.planner.experts import place_experts
from tests.support.cluster import Cluster, random_prompt, run


def test_exported_counts_place_experts_and_answers_do_not_change(cluster, tmp_path):
    def totals(load):
        return [[sum(layer) for layer in load[role].values()] for role in ("prefill", "decode")]

    prompt = random_prompt(100, "experts")
    cluster.wait_until_clean()
    before = totals(cluster.http.get("/expert-load").json())
    expected = cluster.matches(prompt)["choices"][0]["token_ids"]
    exported = run("expert-load", "--url", cluster.url).stdout
    # Two experts a token. Prefill needs nothing from the last layer's experts.
    added = [[2 * 99, 2 * 99, 0], [2 * 6] * 3]
    assert (np.array(totals(json.loads(exported))) - before).tolist() == added
    assert place_experts(json.loads(exported)["decode"]["1"], 2, 6) != place_experts([0] * 8, 2, 6)

    (tmp_path / "load.json").write_text(exported)
    flags = [
        "--dtype=float32",
        "--kv-cache-tokens=2048",
        "--prefill=tp=2",
        "--decode=dp=2",
        "--expert-load=load.json",
        "--redundant-experts=4",
    ]
    with Cluster(tmp_path, cluster.model, *flags) as balanced:
        assert balanced.matches(prompt)["choices"][0]["token_ids"] == expected
        assert totals(balanced.http.get("/expert-load").json()) == added
