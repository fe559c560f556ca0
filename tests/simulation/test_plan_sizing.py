"""`splitserve plan` with --gpus and --rate."""

import json
import re

import pytest

from splitserve.layout import Layout
from tests.support.command_line import run_in_process
from tests.support.r1 import write_r1_config
from tests.support.shared_data import shared_file

LOAD = ["--rate=4", "--input-len=2048", "--output-len=64"]


@pytest.fixture(scope="module")
def r1(tmp_path_factory):
    return write_r1_config(tmp_path_factory.mktemp("r1"))


def plan(*arguments):
    result = run_in_process("plan", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("memory", "measure"), [("H200", "output_tokens_per_s"), ("139GiB", "total_kv_tokens")]
)
def test_the_listed_layouts_fit_and_the_best_is_first(r1, memory, measure):
    listed = plan(r1, "--device-memory", memory, "--gpus=16")["clusters"]
    figures = [each[measure] for each in listed]
    assert figures == sorted(figures, reverse=True)
    assert figures[0] > figures[-1]
    assert all(each["workers"] * Layout.parse(each["layout"]).ranks <= 16 for each in listed)
    for each in (listed[0], listed[-1]):
        assert plan(r1, "--device-memory", memory, "--decode", each["layout"])["fits"]


def test_a_sizing_for_a_card_says_that_it_is_estimated(r1):
    flags = [r1, "--device-memory=H200", "--prefill=tp=8", "--decode=tp=8", *LOAD]
    result = run_in_process("plan", *flags, "--target-ttft-ms=2000", "--target-itl-ms=50")
    assert "prefill  1 x tp=8" in result.stdout
    assert "decode   1 x tp=8" in result.stdout
    assert "estimated from the card's peaks (not measured)" in result.stdout


@pytest.mark.full
def test_with_gpus_and_a_rate_it_chooses_layouts_that_meet_the_targets(r1):
    targets = ["--target-ttft-ms=2000", "--target-itl-ms=50"]
    sizing = plan(r1, "--device-memory=H200", "--gpus=32", *LOAD, *targets)["sizing"]
    assert sizing["devices"] <= 32
    assert 0 < sizing["ttft_p99_ms"] <= 2000
    assert 0 < sizing["itl_p99_ms"] <= 50


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device-memory=H100", "--gpus=8"], "No usual layout fits --gpus 8"),
        (["--device-memory=H200", "--gpus=4", "--decode=tp=8"], "need 8 devices"),
        (["--device-memory=H200", "--rate=1"], "--rate needs --input-len"),
        (["--device-memory=H200", "--rate=0"], "--rate should be a positive"),
        (["--device-memory=139GiB", "--decode=tp=8", *LOAD], "Name a card"),
        (LOAD, "Give --device-memory"),
    ],
)
def test_a_question_with_no_answer_is_refused_with_the_cause(r1, flags, message):
    result = run_in_process("plan", r1, *flags)
    assert result.returncode == 1
    assert message in result.stderr


def test_a_refusal_names_the_setting_that_costs_the_memory():
    model = shared_file("configs/DeepSeek-V4-Flash.json")
    flags = [model, "--device-memory=H100", "--decode=tp=4", "--max-num-seqs=4096"]
    remedy = re.search(r"It fits with (--max-num-seqs \d+)", run_in_process("plan", *flags).stderr)
    assert plan(*flags, *remedy[1].split())["fits"]
