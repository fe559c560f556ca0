"""What a decode step of DeepSeek-R1 costs on sm_90, as `splitserve bench step` counts it."""

import json

import pytest

from splitserve.bench.step import StubbedRank
from splitserve.config import EngineConfig
from splitserve.kernels.gpu.targets import TARGETS
from splitserve.layout import Layout
from splitserve.models.registry import read_config
from tests.support.command_line import run_in_process
from tests.support.r1 import R1, write_r1_config

CONTEXT = 1024
# Tiles change at 16 and 64 rows, and each 128 rows add a row of tiles.
EDGE_STREAMS = [1, 16, 17, 64, 65, 128, 129, 256]


@pytest.fixture(scope="module")
def r1(tmp_path_factory):
    return write_r1_config(tmp_path_factory.mktemp("r1"))


def stubbed(r1, layout):
    return StubbedRank(read_config(r1), TARGETS["sm_90"], Layout.parse(layout), EngineConfig())


@pytest.fixture(scope="module")
def tp_8(r1):
    return stubbed(r1, "tp=8")


def check_tp_8(counts):
    assert 0 < sum(counts.layer_launches) <= 24
    assert counts.layer_launches.collective == 2
    assert len({product.name for product in counts.products}) == 10
    assert min(product.programs for product in counts.products) >= 96


@pytest.mark.parametrize("streams", EDGE_STREAMS)
def test_a_layer_has_at_most_24_launches_and_each_product_96_programs(tp_8, streams):
    check_tp_8(tp_8.count(streams, CONTEXT))


@pytest.mark.slow
def test_those_counts_hold_for_every_number_of_streams(tp_8):
    for streams in range(1, 257):
        check_tp_8(tp_8.count(streams, CONTEXT))


@pytest.mark.parametrize(
    ("layout", "most_bytes", "all_to_alls", "most_launches"),
    [("dp=32", 30e6, 2, 28), ("dp=144", 44e6, 4, 34)],
)
def test_the_exchange_is_small_and_the_experts_run_once(
    r1, layout, most_bytes, all_to_alls, most_launches
):
    counts = stubbed(r1, layout).count(128, CONTEXT)
    # No exchange could be smaller than one with a result for each choice.
    least_bytes = 128 * R1["num_experts_per_tok"] * R1["hidden_size"] * 2
    assert least_bytes < counts.exchange_bytes_per_layer <= most_bytes
    assert counts.expert_passes == 1
    assert counts.layer_launches.collective == all_to_alls
    assert sum(counts.layer_launches) <= most_launches


def test_fp8_experts_are_sent_their_tokens_in_fp8(r1):
    counts = stubbed(r1, "dp=32").count(128, CONTEXT)
    assert counts.dispatch_bytes_per_layer < 0.53 * counts.combine_bytes_per_layer


@pytest.mark.full
def test_the_command_reports_the_counts_and_the_time_that_plan_estimates(r1):
    planned = run_in_process("plan", r1, "--device-memory=H200", "--decode=dp=32", "--json")
    step = json.loads(planned.stdout)["clusters"][0]["estimated_steps"][1]
    flags = ["--layout=dp=32", f"--streams={step['streams']}", f"--context={step['context']}"]
    report = json.loads(run_in_process("bench", "step", r1, *flags, "--card=h200", "--json").stdout)

    counts = stubbed(r1, "dp=32").count(step["streams"], step["context"])
    assert report["launches_per_moe_layer"] == sum(counts.layer_launches)
    assert report["exchange_bytes_per_layer"] == counts.exchange_bytes_per_layer
    assert report["expert_passes"] == 1
    assert report["products"] == [product._asdict() for product in counts.products]
    assert report["eager_host_ms"] > 0
    assert report["estimate"]["card"] == "H200"
    assert report["estimate"]["step_ms"] == pytest.approx(step["ms"], abs=0.06)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--card=H2000"], "should be one of A100"),
        (["--card=A100", "--target=sm_90"], "is sm_80, not sm_90"),
        (["--layout=tp=12"], "128 attention heads"),
        (["--context=200000"], "163840 positions"),
    ],
)
def test_a_bad_flag_is_refused_with_its_cause(r1, flags, message):
    result = run_in_process("bench", "step", r1, *flags)
    assert result.returncode == 1
    assert message in result.stderr
