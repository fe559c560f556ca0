import socket

import pytest

from tests.support.cluster import run

# The columns of a line are the level, the check's name and the finding.
LEVEL = slice(0, 6)
NAME = slice(6, 19)
FINDING = slice(19, None)


@pytest.mark.full
def test_doctor_names_each_fault_with_its_remedy_and_passes_the_rest(tmp_path):
    not_a_folder = tmp_path / "file"
    not_a_folder.touch()
    with socket.socket() as no_redis:
        no_redis.bind(("127.0.0.1", 0))
        result = run(
            "doctor",
            f"--redis=redis://127.0.0.1:{no_redis.getsockname()[1]}",
            f"--kernel-cache={not_a_folder}/cache",
            "--devices=9",
        )
    assert result.returncode == 1

    lines = {line[NAME].strip(): line for line in result.stdout.splitlines()}
    assert lines["transport"][LEVEL].strip() == "ok"
    assert lines["collectives"][LEVEL].strip() == "ok"
    remedies = {"devices": "cpu", "kernel cache": "--kernel-cache", "Redis": "Check that"}
    for name, remedy in remedies.items():
        assert lines[name][LEVEL].strip() == "fault"
        assert remedy in lines[name][FINDING]
