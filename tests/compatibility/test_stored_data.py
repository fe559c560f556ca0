"""The files in stored/ were written by release 0.1.0, and every later release must open them."""

from dataclasses import replace
from pathlib import Path

from splitserve.bench.random_model import BENCH_CONFIG
from splitserve.bench.report import describe, read_runs
from splitserve.planner.expert_load import read_expert_load
from tests.support.command_line import run_in_process

STORED = Path(__file__).with_name("stored")


def test_a_version_1_expert_load_file_opens():
    path = STORED / "expert_load_v1.json"
    config = replace(BENCH_CONFIG, num_hidden_layers=4, n_routed_experts=8, n_group=2)
    prefill = read_expert_load(path, "prefill", config)
    decode = read_expert_load(path, "decode", config)
    assert list(prefill) == list(decode) == [1, 2, 3]
    assert prefill[1] == [7, 12, 27, 11, 5, 9, 23, 6]
    assert decode[3] == [9, 3, 14, 8, 2, 13, 7, 1]


def test_a_version_1_report_of_bench_serve_opens_and_is_plotted(tmp_path):
    path = STORED / "bench_serve_v1.json"
    runs = read_runs(path)
    assert [run["workload"]["rate"] for run in runs] == [20, 40]
    assert "4 sent, 4 succeeded, 0 failed" in describe(runs[0])[0].plain

    picture = tmp_path / "runs.svg"
    assert run_in_process("bench", "plot", path, "--output", picture).returncode == 0
    assert "bench_serve_v1" in picture.read_text()
