import os

import pytest
from typer import BadParameter

from splitserve.cli.flags import VllmFlags, parse_count
from splitserve.errors import UserError
from splitserve.layout import Layout
from tests.support.cluster import run
from tests.support.site import free_port


def test_counts_as_vllm_takes_them():
    assert [parse_count(text) for text in ("7", "32k", "32K", "1.5M")] == [
        7,
        32_000,
        32_768,
        3 << 19,
    ]
    for text in ("0", "1.5", "-1", "lots", "32kb"):
        with pytest.raises(BadParameter):
            parse_count(text)


def test_vllms_sizes_make_a_layout(checkpoints):
    sizes = {"tensor_parallel_size": 2, "data_parallel_size": 4}
    assert Layout.parse(VllmFlags(**sizes).layout(None, "")) == Layout(dp=4, tp=2, ep=1)
    assert Layout.parse(VllmFlags(**sizes, enable_expert_parallel=True).layout(None, "")).ep == 8
    with pytest.raises(UserError, match="not both"):
        VllmFlags(**sizes).layout("tp=2", "--layout")
    refusal = run(
        "decode", checkpoints["v3"], "--tensor_parallel_size=3", "--trust-remote-code"
    ).stderr
    assert "tp=3 does not divide" in refusal


def test_a_flag_comes_from_its_variable_unless_it_is_given(checkpoints):
    env = os.environ | {
        "SPLITSERVE_DEVICE_MEMORY": "80GiB",
        "SPLITSERVE_DECODE": "tp=2 dp=2",
        "SPLITSERVE_JSON": "1",
    }
    assert run("plan", checkpoints["v3"], env=env).stdout.count('"layout"') == 2
    assert run("plan", checkpoints["v3"], "--decode=tp=4", env=env).stdout.count('"layout"') == 1


def test_doctor_names_each_fault_with_its_remedy_and_passes_the_rest(tmp_path):
    (tmp_path / "file").touch()
    flags = [f"--redis=redis://127.0.0.1:{free_port()}", f"--kernel-cache={tmp_path}/file/cache"]
    done = run("doctor", *flags, "--devices=9")
    found = {line[6:19].strip(): (line[:6].strip(), line[19:]) for line in done.stdout.splitlines()}
    assert done.returncode == 1 and found["transport"][0] == found["collectives"][0] == "ok"
    for name, remedy in [
        ("devices", "cpu"),
        ("kernel cache", "--kernel-cache"),
        ("Redis", "Check that"),
    ]:
        assert found[name][0] == "fault" and remedy in found[name][1]
