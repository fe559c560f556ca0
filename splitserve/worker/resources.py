"""How much of this machine a rank may use, container limits included."""

import contextlib
import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Two threads on one core share its arithmetic units and gain nothing.
    cores = min(cores or 1, psutil.cpu_count(logical=False) or cores or 1)
    with contextlib.suppress(OSError, ValueError):
        quota, period = (_CGROUP / "cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def available_memory() -> int:
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):
        available = min(available, int((_CGROUP / "memory.max").read_text()))
    return available
