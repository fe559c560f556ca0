"""Recorded steps and borrowed cores, for the native CPU kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from splitserve.kernels.cpu.core_lending import CoreLending
from splitserve.kernels.cpu.tape import Tape
from splitserve.kernels.runtime import Runtime, Work


class CpuRuntime(Runtime):
    def __init__(self, library: Any, threads: int, lending: CoreLending | None) -> None:
        super().__init__(torch.device("cpu"))
        # The kernels call C through this, which is a tape while a step is being captured.
        self.library = library
        self._lending = lending
        library.set_threads(threads)

    def capture(self, work: Work) -> Work:
        library = self.library
        tape = Tape(library)
        with tape:
            self.library = tape
            work()
        self.library = library
        return tape.replay

    @contextmanager
    def running_step(self, is_short: bool) -> Iterator[None]:
        if self._lending is None:
            yield
            return
        with self._lending.running_step(is_short) as threads:
            self.library.set_threads(threads)
            yield
