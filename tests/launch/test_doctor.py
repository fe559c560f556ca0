import re
import socket
import subprocess

import pytest

from tests.support.client import in_parallel
from tests.support.cluster import COMMAND, run
from tests.support.command_line import run_in_process
from tests.support.hosts import ADDRESSES, on_host, two_hosts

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


@pytest.mark.full
def test_two_hosts_measure_the_path_between_them():
    def check(host_and_peer):
        name, peer = host_and_peer
        # UCX may not use shared memory, which real hosts would not have between them.
        command = [*on_host(name), "env", "UCX_TLS=tcp", *COMMAND, "doctor", f"--peer={peer}"]
        return subprocess.run(command, capture_output=True, text=True, timeout=200)

    with two_hosts() as names:
        results = in_parallel(check, list(zip(names, reversed(ADDRESSES), strict=True)))
    for result in results:
        assert result.returncode == 0, result.stdout + result.stderr
        assert re.search(r"ok +peer +ucx/tcp read [1-9][\d,]* MB/s from 10\.", result.stdout)


@pytest.mark.parametrize("peer", ["b:port", "b:70000", "http://b", ":1"])
def test_a_peer_that_is_no_address_is_refused(peer):
    assert "is not a host" in run_in_process("doctor", "--peer", peer).stderr
