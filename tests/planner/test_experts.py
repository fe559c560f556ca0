import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from splitserve.errors import UserError
from splitserve.kernels.expert_map import ExpertMap
from splitserve.models.registry import read_config
from splitserve.planner.expert_load import read_expert_load
from splitserve.planner.experts import group_loads, place_experts, slots_per_group


def imbalance(loads):
    return max(loads) / np.mean(loads)


def skewed(kind, seed):
    random = np.random.default_rng(seed)
    shares = {
        "zipf": random.permutation(1 / np.arange(1, 257)),
        "lognormal": random.lognormal(0, 1, 256),
        "eight hot experts": np.where(np.arange(256) < 8, 30.0, 1.0),
    }[kind]
    return random.multinomial(400_000, shares / shares.sum()).tolist()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["zipf", "lognormal", "eight hot experts"])
def test_the_busiest_of_32_ranks_is_within_a_tenth_of_the_mean(kind, seed):
    loads = skewed(kind, seed)
    assert imbalance(group_loads(place_experts([0] * 256, 32, 8), loads)) > 1.5
    placement = place_experts(loads, 32, slots_per_group(256, 32, 32))
    # Tokens are routed as the model routes them, not assumed to split evenly among copies.
    tokens = np.random.default_rng(seed).permutation(np.repeat(np.arange(256), loads))
    groups, _ = ExpertMap(placement).locate(torch.from_numpy(tokens).view(-1, 8))
    assert imbalance(groups.flatten().bincount().tolist()) < 1.1


@given(
    st.lists(st.integers(0, 1000), min_size=1, max_size=24), st.integers(1, 30), st.integers(0, 40)
)
def test_every_expert_is_placed_and_found_and_none_twice_in_a_group(loads, groups, redundant):
    slots = slots_per_group(len(loads), redundant, groups)
    placement = place_experts(loads, groups, slots)
    assert [len(set(group)) for group in placement] == [slots] * groups
    chosen = torch.arange(len(loads), dtype=torch.int32).repeat(5, 1)
    assert torch.equal(torch.tensor(placement)[ExpertMap(placement).locate(chosen)].int(), chosen)


def test_a_role_uses_its_own_counts_and_borrows_what_it_lacks(checkpoints, tmp_path):
    config = read_config(checkpoints["v3"] / "config.json")
    path = tmp_path / "load.json"
    load = {"prefill": {"1": [1] * 8, "3": [0] * 8}, "decode": {"1": [2] * 8, "3": [3] * 8}}
    path.write_text(json.dumps({"format_version": 1} | load))
    assert read_expert_load(path, "prefill", config) == {1: [1] * 8, 3: [3] * 8}
    for wrong, cause in [
        ({"format_version": 2}, "format_version"),
        ({"format_version": 1, "decode": {"1": [1] * 9}}, "another model"),
        ({"format_version": 1, "decode": {"1": [-1] * 8}}, "decode.1.0"),
    ]:
        path.write_text(json.dumps(wrong))
        with pytest.raises(UserError, match=cause):
            read_expert_load(path, "decode", config)
