"""Lets the CPU workers that `up` starts lend each other their cores while they have no step."""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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

    @contextmanager
    def running_step(self, is_short: bool) -> Iterator[int]:
        """Marks this worker as busy, and gives the number of threads that its step may use.

        Only a short step borrows, because the lender may want its cores back at any moment.
        """
        self._flags[self._index] = 1
        threads = self._own_threads
        if is_short:
            busy_workers = self._flags[:].count(1)
            threads = max(threads, self._host_cores // busy_workers)
        try:
            yield threads
        finally:
            self._flags[self._index] = 0
