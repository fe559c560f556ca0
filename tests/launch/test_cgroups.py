"""A worker keeps within its cgroup's limits. The groups here are made-up folders."""

import os
from types import SimpleNamespace

import psutil
import pytest

from splitserve.config import WorkerConfig
from splitserve.worker import cgroup, host
from splitserve.worker.host import available_memory, usable_cores
from splitserve.worker.preflight import find_host

HOST_CORES = 64
HOST_MEMORY = 100_000
V1_MEMBERSHIPS = "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n3:cpuset:/\n0::/\n"
V1_NO_LIMIT = 9223372036854771712


@pytest.fixture
def limits_under(tmp_path, monkeypatch):
    """Gives the cores and the memory that a worker finds, given its groups and their files."""
    monkeypatch.setattr(cgroup, "MOUNT", tmp_path)
    monkeypatch.setattr(cgroup, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(HOST_CORES), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: HOST_CORES)
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST_MEMORY, total=HOST_MEMORY)
    )

    def limits(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(content))
        return usable_cores(), available_memory()

    return limits


def test_memory_in_use_counts_under_version_2_but_cached_files_do_not(limits_under):
    files = {
        "memberships": "0::/\n",
        "cpu.max": "250000 100000\n",
        "memory.max": 8000,
        "memory.current": 5000,
        "memory.stat": "anon 2500\nfile 2500\nshmem 500\nactive_file 1500\ninactive_file 500\n",
    }
    assert limits_under(files) == (3, 5000)


@pytest.mark.parametrize("group", [".", "docker/abc"], ids=["in a container", "on the host"])
def test_the_limits_of_version_1_count(limits_under, group):
    files = {
        "memberships": V1_MEMBERSHIPS,
        f"cpu/{group}/cpu.cfs_quota_us": 400000,
        f"cpu/{group}/cpu.cfs_period_us": 100000,
        f"memory/{group}/memory.limit_in_bytes": 8000,
        f"memory/{group}/memory.usage_in_bytes": 3000,
        f"memory/{group}/memory.stat": "total_active_file 600\ntotal_inactive_file 400\n",
    }
    assert limits_under(files) == (4, 6000)


def test_the_tightest_limit_of_the_groups_above_counts(limits_under):
    files = {
        "memberships": "0::/job/step/task\n",
        "job/cpu.max": "200000 100000",
        "job/memory.max": 7000,
        "job/step/memory.max": 9000,
        "job/step/task/cpu.max": "max 100000",
        "job/step/task/memory.max": "max",
        "other/memory.max": 1,
    }
    assert limits_under(files) == (2, 7000)


def test_without_limits_the_whole_host_is_usable(limits_under):
    assert limits_under({}) == (HOST_CORES, HOST_MEMORY)
    files = {
        "memberships": V1_MEMBERSHIPS,
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": V1_NO_LIMIT,
    }
    assert limits_under(files) == (HOST_CORES, HOST_MEMORY)


@pytest.mark.parametrize(
    ("own_container", "limits", "expected"),
    [
        (True, {"cpu.max": "800000 100000", "memory.max": 8000}, (8, 8000)),
        (True, {"memory.max": 8000}, (HOST_CORES // 4, 8000)),
        (True, {"memory.limit_in_bytes": V1_NO_LIMIT}, (HOST_CORES // 4, HOST_MEMORY // 4)),
        (False, {"cpu.max": "800000 100000", "memory.max": 8000}, (2, 2000)),
    ],
)
def test_host_ranks_divides_a_limit_unless_the_container_is_the_workers_own(
    limits_under, monkeypatch, own_container, limits, expected
):
    limits_under({"memberships": "0::/\n"} | limits)
    monkeypatch.setattr(
        host, "checked_plan", lambda _, layout, __, backend_for: backend_for(layout)
    )
    config = WorkerConfig(host_ranks=4, own_container=own_container)
    backend = find_host(config).plan(None, config.layout, config.engine)
    assert (backend.threads, backend.memory) == expected
