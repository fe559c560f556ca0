"""How flags and their variables are read."""

import json

import pytest
from typer import BadParameter

from splitserve.cli.flags import VllmFlags, parse_count
from splitserve.errors import UserError
from splitserve.layout import Layout
from tests.support.cluster import run
from tests.support.command_line import run_in_process


@pytest.mark.parametrize(
    ("text", "count"), [("7", 7), ("32k", 32_000), ("32K", 32_768), ("1.5M", 1_572_864)]
)
def test_counts_are_read_as_vllm_reads_them(text, count):
    assert parse_count(text) == count


@pytest.mark.parametrize("text", ["0", "1.5", "-1", "lots", "32kb"])
def test_anything_but_a_positive_count_is_refused(text):
    with pytest.raises(BadParameter):
        parse_count(text)


def test_vllms_parallel_sizes_make_a_layout():
    sizes = {"tensor_parallel_size": 2, "data_parallel_size": 4}
    assert VllmFlags(**sizes).layout(None, "--layout") == Layout(dp=4, tp=2, ep=1)
    assert VllmFlags(**sizes, enable_expert_parallel=True).layout(None, "--layout").ep == 8
    with pytest.raises(UserError, match="not both"):
        VllmFlags(**sizes).layout("tp=2", "--layout")


def test_a_worker_takes_vllms_spelling_of_flags(checkpoints):
    result = run("decode", checkpoints["v3"], "--tensor_parallel_size=3", "--trust-remote-code")
    assert "tp=3 does not divide" in result.stderr


def test_a_flag_comes_from_its_variable_unless_it_is_given(checkpoints):
    variables = {
        "SPLITSERVE_DEVICE_MEMORY": "80GiB",
        "SPLITSERVE_DECODE": "tp=2 dp=2",
        "SPLITSERVE_JSON": "1",
    }

    def planned_layouts(*flags):
        result = run_in_process("plan", checkpoints["v3"], *flags, variables=variables)
        return [worker["layout"] for worker in json.loads(result.stdout)["clusters"]]

    assert planned_layouts() == ["tp=2", "dp=2"]
    assert planned_layouts("--decode=tp=4") == ["tp=4"]
