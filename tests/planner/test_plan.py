import json
import re
import subprocess
import sys
from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.config import EngineConfig
from splitserve.errors import UserError
from splitserve.kernels.gpu.backend import TritonBackend
from splitserve.kernels.select import Resources, select_backend
from splitserve.kernels.sizes import GIB
from splitserve.layout import Layout
from splitserve.models.registry import read_config
from splitserve.planner.device_memory import parse_memory
from splitserve.planner.plan import make_plan
from splitserve.planner.stages import balance_stages
from tests.support.checkpoints import FP8_SETTINGS
from tests.support.cluster import run
from tests.support.models import load

R1 = {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 163840,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "num_nextn_predict_layers": 1,
    "torch_dtype": "bfloat16",
    "quantization_config": FP8_SETTINGS,
}


@pytest.fixture(scope="module")
def r1(tmp_path_factory):
    path = tmp_path_factory.mktemp("r1") / "r1.json"
    path.write_text(json.dumps(R1))
    return path


def plan(model, memory, layout, *flags):
    result = run("plan", model, "--device-memory", memory, "--decode", layout, "--json", *flags)
    report = json.loads(result.stdout)
    assert report["fits"] == (result.returncode == 0)
    return report, result.stderr


def ranks(report):
    return report["clusters"][0]["ranks"]


def test_r1_at_tp8(r1):
    report, _ = plan(r1, "141GiB", "tp=8")
    assert (report["parameters"], report["kv_bytes_per_token"]) == (671_026_419_200, 70_272)
    assert report["fits"] and len(ranks(report)) == 8
    for rank in ranks(report):
        assert rank.pop("layers") == [0, 60]
        assert rank["weight_bytes"] == pytest.approx(79.36 * GIB, rel=0.01)
        assert 0 < rank.pop("graph_bytes") < rank["workspace_bytes"]
    assert 0.899 < sum(rank.values()) / (141 * GIB) <= 0.9 and min(rank.values()) > 0
    assert plan(r1, "H200", "tp=8", "--kv-cache-dtype=fp8")[0]["kv_bytes_per_token"] == 61 * 656


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ("tp=8", "GiB for weights"),
        ("tp=12", "128 attention heads"),
        ("tp=16,ep=3", "ep=3 does not divide"),
        ("tp=8,pp=62", "61 layers"),
    ],
)
def test_s2_a_bad_layout_is_refused_with_the_cause_and_layouts_that_work(r1, layout, cause):
    report, message = plan(r1, "80GiB", layout)
    assert not report["fits"] and cause in message
    suggested = re.search(r"Nearest layouts that work: (.*)\.", message)[1].split("; ")
    assert all(plan(r1, "80GiB", other)[0]["fits"] for other in suggested)


def test_s2_communication_buffers_count_against_the_fit(r1):
    config, layout = read_config(r1), Layout.parse("dp=144")
    options = EngineConfig(gpu_memory_utilization=1, max_model_len=16)
    rank = make_plan(config, layout, options, TritonBackend(80 * GIB)).ranks[0]
    assert rank.communication_bytes > 144 * 1024 * 7168 * 2
    without = TritonBackend(rank.fixed_bytes - rank.communication_bytes + GIB)
    assert "for communication" in make_plan(config, layout, options, without).problem


def test_a_context_that_does_not_fit_is_refused_with_one_that_does(r1):
    _, message = plan(r1, "H20", "tp=8", "--max-model-len=163840")
    most = re.search(r"Use at most (--max-model-len) (\d+)", message).groups()
    assert plan(r1, "H20", "tp=8", *most)[0]["fits"]


def test_s1_r1_over_eight_stages(r1):
    stages = ranks(plan(r1, "80GiB", "tp=8,pp=8")[0])[::8]
    counts = [last - first + 1 for first, last in (stage["layers"] for stage in stages)]
    assert sum(counts) == 61 and counts[0] == 10 and set(counts[1:]) == {7, 8}
    weights = [stage["weight_bytes"] for stage in stages]
    # Embedding and head are held once, so the stages add up to the model without stages.
    assert sum(weights) == ranks(plan(r1, "141GiB", "tp=8")[0])[0]["weight_bytes"]
    assert max(weights) / min(weights) <= 8 / 7


@given(st.lists(st.integers(1, 50), min_size=1, max_size=9), st.data())
def test_s1_no_other_contiguous_split_has_a_lower_peak(sizes, data):
    count = data.draw(st.integers(1, len(sizes)))
    stages = balance_stages(sizes, count)
    assert [layer for stage in stages for layer in stage] == list(range(len(sizes)))
    assert len(stages) == count and all(stages)
    assert max(sum(sizes[layer] for layer in stage) for stage in stages) == min(
        max(sum(sizes[a:b]) for a, b in pairwise([0, *cuts, len(sizes)]))
        for cuts in combinations(range(1, len(sizes)), count - 1)
    )


@pytest.mark.parametrize(
    ("layout", "flags", "redundant"),
    [("dp=32", [], 0), ("dp=32", ["--redundant-experts=32"], 32), ("dp=144", [], 32)],
)
def test_deepseeks_own_layouts(r1, layout, flags, redundant):
    report, _ = plan(r1, "H800", layout, *flags)
    assert report["fits"] and len(ranks(report)) == Layout.parse(layout).ranks
    assert report["clusters"][0]["redundant_experts"] == redundant


def test_the_table_needs_no_torch(r1):
    command = [sys.executable, "-X", "importtime", "-m", "splitserve", "plan", r1]
    flags = ["--device-memory=H100", "--prefill=tp=8,pp=2", "--decode=dp=144"]
    result = subprocess.run([*command, *flags], capture_output=True, text=True, check=True)
    assert "torch" not in result.stderr
    assert re.search(r"^0-143 +0-60 .*█", result.stdout, re.MULTILINE)


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_planned_weights_equal_allocated_ones(checkpoints, fp8_checkpoints, backend, dtype):
    for folder in [*checkpoints.values(), *fp8_checkpoints]:
        device = select_backend(backend, Resources(GIB, threads=1, host_cores=1))
        planned = make_plan(
            read_config(folder / "config.json"), Layout(), EngineConfig(dtype), device
        )
        assert planned.ranks[0].weight_bytes == load(folder, backend, dtype).model.weight_bytes


def test_sizes_and_layouts_as_people_type_them():
    assert [parse_memory(text) for text in ("80GiB", " 80 gb", "1.5G", "h200")] == [
        80 * GIB,
        80 * 10**9,
        3 * GIB // 2,
        140 * GIB,
    ]
    assert Layout.parse(" TP=2, dp = 4") == Layout(dp=4, tp=2, ep=8)
    assert str(Layout.parse("ep=1,tp=2")) == "tp=2,ep=1"
    for parse, texts in [
        (parse_memory, ["80", "lots", "-1GiB"]),
        (Layout.parse, ["", "tp=0", "tp=2,tp=2", "dp=9999"]),
    ]:
        for text in texts:
            with pytest.raises(UserError):
                parse(text)
