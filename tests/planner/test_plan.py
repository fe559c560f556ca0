"""Memory plans, mostly for DeepSeek-R1 and through `splitserve plan`."""

import json
import re
import subprocess
import sys
from itertools import combinations, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from splitserve.config import EngineConfig
from splitserve.errors import UserError
from splitserve.kernels.gpu.backend import TritonBackend
from splitserve.kernels.gpu.launch import KernelLauncher
from splitserve.kernels.gpu.products import Products
from splitserve.kernels.gpu.targets import TARGETS
from splitserve.kernels.select import Resources, select_backend
from splitserve.kernels.sizes import GIB
from splitserve.layout import Layout
from splitserve.models.registry import read_config
from splitserve.planner.cards import parse_memory
from splitserve.planner.footprint import Footprint
from splitserve.planner.plan import able_to_decode, make_plan
from splitserve.planner.stages import balance_stages
from tests.support.command_line import run_in_process
from tests.support.models import load
from tests.support.r1 import write_r1_config
from tests.support.shared_data import shared_file


@pytest.fixture(scope="module")
def r1(tmp_path_factory):
    return write_r1_config(tmp_path_factory.mktemp("r1"))


def plan(model, device_memory, layout, *flags):
    """Plans one decode worker. Returns the report and the error message, if there is one."""
    result = run_in_process(
        "plan", model, "--device-memory", device_memory, "--decode", layout, "--json", *flags
    )
    report = json.loads(result.stdout)
    assert report["fits"] == (result.returncode == 0)
    return report, result.stderr


def fits(*arguments):
    report, _ = plan(*arguments)
    return report["fits"]


def ranks(report):
    (worker,) = report["clusters"]
    return worker["ranks"]


def test_r1_fits_eight_h200s_with_tensor_parallelism(r1):
    report, _ = plan(r1, "141GiB", "tp=8")
    assert report["parameters"] == 671_026_419_200
    assert report["kv_bytes_per_token"] == 70_272
    assert report["fits"]
    assert len(ranks(report)) == 8
    for rank in ranks(report):
        assert rank["layers"] == [0, 60]
        assert rank["weight_bytes"] == pytest.approx(79.36 * GIB, rel=0.01)
        assert 0 < rank["graph_bytes"] < rank["workspace_bytes"]
        parts = [rank[f"{part}_bytes"] for part in ("weight", "workspace", "communication", "kv")]
        assert min(parts) > 0
        # The cache takes what is left of --gpu-memory-utilization.
        assert 0.899 < sum(parts) / (141 * GIB) <= 0.9


def test_an_fp8_cache_takes_656_bytes_a_token_in_each_layer(r1):
    report, _ = plan(r1, "H200", "tp=8", "--kv-cache-dtype=fp8")
    assert report["kv_bytes_per_token"] == 61 * 656


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ("tp=8", "GiB for weights"),
        ("tp=12", "128 attention heads"),
        ("tp=16,ep=3", "ep=3 does not divide"),
        ("tp=8,pp=62", "61 layers"),
    ],
)
def test_a_bad_layout_is_refused_with_the_cause_and_layouts_that_work(r1, layout, cause):
    report, message = plan(r1, "80GiB", layout)
    assert not report["fits"]
    assert cause in message
    suggestions = re.search(r"Nearest layouts that work: (.*)\.", message)[1].split("; ")
    for suggestion in suggestions:
        assert fits(r1, "80GiB", suggestion)


def test_communication_buffers_count_against_the_fit(r1):
    config = read_config(r1)
    layout = Layout.parse("dp=144")
    engine_config = EngineConfig(gpu_memory_utilization=1, max_model_len=16)
    rank = make_plan(config, layout, engine_config, TritonBackend(80 * GIB)).ranks[0]
    # Each of the 144 ranks may send a whole step of hidden states, in bfloat16.
    assert rank.communication_bytes > 144 * 1024 * 7168 * 2

    too_small = TritonBackend(rank.fixed_bytes - rank.communication_bytes + GIB)
    assert "for communication" in make_plan(config, layout, engine_config, too_small).problem


def test_the_products_scratch_and_a_hand_offs_all_gather_are_workspace(r1, monkeypatch):
    config = read_config(r1)
    backend = TritonBackend(141 * GIB)
    engine_config = EngineConfig(enforce_eager=True, max_num_batched_tokens=1024)

    def workspace(role, backend):
        plan = make_plan(config, Layout.parse("tp=8"), engine_config.for_role(role), backend)
        return plan.ranks[0].workspace_bytes

    # A round of R1's blocks is a little under 32 MiB, and is held twice. Either role may read.
    for role in ("prefill", "decode"):
        planned = workspace(role, backend)
        with monkeypatch.context() as patch:
            patch.setattr(Footprint, "_hand_off_bytes", 0)
            assert 48 << 20 < planned - workspace(role, backend) < 68 << 20

    class WithoutScratch(TritonBackend):
        kept_scratch_bytes = 0

    planned = workspace("prefill", backend) - workspace("prefill", WithoutScratch(backend.memory))
    allocated = []
    for target in TARGETS.values():
        products = Products(KernelLauncher(), target, torch.bfloat16, torch.device("meta"))
        allocated.append(
            sum(each.nbytes for each in filter(torch.is_tensor, vars(products).values()))
        )
    assert planned == max(allocated)


def estimates(*arguments):
    report, _ = plan(*arguments)
    return report["clusters"][0]["estimated_steps"]


def test_a_named_card_gets_estimated_steps_up_to_the_streams_that_fit(r1):
    report, _ = plan(r1, "H200", "tp=8")
    (worker,) = report["clusters"]
    steps = worker["estimated_steps"]
    assert [step["streams"] for step in steps] == [1, 16, worker["kv_tokens"] // 4096]
    assert steps[0]["ms"] < steps[1]["ms"] < steps[2]["ms"]
    # So many streams read nearly every weight, which takes longer than this at the card's peak.
    reading_ms = 1000 * worker["ranks"][0]["weight_bytes"] / 4.8e12
    assert reading_ms < steps[2]["ms"] < 4 * reading_ms
    assert estimates(r1, "139GiB", "tp=8") == []
    assert estimates(r1, "H100", "tp=8") == []


def test_slicing_every_expert_is_shown_to_spare_few_streams_the_busiest_rank(r1):
    grouped = estimates(r1, "H200", "tp=8")
    sliced = estimates(r1, "H200", "tp=8,ep=1")
    assert [step["ms_with_ep_1"] for step in grouped[:2]] == [step["ms"] for step in sliced[:2]]
    assert all(step["ms_with_ep_1"] < 0.95 * step["ms"] for step in grouped[:2])
    assert all(step["ms_with_ep_1"] is None for step in sliced + estimates(r1, "H200", "dp=16"))
    table = run_in_process("plan", r1, "--device-memory=H200", "--decode=tp=8").stdout
    assert f"or {sliced[0]['ms']} ms with ep=1" in table


def test_a_context_that_does_not_fit_is_refused_with_one_that_does(r1):
    _, message = plan(r1, "H20", "tp=8", "--max-model-len=163840")
    longest = re.search(r"Use at most --max-model-len (\d+)", message)[1]
    assert fits(r1, "H20", "tp=8", f"--max-model-len={longest}")


def test_r1s_eight_pipeline_stages_are_balanced(r1):
    report, _ = plan(r1, "80GiB", "tp=8,pp=8")
    first_rank_of_each_stage = ranks(report)[::8]
    spans = [rank["layers"] for rank in first_rank_of_each_stage]
    layer_counts = [last - first + 1 for first, last in spans]
    assert sum(layer_counts) == 61
    assert layer_counts[0] == 10
    assert set(layer_counts[1:]) == {7, 8}

    weights = [rank["weight_bytes"] for rank in first_rank_of_each_stage]
    assert max(weights) / min(weights) <= 8 / 7
    # The embedding and the head are held once, so the stages add up to the model without stages.
    one_stage, _ = plan(r1, "141GiB", "tp=8")
    assert sum(weights) == ranks(one_stage)[0]["weight_bytes"]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=9), st.data())
def test_no_other_split_into_stages_has_a_lower_peak(layer_sizes, data):
    layer_count = len(layer_sizes)
    stage_count = data.draw(st.integers(1, layer_count))
    stages = balance_stages(layer_sizes, stage_count)
    assert [layer for stage in stages for layer in stage] == list(range(layer_count))
    assert len(stages) == stage_count
    assert all(stages)

    def peak(split):
        return max(sum(layer_sizes[layer] for layer in stage) for stage in split)

    every_split = [
        [range(first, end) for first, end in pairwise([0, *cuts, layer_count])]
        for cuts in combinations(range(1, layer_count), stage_count - 1)
    ]
    assert peak(stages) == min(map(peak, every_split))


@pytest.mark.parametrize(
    ("layout", "flags", "redundant_experts"),
    [("dp=32", [], 0), ("dp=32", ["--redundant-experts=32"], 32), ("dp=144", [], 32)],
)
def test_the_layouts_that_deepseek_serves_with_fit(r1, layout, flags, redundant_experts):
    report, _ = plan(r1, "H800", layout, *flags)
    assert report["fits"]
    assert len(ranks(report)) == Layout.parse(layout).ranks
    assert report["clusters"][0]["redundant_experts"] == redundant_experts


def test_the_table_needs_no_torch(r1):
    command = [sys.executable, "-X", "importtime", "-m", "splitserve", "plan", r1]
    flags = ["--device-memory=H100", "--prefill=tp=8,pp=2", "--decode=dp=144"]
    result = subprocess.run([*command, *flags], capture_output=True, text=True, check=True)
    assert "torch" not in result.stderr
    assert re.search(r"^0-143 +0-60 .*█", result.stdout, re.MULTILINE)


@pytest.mark.parametrize("kernels", ["native", "reference"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_planned_weights_equal_allocated_ones(checkpoints, fp8_checkpoints, kernels, dtype):
    backend = select_backend(kernels, Resources(GIB, threads=1, host_cores=1))
    for folder in [*checkpoints.values(), *fp8_checkpoints]:
        config = read_config(folder / "config.json")
        (rank,) = make_plan(config, Layout(), EngineConfig(dtype), backend).ranks
        assert rank.weight_bytes == load(folder, kernels, dtype).model.weight_bytes


def test_sizes_are_read_as_people_type_them():
    assert parse_memory("80GiB") == 80 * GIB
    assert parse_memory(" 80 gb") == 80 * 10**9
    assert parse_memory("1.5G") == 3 * GIB // 2
    assert parse_memory("h200") == 139 * GIB
    for text in ("80", "lots", "-1GiB"):
        with pytest.raises(UserError):
            parse_memory(text)


def test_layouts_are_read_as_people_type_them():
    assert Layout.parse(" TP=2, dp = 4") == Layout(dp=4, tp=2, ep=8)
    assert str(Layout.parse("ep=1,tp=2")) == "tp=2,ep=1"
    for text in ("", "tp=0", "tp=2,tp=2", "dp=9999"):
        with pytest.raises(UserError):
            Layout.parse(text)


def test_a_prefill_worker_can_turn_to_decode_only_if_its_cache_leaves_room_for_graphs():
    config = read_config(shared_file("configs/DeepSeek-V2-Lite.json"))

    def as_decode(**fields):
        engine_config = EngineConfig(**fields).for_role("prefill")
        plan = make_plan(config, Layout(), engine_config, TritonBackend(80 * GIB))
        either = able_to_decode(plan)
        assert either.problem or either.blocks == plan.blocks
        assert either.engine_config.step_tokens == plan.engine_config.step_tokens
        return either

    tokens = re.search(r"Use at most --kv-cache-tokens (\d+)", as_decode().problem)[1]
    with_room = as_decode(kv_cache_tokens=int(tokens))
    assert with_room.footprint.graph_sizes
    assert not with_room.problem
    assert not as_decode(enforce_eager=True).problem
