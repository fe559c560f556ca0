"""Lets the CPU workers that `up` starts lend each other their cores while they have no step.

Each worker has a flag in shared memory, which is set while it runs a step. Every kernel reads the
flags as it starts, so a lender has its cores back within one kernel, however long the step is.
"""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def make_busy_flags(workers: int) -> list[str]:
    """Makes a byte of shared memory for each worker, which lasts as long as this process."""
    # A Python that was built for an older libc, as conda's is, has no `os.memfd_create`.
    descriptor = ctypes.CDLL(None).memfd_create(b"splitserve-busy", 0)
    os.set_inheritable(descriptor, False)
    os.ftruncate(descriptor, workers)
    return [f"{index}:/proc/{os.getpid()}/fd/{descriptor}" for index in range(workers)]


class CoreLending:
    def __init__(self, busy_flag: str, own_threads: int, host_cores: int) -> None:
        index, _, path = busy_flag.partition(":")
        with Path(path).open("r+b") as file:
            self._flags = mmap.mmap(file.fileno(), 0)
        self._index = int(index)
        self._own_threads = own_threads
        self._host_cores = host_cores

    def attach(self, library: Any) -> None:
        """Has the native kernels size their pool of threads by the flags from now on."""
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._flags))
        library.share_cores(address, len(self._flags), self._own_threads, self._host_cores)

    @contextmanager
    def running_step(self) -> Iterator[None]:
        self._flags[self._index] = 1
        try:
            yield
        finally:
            self._flags[self._index] = 0
