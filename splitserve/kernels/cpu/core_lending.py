"""Lets the CPU workers that `up` starts lend each other their cores while they have no step."""

import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from splitserve.worker.resources import usable_cores


def make_seats(workers: int) -> list[str]:
    """A byte of shared memory for each, which lasts as long as this process."""
    descriptor = os.memfd_create("splitserve-busy")
    os.ftruncate(descriptor, workers)
    return [f"{index}:/proc/{os.getpid()}/fd/{descriptor}" for index in range(workers)]


class CoreLending:
    def __init__(self, seat: str, threads: int, set_threads: Callable[[int], None]) -> None:
        index, _, path = seat.partition(":")
        with Path(path).open("r+b") as file:
            self._is_busy = mmap.mmap(file.fileno(), 0)
        self._index, self._threads, self._set_threads = int(index), threads, set_threads
        self._cores = usable_cores()

    @contextmanager
    def stepping(self, is_short: bool) -> Iterator[None]:
        """Only a short step borrows, as the lender may want its cores back at any moment."""
        self._is_busy[self._index] = True
        share = self._cores // sum(self._is_busy[:]) if is_short else 0
        self._set_threads(max(self._threads, share))
        try:
            yield
        finally:
            self._is_busy[self._index] = False
