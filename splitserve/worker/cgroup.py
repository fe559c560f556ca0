"""The limits that Linux's control groups (cgroups) put on this process, in versions 1 and 2.

A container, a systemd unit and a Slurm job all use them. The limit of any group above the process's
own counts too.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

MOUNT = Path("/sys/fs/cgroup")
MEMBERSHIPS = Path("/proc/self/cgroup")


@dataclass(frozen=True)
class _MemoryFiles:
    limit: str
    usage: str
    # These lines of memory.stat count cached files, which the kernel drops to make room.
    reclaimable: tuple[str, ...]


_MEMORY_FILES = (
    _MemoryFiles("memory.max", "memory.current", ("active_file", "inactive_file")),
    _MemoryFiles(
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def core_limits() -> Iterator[int]:
    """The cores that each group's quota of CPU time amounts to."""
    for group in _groups("cpu"):
        # A group without a quota lacks the files, or has "max" or -1 in them.
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, _quota_and_period(group))
            if quota > 0:
                yield math.ceil(quota / period)


def memory_left() -> Iterator[int]:
    """The bytes that each group with a limit may still take."""
    for group in _groups("memory"):
        for files in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                limit = int((group / files.limit).read_text())
                yield max(0, limit - _memory_used(group, files))


def _quota_and_period(group: Path) -> list[str]:
    if (group / "cpu.max").exists():
        return (group / "cpu.max").read_text().split()
    return [(group / name).read_text() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]


def _memory_used(group: Path, files: _MemoryFiles) -> int:
    try:
        usage = int((group / files.usage).read_text())
        stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    except OSError:
        # Some sandboxes show only the limit.
        return 0
    return max(0, usage - sum(int(stats.get(name, 0)) for name in files.reclaimable))


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it.

    Some may not exist, as a container can have its own group mounted in place of the top one.
    """
    try:
        memberships = MEMBERSHIPS.read_text().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        # Version 2 has one tree, which names no controller. Version 1 has a tree for each.
        if controllers and controller not in controllers.split(","):
            continue
        top = MOUNT / controller if controllers else MOUNT
        own = PurePosixPath(path.lstrip("/"))
        yield from (top / group for group in (own, *own.parents))
