"""Learns which lane UCX reads through. NIXL does not say, but UCX can print its choices."""

import contextlib
import ctypes
import functools
import logging
import os
import re
import selectors
import threading
from typing import Self

log = logging.getLogger(__name__)

_TABLE_LINE = re.compile(r"\] +[|+]")
# A lane looks like cma/memory, tcp/lo or rc_mlx5/mlx5_0:1.
_LANE = re.compile(r"(\w+)/\S+")
# UCX prints only the tables that match this. All of them could fill the pipe, and UCX would then
# block while it holds a lock that NIXL waits for with Python's own lock held.
_READ_TABLES = "*ucp_get*"


class UcxLog:
    """UCX's output goes to a pipe: protocol tables are parsed, and the rest is logged."""

    def __init__(self, pipe: int | None) -> None:
        self.read_lane: str | None = None
        # These variables send UCX's output here.
        self.settings: dict[str, str] = {}
        self._pipe = pipe
        self._libc = ctypes.CDLL(None)
        self._lock = threading.Lock()
        self._unfinished = b""
        self._in_read_table = False

    @classmethod
    @functools.cache
    def start(cls) -> Self:
        """UCX has one log in a process, so this is cached. A user's UCX_LOG_FILE is left alone."""
        if "UCX_LOG_FILE" in os.environ:
            return cls(None)
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        instance = cls(reading)
        instance.settings = {
            "UCX_LOG_FILE": f"/proc/self/fd/{writing}",
            "UCX_PROTO_INFO": _READ_TABLES,
        }
        threading.Thread(target=instance._follow, args=[reading], daemon=True).start()
        return instance

    def catch_up(self) -> None:
        if self._pipe is not None:
            # UCX leaves its tables in C's buffer.
            self._libc.fflush(None)
            self._drain(self._pipe)

    def _drain(self, pipe: int) -> None:
        with self._lock, contextlib.suppress(BlockingIOError):
            while data := os.read(pipe, 1 << 16):
                *lines, self._unfinished = (self._unfinished + data).split(b"\n")
                for line in lines:
                    self.take(line.decode(errors="replace"))

    def take(self, line: str) -> None:
        if not _TABLE_LINE.search(line):
            log.warning("%s", line)
        elif " by ucp_" in line or " cfg#" in line:
            self._in_read_table = "ucp_get" in line
        elif self._in_read_table and "..inf" in line:
            # This is the row for the largest reads.
            lanes = _LANE.findall(line.rstrip("| ").rpartition("|")[2])
            self.read_lane = "+".join(dict.fromkeys(lanes)) or self.read_lane

    def _follow(self, pipe: int) -> None:
        with selectors.DefaultSelector() as readable:
            readable.register(pipe, selectors.EVENT_READ)
            while readable.select():
                self._drain(pipe)
